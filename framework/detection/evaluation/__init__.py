"""COCO's scoring, the best score threshold, and a test set's worst images."""
