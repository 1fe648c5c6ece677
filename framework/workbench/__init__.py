"""What a researcher does around a run."""
