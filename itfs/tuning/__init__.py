"""Finds and remembers the fastest tactics. Bundles are built without torch, so `file` imports none."""
