"""`visionrig predict` and the `Predictor`."""
