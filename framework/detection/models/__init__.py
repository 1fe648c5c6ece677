"""The built-in detectors, with their necks and heads."""
