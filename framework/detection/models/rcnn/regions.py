"""The regions that an R-CNN's second stage trains on."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..parts.ground_truth import IGNORED, GroundTruth
from ..parts.weighing import Rows


@dataclass(frozen=True)
class Regions:
    """Holds a batch's regions end to end, in the order of their images. Some of the R rows may be padding.

    Attributes:
        boxes: (R, 4).
        images: (R,), the image that each is in.
        matches: (R,), the index of its object within that image, BACKGROUND, or IGNORED for padding.
        truth: the batch's objects.
    """

    boxes: Tensor
    images: Tensor
    matches: Tensor
    truth: GroundTruth

    @classmethod
    def from_padded(cls, boxes: Tensor, matches: Tensor, truth: GroundTruth) -> Self:
        """Returns the regions of (N, S, 4) `boxes`, of which those count that (N, S) `matches` does not ignore."""
        images = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(matches).flatten()
        return cls(boxes.flatten(0, 1), images, matches.flatten(), truth).select(matches.flatten() != IGNORED)

    @property
    def is_real(self) -> Tensor:
        """(R,), false for the rows that are padding."""
        return self.matches != IGNORED

    @property
    def is_foreground(self) -> Tensor:
        """(R,), true for the regions that have an object."""
        return self.matches >= 0

    def select(self, is_kept: Tensor) -> Self:
        """Returns regions of which only those count that (R,) `is_kept` marks. The others go, or become padding."""
        rows = Rows(is_kept, self.truth.is_static)
        one_pixel = (torch.arange(4, device=self.boxes.device) // 2).to(
            self.boxes.dtype
        )  # cheap to pool, and not empty
        boxes, matches = rows.fill(rows.of(self.boxes), one_pixel), rows.fill(rows.of(self.matches), IGNORED)
        return type(self)(boxes, rows.of(self.images), matches, self.truth)

    def first_of_each_image(self, count: int) -> Self:
        """Returns each image's first `count` regions. It needs static shapes, where all images have equally many."""
        boxes, images, matches = (
            each.unflatten(0, (len(self.truth.targets), -1))[:, :count].flatten(0, 1)
            for each in (self.boxes, self.images, self.matches)
        )
        return type(self)(boxes, images, matches, self.truth)

    def matched(self, field: str) -> Tensor:
        """Returns (R, ...): a field of each region's object, such as `labels`. Without an object it is arbitrary."""
        return self.pick(self.truth.padded(field))

    def pick(self, values: Tensor) -> Tensor:
        """Works as `matched` does, for (N, G, ...) values of the objects."""
        return values[self.images, self.matches.clamp(min=0)]

    def by_image(self, values: Tensor) -> Tensor:
        """Returns (R, ...) values of the regions as (N, S, ...), with zeros in the rows that are padding."""
        if self.truth.is_static:
            return Rows(self.is_real, is_static=True).fill(values, 0).unflatten(0, (len(self.truth.targets), -1))
        numbers = torch.arange(len(self.truth.targets), device=self.images.device)
        counts = (self.images[:, None] == numbers).sum(0).tolist()  # waits for the device
        return pad_sequence(list(values.split(counts)), batch_first=True)
