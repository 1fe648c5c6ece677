"""Atomic writes, HTTP downloads, archives, safe unpickling and the masking of credentials."""
