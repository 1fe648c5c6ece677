"""worst_images.json, which evaluation writes and the report reads. Nothing here imports torch."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from framework.io.files import write_text

WORST_IMAGES, WORST_FORMAT = "worst_images.json", 1

_Side = Annotated[int, msgspec.Meta(gt=0)]


class Item(msgspec.Struct, omit_defaults=True):
    """A class, or an object in the image's own pixels. A detection that is `wrong` is false, and a true one missed."""

    name: str
    verdict: Literal["right", "wrong", "ignored"]
    score: float | None = None
    box: tuple[float, float, float, float] | None = None
    mask: dict[str, Any] | None = None
    keypoints: list[tuple[float, float]] = []
    corners: list[tuple[float, float]] = []


class WorstImage(msgspec.Struct):
    """`picture` is a small JPEG or PNG of an image of `size`, (height, width), or empty if that could not be read.

    `missed` and `false` count all of a detector's mistakes, of which a crowded image's lists hold only some.
    """

    name: str
    truth: list[Item]
    predicted: list[Item]
    missed: int = 0
    false: int = 0
    size: tuple[_Side, _Side] = (1, 1)
    picture: bytes = b""


class WorstImages(msgspec.Struct):
    """The worst first.

    Attributes:
        prefix: what goes before the names of this test set's results.
        identity: the same for two test sets that have the same images.
        threshold: the lowest score at which a detection counts. A classifier has none.
    """

    format: int
    prefix: str
    identity: str
    threshold: float | None
    images: list[WorstImage]


def write_worst(folder: Path, worst: WorstImages) -> None:
    write_text(folder / WORST_IMAGES, json.dumps(msgspec.to_builtins(worst), separators=(",", ":")) + "\n")
