"""What the process remembers between calls, and the one way to forget it."""

from typing import Any

from itfs import bundle

_caches: list[dict[Any, Any]] = []


def call_cache() -> dict[Any, Any]:
    """A new dict that `clear` empties. Make one for a module, not for a call."""
    _caches.append({})
    return _caches[-1]


def clear() -> None:
    """Called when a bundle, a tuning or a device override changes what a call should do."""
    for cache in _caches:
        cache.clear()


bundle.on_load(clear)
