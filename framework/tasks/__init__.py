"""The `Task` base class, and the built-in tasks."""
