"""Training state on disk, and whether a run may continue from it."""
