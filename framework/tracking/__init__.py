"""What the hooks for experiment trackers share. Nothing here imports torch."""
