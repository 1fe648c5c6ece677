"""Tracing a target back to the built-in dataset's image that it was made from, through any subclass or wrapper."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, Self

from framework import SampleInfo

_latest_reads: deque[tuple[weakref.ref[Any], int]] = deque(maxlen=64)


@dataclass(frozen=True)
class Origin:
    """An image of a `DetectionDataset`. Copying or pickling a target does not drag the dataset along."""

    dataset: Any
    position: int

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def note_origin(target: dict[str, Any], dataset: Any, position: int) -> None:
    """Notes where a target is from. The note is on its tensors, because a wrapper may put those in a new dict."""
    target["boxes"].origin = target["labels"].origin = Origin(dataset, position)
    _latest_reads.append((weakref.ref(dataset), position))


def find_origins(info: SampleInfo) -> list[Origin]:
    """Returns the images that a sample's target may have been made from. A dataset of another kind gives none."""
    noted = (getattr(info.target[key], "origin", None) for key in ("boxes", "labels"))
    origins = [each for each in noted if isinstance(each, Origin)][:1]
    if not origins and _latest_reads:
        # The tensors are new ones. Some of the latest reads may be for other samples, so see which this one makes.
        _latest_reads.clear()
        info.dataset[info.index]
        origins = [Origin(dataset, position) for held, position in _latest_reads if (dataset := held()) is not None]
    _latest_reads.clear()
    return origins
