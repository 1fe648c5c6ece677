"""Oriented boxes, as a plugin on top of `framework.detection`. docs/oriented.md describes them."""
