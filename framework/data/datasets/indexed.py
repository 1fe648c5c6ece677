"""The base class of the datasets that are read through an index of their annotations."""

from __future__ import annotations

import functools
import hashlib
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.annotations.content import Hashes, image_hashes
from framework.annotations.index import Index
from framework.annotations.label_counts import require_one_label
from framework.annotations.splits import is_role_name, role_of
from framework.annotations.trained_split import Split
from framework.data.datasets.holdout import HoldOut
from framework.data.images.image_file import ImageFile
from framework.runtime.log import logger

# Every run imports this module, so the code that reads annotations is imported where it is used.
if TYPE_CHECKING:
    from framework.annotations.builder import Wanted
    from framework.annotations.ground_truth import GroundTruth
    from framework.annotations.layout import Layout


class IndexedDataset:
    """Holds one split of a layout, or one side of its hold-out. A subclass gives `classes` and `target`."""

    def __init__(self, layout: Layout, split: str, wanted: Wanted, holdout: HoldOut | None) -> None:
        from framework.annotations.holdout import describe_holdout
        from framework.annotations.repeated_validation import drop_repeated_validation

        holdout = holdout or HoldOut()
        if is_role_name(split) and role_of(split) != "test":
            layout = drop_repeated_validation(layout, wanted, holdout.earlier)
        name, part = layout.choose(split, holdout.share > 0, is_fold=holdout.folds > 0)
        index = _read(layout, name, wanted, logs_repairs=part != "held out")  # else the training set has logged them
        if part == "held out" and holdout.is_new_to_weights(image_hashes(index)):
            name, part = layout.choose(split, False)
            index = _read(layout, name, wanted, logs_repairs=True)
        self.labels_digest = index.digest
        if part != "whole":
            hashes = image_hashes(index)
            is_held = holdout.draw(index, hashes)
            positions = np.flatnonzero(is_held == (part == "held out"))
            index, self.hashes = index.of_images(positions), hashes[positions]
            self.labels_digest = hashlib.sha256(f"{index.digest} {part}".encode() + is_held.tobytes()).hexdigest()
        if part == "held out" and holdout.folds:
            unused = "" if layout.lacks_validation else " The data's own validation split is not used."
            logger.info(holdout.describe_fold(index.source, is_held) + unused)
        elif part == "held out":
            logger.warning(describe_holdout(layout, len(index), len(is_held), holdout.earlier.has_seen(hashes)))
        elif role_of(split) == "val" and (layout.is_unsplit or role_of(name) != "val"):
            logger.warning(f"There is no validation split, and none is held out. All of {index.source} is evaluated.")
        self.index, self._wants_contours = index, wanted.contours
        # Weights have to remember such images, so that no later hold-out has them.
        self._is_unsplit_whole = layout.lacks_validation and part == "whole"
        self.origin = (os.path.abspath(index.source), name, part, part != "whole" and (holdout.share, holdout.seed))

    @functools.cached_property
    def truth(self) -> GroundTruth:
        """The images' classes and objects, with labels numbered from 0."""
        from framework.annotations.ground_truth import GroundTruth

        return GroundTruth(self.index, self._wants_contours)

    def require_one_label(self) -> None:
        """Raises a UserError if an image has several labels, or none."""
        require_one_label(self.index)

    @functools.cached_property
    def hashes(self) -> Hashes:
        """The hash of each image's content."""
        return image_hashes(self.index)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.labels_digest.encode() + self.hashes.tobytes()).hexdigest()

    def undivided_split(self) -> Split:
        """Returns its images as trained on, if they have no validation split and none of them is held out."""
        return Split(self.hashes) if self._is_unsplit_whole else Split()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[ImageFile, Any]:
        position = range(len(self))[position]
        return self.image_file(position), self.target(position)

    def image_file(self, position: int) -> ImageFile:
        return ImageFile(self.index.path(position), self.index.size(position))

    def target(self, position: int) -> Any:
        raise NotImplementedError

    def file_name(self, position: int) -> str:
        return str(self.index.path(position))


def _read(layout: Layout, name: str, wanted: Wanted, logs_repairs: bool) -> Index:
    from framework.annotations.reading import read_split

    index, findings = read_split(layout, name, wanted)
    if not logs_repairs:
        findings.repairs.clear()
    findings.announce()
    assert index is not None
    return index
