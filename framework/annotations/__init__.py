"""Reads a dataset's annotation files into one checked index. Nothing here imports torch.

`layouts.recognise` picks the reader that fits a folder. `reading.read_split` has that reader fill an `IndexBuilder`,
then finds the images, checks and repairs the objects, and caches the resulting `Index`.
"""
