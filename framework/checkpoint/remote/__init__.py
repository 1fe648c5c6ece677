"""Mirroring a run in a remote store."""
