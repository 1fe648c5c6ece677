"""The regions that an R-CNN's second stage trains on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from framework.detection.models.parts.ground_truth import IGNORED


class Regions(NamedTuple):
    """Holds a batch's regions end to end, in the order of their images.

    Attributes:
        boxes: (R, 4).
        images: (R,), the image that each is in.
        matches: (R,), the index of its object within that image, or -1 for the background.
    """

    boxes: Tensor
    images: Tensor
    matches: Tensor

    @classmethod
    def from_padded(cls, boxes: Tensor, matches: Tensor) -> Self:
        """Returns those of (N, S, 4) boxes that (N, S) `matches` does not ignore. It waits for the device once."""
        rows = torch.where(matches != IGNORED)
        return cls(boxes[rows], rows[0], matches[rows])

    def select(self, is_kept: Tensor) -> Self:
        """Returns some of the regions. It waits for the device once."""
        (rows,) = torch.where(is_kept)
        return type(self)(*(each[rows] for each in self))

    def pick(self, values: Tensor) -> Tensor:
        """Returns the value of each region's object, from padded (N, G, ...) values. The background's is arbitrary."""
        return values[self.images, self.matches.clamp(min=0)]
