"""Joining samples into a batch, for each task."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from framework.data.inverse_transform import FramedTruth
from framework.errors import UserError, too_little_shared_memory
from framework.structures import ImageBatch, rounded_up

Sample = tuple[Tensor, Any]
Namer = Callable[[int], str]  # from a sample's place in the batch to its name
Collate = Callable[[Sequence[Sample], Namer, int], tuple[Any, Any]]


def collate_classification(samples: Sequence[Sample], name: Namer, num_classes: int) -> tuple[Tensor, Tensor]:
    """(N, C, H, W) images and (N,) labels."""
    shape, labels = samples[0][0].shape, []
    for place, (image, target) in enumerate(samples):
        if image.shape != shape:
            raise UserError(
                f"{name(0)} has the shape {tuple(shape)} and {name(place)} has {tuple(image.shape)}, but a "
                "classifier's batch needs one. Add `resize` to INPUT.TRAIN_TRANSFORMS and INPUT.TEST_TRANSFORMS."
            )
        try:
            labels.append(operator.index(target))
        except TypeError:
            labels.append(-1)
        if not 0 <= labels[-1] < num_classes:
            raise UserError(f"{name(place)} has the label {target!r}, not an integer from 0 to {num_classes - 1}.")
    return padded_batch([image for image, _ in samples]), torch.tensor(labels, dtype=torch.int64)


def collate_detection(
    samples: Sequence[Sample], name: Namer, num_classes: int, multiple: int = 1
) -> tuple[ImageBatch, list[Any]]:
    """Images padded to a `multiple` of pixels, and each image's target as it is."""
    for place, (_, target) in enumerate(samples):
        labels = (target.truth if isinstance(target, FramedTruth) else target)["labels"].tolist()
        if wrong := [label for label in labels if not 0 <= label < num_classes]:
            raise UserError(
                f"{name(place)} has the label {wrong[0]}, but labels run from 0 to {num_classes - 1}, "
                "with none for the background."
            )
    images = [image for image, _ in samples]
    sizes = [(image.shape[1], image.shape[2]) for image in images]
    return ImageBatch(padded_batch(images, multiple), sizes), [target for _, target in samples]


def new_tensor(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Not filled. In a worker it is in shared memory, so that handing it over copies nothing."""
    if get_worker_info() is None:
        return torch.empty(shape, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    try:
        return torch.empty(0, dtype=dtype).set_(torch.UntypedStorage._new_shared(size)).view(shape)
    except RuntimeError as error:
        # Left to the queue, this would fail on a thread that tells nobody, and the run would hang.
        raise too_little_shared_memory(f"for {size / 2**20:.0f} MiB more of a batch", error) from None


def padded_batch(images: list[Tensor], multiple: int = 1) -> Tensor:
    channels, height, width = (max(image.shape[axis] for image in images) for axis in range(3))
    sides = rounded_up(height, multiple), rounded_up(width, multiple)
    batch = new_tensor(len(images), *sides, channels, dtype=images[0].dtype).permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        if image.shape != slot.shape:
            slot.zero_()
        slot[:, : image.shape[1], : image.shape[2]] = image.as_subclass(Tensor)
    return batch
