"""Building, locating and joining the registered datasets."""
