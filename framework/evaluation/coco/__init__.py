"""COCO's metrics and its results format."""
