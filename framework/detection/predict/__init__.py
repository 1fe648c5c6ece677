"""From a detector's outputs to an image's detections, whole or in tiles."""
