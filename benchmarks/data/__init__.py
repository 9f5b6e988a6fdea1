"""What a cell computes on: its operands, and the case that holds them with the float64 result."""
