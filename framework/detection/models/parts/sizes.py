"""Checks the numeric ARGS of the built-in detectors, necks and heads."""

from typing import Any


def check_size(name: str, value: Any) -> None:
    """Refuses a negative, zero or empty size, which torchvision would accept, only to fail in the first step."""
    may_be_zero = name in ("convs", "first_distance", "samples", "beta", "loss_momentum", "gamma") or name.endswith(
        ("_threshold", "_iou")
    )
    numbers = [each for each in (value if isinstance(value, tuple) else [value]) if type(each) in (int, float)]
    if value == () or any(number < 0 or (number == 0 and not may_be_zero) for number in numbers):
        shown = list(value) if isinstance(value, tuple) else value
        raise ValueError(f"has to be {'at least 0' if may_be_zero else 'above 0'}, not {shown}.")
