"""The built-in readers, a module a layout."""
