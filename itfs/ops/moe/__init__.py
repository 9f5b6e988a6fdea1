"""asm_moe: a whole mixture-of-experts layer."""
