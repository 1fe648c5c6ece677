"""Finds, reads, matches and writes weight files."""
