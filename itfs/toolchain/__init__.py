"""From a config to a shared library: sources, compilers and the disk cache. Nothing here knows a tensor."""
