"""Bundles: folders of ready libraries that need no compiler, no network and no writable disk."""

from itfs.bundle.search import load_bundle, loaded, lookup, on_load, tuning_files

__all__ = ["load_bundle", "loaded", "lookup", "on_load", "tuning_files"]
