"""`visionrig check-data`: reports what a dataset holds, and what is wrong with it."""
