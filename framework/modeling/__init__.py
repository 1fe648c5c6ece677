"""Backbones, classifiers and detectors, and the code that builds a model and prepares it for a device."""
