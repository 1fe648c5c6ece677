"""Pairs a dataset's class names with a trained model's, through spelling, plurals and common synonyms."""

import re
from collections import Counter
from collections.abc import Sequence

# COCO's name, and then Pascal VOC's, Darknet's, Open Images' and everyday names for the same objects.
_SYNONYMS = (
    ("person", "people", "human", "pedestrian"),
    ("car", "automobile"),
    ("motorcycle", "motorbike"),
    ("airplane", "aeroplane", "plane"),
    ("truck", "lorry"),
    ("traffic light", "traffic signal"),
    ("fire hydrant", "hydrant"),
    ("cow", "cattle"),
    ("backpack", "rucksack"),
    ("tie", "necktie"),
    ("frisbee", "flying disc"),
    ("tennis racket", "tennis racquet"),
    ("knife", "knives"),
    ("donut", "doughnut"),
    ("couch", "sofa"),
    ("potted plant", "houseplant"),
    ("tv", "tv monitor", "television"),
    ("mouse", "computer mouse"),
    ("remote", "remote control"),
    ("keyboard", "computer keyboard"),
    ("cell phone", "mobile phone", "smartphone"),
    ("microwave", "microwave oven"),
    ("refrigerator", "fridge"),
    ("hair drier", "hair dryer"),
)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold() or name


_MEANING = {_plain(name): _plain(group[0]) for group in _SYNONYMS for name in group}


def _meaning(name: str) -> str:
    """Returns a key that a name shares with its synonyms and its regular plural."""
    name = _plain(name)
    singular = re.sub(r"(?:(?<=bus)|(?<=ss)|(?<=[cs]h)|(?<=x))es$|(?<=[a-z]{2}[^su\W\d])s$", "", name)
    return _MEANING.get(name) or _MEANING.get(singular, singular)


def pair_names(own: Sequence[str], trained: Sequence[str]) -> list[int | None]:
    """Returns the position in `trained` of each of `own`, or None for a class that is new.

    The closest spelling wins, and no position is given twice. Where two names fit equally well, neither gets it.
    """
    pairs: dict[int, int] = {}
    for key_of in (str, _plain, _meaning):
        taken = set(pairs.values())
        ours = {place: key_of(name) for place, name in enumerate(own) if place not in pairs}
        theirs = {place: key_of(name) for place, name in enumerate(trained) if place not in taken and name}
        own_counts, their_counts = Counter(ours.values()), Counter(theirs.values())
        unique = {key: place for place, key in theirs.items() if own_counts[key] == their_counts[key] == 1}
        pairs |= {place: unique[key] for place, key in ours.items() if key in unique}
    return [pairs.get(place) for place in range(len(own))]


def describe_renamed(own: Sequence[str], trained: Sequence[str]) -> list[str]:
    """Returns a phrase for each class that is taken for a trained one of another name."""
    pairs = zip(own, pair_names(own, trained), strict=True)
    return [f"{name!r} as {trained[row]!r}" for name, row in pairs if row is not None and trained[row] != name]
