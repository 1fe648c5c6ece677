"""From the files that a labelling tool wrote to one checked index. Nothing here imports torch."""
