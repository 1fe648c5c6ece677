"""What the commands ask of this task."""

from framework import Task


class DetectionCommands(Task):
    """The optional methods of the task."""
