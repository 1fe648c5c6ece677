"""The config: its keys, and how files and command lines set them. Nothing here imports torch."""
