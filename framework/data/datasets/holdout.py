"""The run's hold-out, as a dataset gets it."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from framework.annotations.content import Hashes, image_hashes
from framework.annotations.index import Index, pack_ids, pack_names
from framework.annotations.splits import role_of
from framework.annotations.trained_split import Split
from framework.runtime.log import logger


@dataclass
class HoldOut:
    """Sets some training images aside for validation, for data that has no validation split.

    Attributes:
        share, seed: DATASETS.HOLDOUT and DATASETS.HOLDOUT_SEED. The share is 0 if no test set would use the images.
        earlier: the split of the weights that the run starts from, resumes with or scores. Images stay on its sides.
        drawn: the split that the dataset has ended up with. Weight files remember it.
        evaluated: returns the hashes of the test sets' images. For a test set itself, it returns none.
        folds, fold: DATASETS.FOLDS and DATASETS.FOLD, if the data is cross-validated. That fold is then held out.
    """

    share: float = 0.0
    seed: int = 0
    earlier: Split = field(default_factory=Split)
    drawn: Split = field(default_factory=Split)
    evaluated: Callable[[], list[Hashes]] = list
    folds: int = 0
    fold: int = 0

    def for_fold(self, fold: int, folds: int) -> "HoldOut":
        """Returns the hold-out of one of several folds, or this one if there are none."""
        return replace(self, share=1 / folds, folds=folds, fold=fold) if folds else self

    def select(self, files: Sequence[str | os.PathLike[str]], split: str) -> list[int]:
        """Returns the positions of those `files` that belong to `split`, which is `train` or `val`.

        An image's side goes by its content, so copies and near copies stay together, whatever their names.
        """
        is_validation, index = role_of(split) == "val", _index_of(files)
        hashes = image_hashes(index)
        if not self.share or (is_validation and self.is_new_to_weights(hashes)):
            if is_validation:
                logger.warning(
                    f"There is no validation split, and none is held out. All of {index.source} is evaluated."
                )
            self.drawn = Split(hashes)
            return list(range(len(files)))
        is_held = self.draw(index, hashes)
        if is_validation and self.folds:
            logger.info(self.describe_fold(index.source, is_held))
        elif is_validation:
            logger.warning(
                f"{index.source} has no validation split, so {is_held.sum():,} of its {len(files):,} images are held "
                "out for that, by DATASETS.HOLDOUT and DATASETS.HOLDOUT_SEED."
            )
        return np.flatnonzero(is_held == is_validation).tolist()

    def exclude_evaluated(self, files: Sequence[str | os.PathLike[str]], others: Sequence[Hashes] = ()) -> list[int]:
        """Returns the positions of those `files` that may be trained on, by their content.

        Left out are the images of the run's test sets, those that its first weights held out, and `others`.
        """
        hashes = image_hashes(_index_of(files))
        is_held = np.isin(hashes, np.concatenate([self.earlier.held_out, *self.evaluated()]))
        is_kept = ~(is_held | np.isin(hashes, np.concatenate([hashes[:0], *others]))) | (hashes == 0)
        self.drawn = Split(hashes[is_kept], hashes[is_held])
        return np.flatnonzero(is_kept).tolist()

    def draw(self, index: Index, hashes: Hashes) -> NDArray[np.bool_]:
        """Returns whether each image of an index is held out."""
        rule = f"{self.fold}/{self.folds}" if self.folds else self.share
        key = hashlib.sha256(f"{rule} {self.seed} {index.digest}".encode() + hashes.tobytes()).hexdigest()
        if key not in self.earlier.draws:
            from framework.annotations.folds import held_out_fold
            from framework.annotations.holdout import held_out

            # Weights that are only scored bring their fold with them, which then survives a change in the data.
            if self.folds and not self.earlier.is_evaluated:
                is_held = held_out_fold(index, hashes, self.fold, self.folds, self.seed, self.earlier, logger.info)
            else:
                is_held = held_out(index, hashes, self.share, self.seed, self.earlier, logger.info)
            self.earlier.draws[key] = np.packbits(is_held).tobytes().hex()
        is_held = np.unpackbits(np.frombuffer(bytes.fromhex(self.earlier.draws[key]), np.uint8), count=len(index)) > 0
        self.drawn = Split(hashes[~is_held], hashes[is_held])
        return is_held

    def describe_fold(self, source: object, is_held: NDArray[np.bool_]) -> str:
        """Returns a line for the log on the fold that `draw` has returned."""
        return (
            f"{source}: fold {self.fold} of {self.folds} is held out for validation, which is {is_held.sum():,} of "
            f"the {len(is_held):,} training images."
        )

    def is_new_to_weights(self, hashes: Hashes) -> bool:
        """Tells whether weights are only being scored, and have not seen these images. Then all are scored."""
        return self.earlier.is_evaluated and not self.earlier.has_seen(hashes)


def _index_of(files: Sequence[str | os.PathLike[str]]) -> Index:
    """Returns an index in which all the images have one class."""
    names, count = [os.path.abspath(file) for file in files], len(files)
    return Index(
        source=Path(os.path.commonpath(names) if names else "."),
        folder=None,
        files=pack_names(names),
        image_ids=pack_ids(range(count)),
        sizes=np.zeros((count, 2), np.int32),
        starts=np.arange(count + 1),
        category_ids=np.zeros(count, np.int64),
        categories={0: ""},
        signatures=np.arange(count, dtype=np.uint64),
    )
