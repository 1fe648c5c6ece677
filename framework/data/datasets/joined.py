"""Registered datasets, joined end to end under one list of classes."""

import bisect
import functools
import hashlib
import itertools
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from framework.annotations.content import Hashes, file_hashes
from framework.annotations.index import Index
from framework.annotations.trained_split import Split
from framework.data.datasets.holdout import HoldOut
from framework.data.datasets.indexed import IndexedDataset
from framework.data.images.image_file import as_image_file
from framework.errors import UserError
from framework.structures import Spatial, find_leaves, map_leaves
from framework.tasks.task import Task


@dataclass(frozen=True)
class Part:
    """One entry of DATASETS.TRAIN or DATASETS.TEST.

    Attributes:
        samples: the registered dataset.
        label_map: the joined label of each of its own, or None where they are the same.
        nested: the datasets that it was given to wrap.
        holdouts: those that it, and they, were given.
        origin: tells it from other datasets, whatever its content. It names the image cache.
        is_seeded: it was given SEED, or drew random numbers as it was built.
    """

    name: str
    samples: Any
    label_map: Tensor | None = None
    nested: Sequence[Any] = ()
    holdouts: Sequence[HoldOut] = ()
    origin: object = None
    is_seeded: bool = False

    @property
    def indexed(self) -> list[IndexedDataset]:
        """The datasets in it that have an index."""
        return [each for each in (self.samples, *self.nested) if isinstance(each, IndexedDataset)]

    def fingerprint(self) -> str:
        """Returns the datasets' own fingerprints, or else digests of their files. It is empty if they have neither."""
        return "".join(getattr(each, "fingerprint", "") or _hash_files(each) for each in (self.samples, *self.nested))


class Dataset:
    """Joins the parts of a training set, or holds the one part of a test set.

    Attributes:
        task: the run's task, with this dataset's vocabulary.
        earlier: the split that its hold-out was drawn under.
        streams: of a training set, the datasets of DATASETS.STREAMS by name.
    """

    def __init__(self, parts: Sequence[Part], task: Task, earlier: Split | None = None) -> None:
        self.parts, self.task, self.earlier = parts, task, earlier or Split()
        self.vocabulary, self.classes = task.vocabulary, task.classes
        self.streams: dict[str, Dataset] = {}
        self._starts = [0, *itertools.accumulate(len(part.samples) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        """Returns a sample to look at, before any transform: its file is decoded, and each `Spatial` is a tensor."""
        part, position = self.locate(index)
        sample: Any = part.samples[position]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            return sample
        image, target = sample
        image = file.open() if (file := as_image_file(image)) else image
        target = target if part.label_map is None else self.task.relabel(target, part.label_map)
        if find_leaves(Spatial, target):
            target = map_leaves(Spatial, lambda each: each.to_tensor(), target)
        return image, target

    def locate(self, index: int) -> tuple[Part, int]:
        """Returns the part that holds a sample, and the sample's position in it."""
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]

    def describe(self, index: int) -> str:
        """Names a sample for a message: by its file, where its dataset can tell."""
        part, position = self.locate(index)
        return _file_name(part.samples, position) or f"sample {position} of the dataset {part.name!r}"

    def sizes(self) -> list[tuple[int, ...] | None]:
        """Returns each sample's height and width, or None where its dataset does not tell."""
        return [
            tuple(map(int, part.samples.size_of(position))) if hasattr(part.samples, "size_of") else None
            for part in self.parts
            for position in range(len(part.samples))
        ]

    def image_labels(self, purpose: str = "DATALOADER.REPEAT_THRESHOLD") -> list[list[int]]:
        """Returns the labels in each sample, without loading it. `purpose` says in a message what needs them."""
        labels = []
        for part in self.parts:
            if not hasattr(part.samples, "labels_of"):
                raise UserError(
                    f"{purpose} needs the labels in each image, but the dataset {part.name!r} has "
                    "no method `labels_of(index)`."
                )
            joined = int if part.label_map is None else part.label_map.tolist().__getitem__
            labels += [list(map(joined, part.samples.labels_of(position))) for position in range(len(part.samples))]
        return labels

    @property
    def with_streams(self) -> list["Dataset"]:
        """This dataset, followed by its streams."""
        return [self, *self.streams.values()]

    @property
    def indexes(self) -> list[Index]:
        """The annotation indexes of the parts that have one."""
        return [each.index for part in self.parts for each in part.indexed]

    @property
    def hashes(self) -> list[Hashes]:
        """The hashes of the images of each of `indexes`."""
        return [each.hashes for part in self.parts for each in part.indexed]

    @property
    def split(self) -> Split:
        """The images that weights have been trained on and validated on, once they are trained on this."""
        splits = [each.drawn for part in self.parts for each in part.holdouts]
        splits += [each.undivided_split() for part in self.parts for each in part.indexed]
        splits += [stream.split for stream in self.streams.values()]
        return functools.reduce(operator.or_, splits, self.earlier | Split())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that changes with the classes, and with a part's length, files or own `fingerprint`."""
        streams = "".join(self.streams[name].fingerprint for name in sorted(self.streams))
        return self._digest([part.fingerprint() for part in self.parts]) + streams

    @property
    def fingerprint_of_format_1(self) -> str:
        """The same without the files' content."""
        own = [
            getattr(each.samples, "labels_digest", 0) or getattr(each.samples, "fingerprint", "") for each in self.parts
        ]
        return self._digest(own)

    def _digest(self, of_parts: list[Any]) -> str:
        facts = [self.classes, *zip((len(part.samples) for part in self.parts), of_parts, strict=True)]
        return hashlib.sha256(ascii(facts + self.vocabulary.keypoints).encode()).hexdigest()


def _file_name(samples: Any, position: int) -> str | None:
    if hasattr(samples, "file_name"):
        return str(samples.file_name(position))
    # torchvision's ImageFolder and its kin keep (path, label) pairs here.
    if hasattr(samples, "imgs") and hasattr(samples, "samples"):
        return str(samples.samples[position][0])
    return None


def hashes_of_files(samples: Any) -> Hashes:
    """Returns the hash of each of a dataset's files. There are none if it names none."""
    if not (first := _file_name(samples, 0)):
        return np.zeros(0, np.int64)
    return file_hashes(
        [os.path.abspath(_file_name(samples, position) or "") for position in range(len(samples))], first
    )


def _hash_files(samples: Any) -> str:
    return hashlib.sha256(hashes.tobytes()).hexdigest() if len(hashes := hashes_of_files(samples)) else ""
