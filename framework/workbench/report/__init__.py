"""One page that compares runs. It reads their folders alone: no torch, no plugin and no dataset."""
