"""Decoding, caching and normalising images."""
