"""A detector's samples: the dataset, its targets, and the transforms that add or drop objects."""
