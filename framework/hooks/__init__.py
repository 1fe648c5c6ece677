"""The default hooks, one a module."""
