"""Registered datasets, end to end, under one list of classes."""

import bisect
import functools
import hashlib
import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations.content import Hashes, file_hashes
from framework.annotations.ground_truth import CHECKED_LABELS, Truth
from framework.annotations.holdout import Split
from framework.annotations.image_files import Size
from framework.annotations.index import Index
from framework.annotations.packs import Member
from framework.data.datasets.indexed import IndexedDataset
from framework.errors import UserError
from framework.tasks.detection.dataset import DetectionDataset
from framework.tasks.vocabulary import Vocabulary


@dataclass(frozen=True)
class Part:
    """One registered dataset. `relabel` has the joined label of each of its own, or is None where they are the same."""

    name: str
    samples: Any
    relabel: NDArray[np.int64] | None = None

    @functools.cached_property
    def is_its_files(self) -> bool:
        """Whether a sample is just an index's file and target. A subclass may load it in its own way."""
        kind = type(self.samples)
        return all(getattr(kind, name, None) is getattr(IndexedDataset, name) for name in ("__getitem__", "image"))

    def file_name(self, position: int) -> str | None:
        """Returns the sample's file, where its dataset can tell."""
        if hasattr(self.samples, "file_name"):
            return str(self.samples.file_name(position))
        # torchvision's ImageFolder and its kin keep (path, label) pairs here.
        if hasattr(self.samples, "imgs") and hasattr(self.samples, "samples"):
            return str(self.samples.samples[position][0])
        return None

    def hash_files(self) -> str:
        """Returns a digest of the content of the samples' files, or "" if the dataset names none."""
        if not (first := self.file_name(0)):
            return ""
        paths = [os.path.abspath(self.file_name(position) or "") for position in range(len(self.samples))]
        return hashlib.sha256(file_hashes(paths, first).tobytes()).hexdigest()

    def labels(self, own: Any) -> Any:
        if self.relabel is None:
            return own
        own = np.asarray(own)
        if own.size and not (own.dtype.kind in "iu" and 0 <= own.min() <= own.max() < len(self.relabel)):
            raise UserError(f"it has the label {own.tolist()}, not an integer from 0 to {len(self.relabel) - 1}.")
        return self.relabel[own.astype(np.int64)]

    def relabelled(self, sample: Any) -> Any:
        if self.relabel is None or not isinstance(sample, tuple | list) or len(sample) != 2:
            return sample
        image, target = sample
        if isinstance(target, Mapping):
            return image, {key: self.labels(value) if key == "labels" else value for key, value in target.items()}
        return image, operator.index(self.labels(target))


class Dataset:
    def __init__(self, parts: Sequence[Part], vocabulary: Vocabulary, earlier: Split | None = None) -> None:
        self.earlier = earlier or Split()
        self.parts, self.vocabulary, self.classes = parts, vocabulary, vocabulary.classes
        self._starts = [0, *itertools.accumulate(len(part.samples) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part, position = self._find(index)
        return part.relabelled(part.samples[position])

    def file(self, index: int) -> tuple[Path | Member, Size | None] | None:
        """The sample's image and the size that is recorded for it, where its dataset has an index."""
        part, position = self._find(index)
        if not part.is_its_files:
            return None
        return part.samples.index.path(position), part.samples.index.size(position)

    def target(self, index: int) -> Any:
        """Of a sample that has a `file`, without reading that."""
        part, position = self._find(index)
        return part.relabelled((None, part.samples.target(position)))[1]

    def truth(self, index: int) -> Truth | None:
        """For scoring, where the dataset has an index: with the crowd regions, areas and ids that training omits."""
        part, position = self._find(index)
        if not isinstance(part.samples, DetectionDataset):
            return None
        truth = part.relabelled((None, part.samples.truth.of_image(position)))[1]
        return truth | {key: part.labels(truth[key]) for key in CHECKED_LABELS if key in truth}

    def per_object_fields(self, index: int) -> Sequence[str]:
        """Returns the sample's further fields that have an entry for each box."""
        fields = getattr(self._find(index)[0].samples, "per_object_fields", ())
        return [fields] if isinstance(fields, str) else fields

    def describe(self, index: int) -> str:
        """For messages: the sample's file, where its dataset can tell."""
        part, position = self._find(index)
        return part.file_name(position) or f"sample {position} of the dataset {part.name!r}"

    @property
    def indexes(self) -> list[Index]:
        """Of the parts that have one."""
        return [part.samples.index for part in self.parts if isinstance(part.samples, IndexedDataset)]

    def aspect_groups(self) -> NDArray[np.int64]:
        """For each sample, 1 if it is taller than wide, 0 if not, and 2 if its dataset does not tell."""
        return np.array([operator.gt(*size) if size else 2 for size in self.sizes()], dtype=np.int64)

    def sizes(self) -> list[tuple[int, ...] | None]:
        """Each sample's height and width, or None if its dataset does not tell."""
        return [
            tuple(map(int, part.samples.size_of(position))) if hasattr(part.samples, "size_of") else None
            for part in self.parts
            for position in range(len(part.samples))
        ]

    def image_labels(self) -> list[list[int]]:
        """The labels in each sample, without loading it."""
        for part in self.parts:
            if not hasattr(part.samples, "labels_of"):
                raise UserError(
                    f"DATALOADER.REPEAT_THRESHOLD needs the labels in each image, but the dataset {part.name!r} has "
                    "no method `labels_of(index)`."
                )
        return [
            list(map(int, part.labels(part.samples.labels_of(position))))
            for part in self.parts
            for position in range(len(part.samples))
        ]

    @property
    def hashes(self) -> list[Hashes]:
        """Of the images of each of `indexes`."""
        return [part.samples.hashes for part in self.parts if isinstance(part.samples, IndexedDataset)]

    @property
    def split(self) -> Split:
        """Which images weights have been trained on and validated on, once they are trained on this."""
        own = (part.samples.as_trained_on() for part in self.parts if isinstance(part.samples, IndexedDataset))
        return functools.reduce(operator.or_, own, self.earlier | Split())

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the classes, a part's length or files, or the `fingerprint` that a part may have."""
        return self._digest([getattr(part.samples, "fingerprint", "") or part.hash_files() for part in self.parts])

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

    def _find(self, index: int) -> tuple[Part, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]
