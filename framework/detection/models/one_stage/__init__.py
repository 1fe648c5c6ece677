"""The one-stage detectors."""
