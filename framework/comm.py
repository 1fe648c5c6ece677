"""Collectives for plugins."""
