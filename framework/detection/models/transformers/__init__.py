"""The detectors of the transformers library."""
