"""Object detection: its models, operators and weight files."""
