"""The package's one exception type."""


class Error(RuntimeError):
    """A build, bundle or driver failure. Bad arguments raise ValueError or TypeError instead."""
