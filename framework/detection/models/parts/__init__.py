"""The parts that one-stage detectors and R-CNNs share."""
