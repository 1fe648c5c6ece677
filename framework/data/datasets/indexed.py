"""What the built-in datasets that are read through an index share."""

import functools
import hashlib
import os
from typing import Any

import numpy as np
from PIL import Image

from framework.annotations.builder import Wanted
from framework.annotations.content import Hashes, image_hashes
from framework.annotations.holdout import Split, describe_holdout, held_out
from framework.annotations.image_files import read_image
from framework.annotations.index import Index
from framework.annotations.layouts import Layout
from framework.annotations.reading import read_split
from framework.annotations.splits import role_of
from framework.data.transforms.outlines import with_bitmaps
from framework.runtime.log import logger

# What the builder gives these datasets beside `root`.
SUPPLIED = ("holdout", "seed", "earlier", "layout")


class IndexedDataset:
    """`holdout` is the share of the training split that serves for validation, where the data has no split for that.

    `earlier` is the split of the weights that the run starts from, resumes with or scores.
    """

    def __init__(
        self, layout: Layout, split: str, wanted: Wanted, holdout: float, seed: int, earlier: Split | None
    ) -> None:
        earlier = earlier or Split()
        name, part = layout.choose(split, holdout > 0)
        index = _read(layout, name, wanted, tells_repairs=part != "held out")  # else the training set has told them
        if part == "held out" and earlier.is_evaluated and not earlier.has_seen(image_hashes(index)):
            name, part = layout.choose(split, False)
            index = _read(layout, name, wanted, tells_repairs=True)
        self.labels_digest = index.digest
        if part != "whole":
            hashes = image_hashes(index)
            is_held = held_out(index, hashes, holdout, seed, earlier)
            positions = np.flatnonzero(is_held == (part == "held out"))
            index, self.hashes = index.of_images(positions), hashes[positions]
            self.labels_digest = hashlib.sha256(f"{index.digest} {part}".encode() + is_held.tobytes()).hexdigest()
        if part == "held out":
            logger.warning(describe_holdout(layout, len(index), len(is_held), earlier.has_seen(hashes)))
        elif role_of(split) == "val" and (layout.is_unsplit or role_of(name) != "val"):
            logger.warning(f"There is no validation split, and none is held out. All of {index.source} is evaluated.")
        self.index = index
        self._held_hashes = hashes[is_held] if part != "whole" else np.zeros(0, np.int64)
        self._could_hold_out = layout.lacks_validation
        # Names its image cache.
        self.origin = (os.path.abspath(index.source), name, part, part != "whole" and (holdout, seed))

    @functools.cached_property
    def hashes(self) -> Hashes:
        """Of each image's content."""
        return image_hashes(self.index)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.labels_digest.encode() + self.hashes.tobytes()).hexdigest()

    def as_trained_on(self) -> Split:
        """Returns what weights have to remember of this data, so that no later hold-out has its images."""
        return Split(self.hashes, self._held_hashes) if self._could_hold_out else Split()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Image.Image, Any]:
        # The image first, since that checks the size that masks are made in.
        return self.image(position), with_bitmaps(self.target(position))

    def target(self, position: int) -> Any:
        raise NotImplementedError

    def image(self, position: int) -> Image.Image:
        return read_image(self.index.path(position), self.index.size(position))

    def file_name(self, position: int) -> str:
        return str(self.index.path(position))


def _read(layout: Layout, name: str, wanted: Wanted, tells_repairs: bool) -> Index:
    index, findings = read_split(layout, name, wanted)
    if not tells_repairs:
        findings.repairs.clear()
    findings.announce()
    assert index is not None
    return index
