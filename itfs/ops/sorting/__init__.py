"""moe_sorting: the token-slot pairs grouped by expert."""
