"""The model `hf_detector`."""
