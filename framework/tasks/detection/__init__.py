"""Detection: boxes, with masks or keypoints."""
