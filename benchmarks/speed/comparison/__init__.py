"""The side-by-side comparison that compare.py runs."""
