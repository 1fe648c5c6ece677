"""A module for each thing that starts processes. Its `placement` reads the environment, or gives None."""
