"""Reads the commonest mistakes from confusion_matrix.json."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

_SHOWN = 8


@dataclass(frozen=True)
class Confusion:
    """Says that of the `total` images of the class `truth`, a number `images` were predicted as `predicted`."""

    truth: str
    predicted: str
    images: int
    total: int


class _Matrix(msgspec.Struct):
    """Rows are decoded one at a time: 5,000 classes have 25 million cells."""

    classes: list[str]
    counts: list[msgspec.Raw]


def read_confusions(file: Path) -> list[Confusion]:
    matrix = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=_Matrix)

    def mistakes() -> Iterator[Confusion]:
        for label, (truth, row) in enumerate(zip(matrix.classes, matrix.counts, strict=True)):
            counts = msgspec.json.decode(row, type=list[int])
            if len(counts) != len(matrix.classes):
                raise ValueError(f"row {label + 1} has {len(counts)} counts for {len(matrix.classes)} classes")
            total = sum(counts)
            for other in itertools.compress(range(len(counts)), counts):
                if other != label and total > 0:
                    yield Confusion(truth, matrix.classes[other], counts[other], total)

    return heapq.nlargest(_SHOWN, mistakes(), key=lambda confusion: confusion.images)
