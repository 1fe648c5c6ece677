"""What the commands ask of this task."""

from framework import Task


class ClassificationCommands(Task):
    """The optional methods of the task."""
