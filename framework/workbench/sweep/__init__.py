"""`visionrig sweep`: many runs, over a grid of settings or a search."""
