"""Finds the classes that swap in a horizontal flip, such as `arrow_left` and `arrow_right`."""

import re
from collections.abc import Sequence

from framework.errors import UserError, suggest

_SIDE = re.compile("left|right")
_SIDE_AS_A_WORD = re.compile(r"(?<![a-z])(left|right)(?![a-z])", re.IGNORECASE)


def mirrored_labels(classes: Sequence[str], given: Sequence[Sequence[str]] | None) -> dict[int, int]:
    """Maps each label that a flip changes to its new label, by the `given` pairs or else by `left` and `right`."""
    if given is None:
        labels = {name.casefold(): label for label, name in enumerate(classes)}
        others = {label: labels.get(_SIDE.sub(_other_side, name), label) for name, label in labels.items()}
        return {label: other for label, other in others.items() if other != label}
    names = [name for pair in given for name in pair]
    for name in (name for name in names if name not in classes):
        raise UserError(f"INPUT.CLASS_FLIP_PAIRS: the data has no class {name!r}. {suggest(name, classes)}")
    if any(len(pair) != 2 for pair in given) or len(set(names)) < len(names):
        raise UserError("INPUT.CLASS_FLIP_PAIRS is a list of pairs, as in [[b, d], [p, q]], with no class in two.")
    return {classes.index(one): classes.index(other) for pair in given for one, other in (pair, pair[::-1])}


def has_a_side(name: str) -> bool:
    return bool(_SIDE_AS_A_WORD.search(name))


def _other_side(side: re.Match[str]) -> str:
    return "right" if side[0] == "left" else "left"
