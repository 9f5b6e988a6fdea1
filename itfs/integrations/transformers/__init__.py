"""`experts_implementation="itfs"` for transformers."""
