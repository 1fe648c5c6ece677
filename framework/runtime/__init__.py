"""The process itself: its log, signals, random seeds and memory."""
