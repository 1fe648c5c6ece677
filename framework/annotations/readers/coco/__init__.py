"""The COCO JSON reader and its parsers."""
