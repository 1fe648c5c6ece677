"""Derives flip pairs and OKS sigmas from the names of a dataset's keypoints."""

import re
from collections.abc import Sequence

from framework import UserError, logger, suggest

# The spread of the annotators' clicks as a fraction of the object's size, as the COCO Consortium measured it.
_SIGMA_OF_PART = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
_COCO_SIGMAS = {"nose": 0.026} | {
    f"{side} {part}": sigma for part, sigma in _SIGMA_OF_PART.items() for side in ("left", "right")
}
_MEAN_SIGMA = 0.067
_SIDES = {"l": "left", "r": "right"}
_OTHER_SIDE = {"left": "right", "right": "left"}


def _words(name: str) -> list[str]:
    """Splits a name into words: `LShoulder`, `l_shoulder` and `Left shoulder` all give ["left", "shoulder"]."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"^(left|right)|(left|right)$", r" \g<0> ", spaced)
    return [_SIDES.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", spaced)]


def flip_pairs(names: Sequence[str], given: Sequence[Sequence[str]] | None = None) -> list[tuple[int, int]]:
    """Returns the index pairs of the keypoints that swap in a horizontal flip.

    `given` lists the pairs by name or number. Without it, names that differ only in left and right are paired.
    """
    if given is None:
        places = {tuple(_words(name)): place for place, name in enumerate(names)}
        mirrored = {place: places.get(tuple(_OTHER_SIDE.get(w, w) for w in words)) for words, place in places.items()}
        return [(place, other) for place, other in mirrored.items() if other is not None and place < other]
    known = {name: place for listed in (map(str, range(len(names))), names) for place, name in enumerate(listed)}
    for name in (name for pair in given for name in pair if name not in known):
        raise UserError(f"INPUT.KEYPOINT_FLIP_PAIRS: the data has no keypoint {name!r}. {suggest(name, names)}")
    if any(len(pair) != 2 for pair in given) or len({known[name] for pair in given for name in pair}) != 2 * len(given):
        raise UserError("INPUT.KEYPOINT_FLIP_PAIRS is a list of pairs, as in [[a, b], [c, d]], with no point in two.")
    return [(known[first], known[second]) for first, second in given]


def keypoint_pairs(names: Sequence[str], given: Sequence[Sequence[str]] | None) -> list[tuple[int, int]]:
    """Returns the positions of the keypoints that swap in a mirror, and logs them."""
    pairs = flip_pairs(names, given) if names else []
    if pairs:
        shown = ", ".join(f"{names[first]} and {names[second]}" for first, second in pairs)
        logger.info(f"Of the {len(names)} keypoints, these change places in a flip: {shown}.")
    elif names and given is None:
        logger.warning(
            f"None of the {len(names)} keypoints is named left or right, so there are no flip pairs, and a flip swaps "
            "none. If some are mirror images, list them in INPUT.KEYPOINT_FLIP_PAIRS; if not, set it to []."
        )
    return pairs


def oks_sigmas(names: Sequence[str], given: Sequence[float] = (), setting: str = "") -> list[float]:
    """Returns each keypoint's OKS sigma.

    `given` has one value for each keypoint, or one for all, and errors call it `setting`. Without it, COCO's keypoint
    names and any set of 17 keypoints get COCO's sigmas, and other sets get the mean of those.
    """
    if len(given) not in (0, 1, len(names)) or not all(sigma > 0 for sigma in given):
        raise UserError(f"{setting} needs one value above 0, or one for each of the {len(names)} keypoints.")
    if given:
        return list(given) * (len(names) // len(given))
    spelled = [" ".join(_words(name)) for name in names]
    if set(spelled) <= _COCO_SIGMAS.keys():
        return [_COCO_SIGMAS[name] for name in spelled]
    return list(_COCO_SIGMAS.values()) if len(names) == len(_COCO_SIGMAS) else [_MEAN_SIGMA] * len(names)
