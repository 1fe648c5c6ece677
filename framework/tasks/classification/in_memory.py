"""Small datasets that are held as two tensors, and sliced and augmented a batch at a time."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import get_worker_info

from framework.data.datasets.joined import Dataset
from framework.data.images.normalize import BatchTransform
from framework.data.sampler import BatchPlan
from framework.data.transforms import batched as batch_transforms
from framework.data.transforms import geometric as transforms
from framework.errors import UserError
from framework.structures import Batch
from framework.tasks.collate import new_tensor


class InMemory:
    """`images` is uint8 (N, C, H, W), and `labels` (N,). `source` names their file in messages."""

    def __init__(self, images: NDArray[np.uint8], labels: NDArray[Any], classes: Sequence[str], source: Path) -> None:
        if len(images) != len(labels):
            raise UserError(f"{source}: there are {len(images):,} images, but {len(labels):,} labels.")
        if len(wrong := labels[(labels < 0) | (labels >= len(classes))]):
            raise UserError(f"{source} has the label {wrong[0]}, but its classes run from 0 to {len(classes) - 1}.")
        self.images = torch.from_numpy(np.require(images, requirements=["C", "W"]))
        self.labels = torch.from_numpy(labels.astype(np.int64))
        self.classes = list(classes)
        digest = hashlib.sha256(self.images.numpy().data)
        digest.update(self.labels.numpy().data)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index].clone(), int(self.labels[index])  # a transform may work in place


@dataclass(frozen=True)
class Slicer:
    """Makes a plan's batch. A sample's augmentation depends on its place in the run alone, as it does in BatchMaker."""

    samples: InMemory
    transforms: Sequence[BatchTransform]

    def __call__(self, plan: BatchPlan) -> Batch:
        indices = torch.from_numpy(np.array(plan.indices))
        images = self.samples.images.index_select(0, indices)
        for number, transform in enumerate(self.transforms):
            images = transform(images, plan.draws("batched", number))
        if get_worker_info():
            images = new_tensor(*images.shape).copy_(images)
        return Batch(images, self.samples.labels.index_select(0, indices), plan.size, plan.weight)


def slicer_for(dataset: Dataset, built: Sequence[Any], channels: int) -> Slicer | None:
    """None unless the data is one dataset in memory, and each of the `built` transforms can take a batch."""
    part, *others = dataset.parts
    if others or part.relabel is not None or not isinstance(part.samples, InMemory):
        return None
    if part.samples.images.shape[1] != channels or any(getattr(each, "func", None) not in _BATCHED for each in built):
        return None
    arguments = [dict(each.keywords) for each in built]
    if any(each.pop("mirrored_labels", None) for each in arguments):  # a batch's flip leaves the labels
        return None
    pairs = zip(built, arguments, strict=True)
    return Slicer(part.samples, [functools.partial(_BATCHED[each.func], **own) for each, own in pairs])


_BATCHED: dict[Any, Callable[..., Tensor]] = {
    transforms.flip: batch_transforms.flip,
    transforms.shift: batch_transforms.shift,
}
