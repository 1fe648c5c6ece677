"""Finding, reading, matching and writing weight files."""
