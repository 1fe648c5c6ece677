"""The optional methods of a task, which the commands other than `train` ask for."""


class TaskCommands:
    """Declares the optional half of `Task`. A command that needs a method which the task lacks says so."""
