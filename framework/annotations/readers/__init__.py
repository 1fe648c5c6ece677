"""The built-in readers. The first line of a reader's docstring is shown to the user when no layout fits."""
