"""Backbones, and the code that builds a model and prepares it for a device."""
