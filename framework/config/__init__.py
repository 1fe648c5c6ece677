"""Defines the config's keys, and sets them from files and command lines. Nothing here imports torch."""
