"""Reads other libraries' detector weights."""
