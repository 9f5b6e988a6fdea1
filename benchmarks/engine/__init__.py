"""A whole model in vLLM, with its experts on itfs and on another back end."""
