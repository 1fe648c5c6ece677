"""Sets up the process itself: logging, signals, random seeds, memory and limits."""
