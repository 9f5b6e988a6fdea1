"""The operations: each checks its tensors, packs them for the C ABI and makes one library call."""
