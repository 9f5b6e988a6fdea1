"""The FP8 GEMMs."""
