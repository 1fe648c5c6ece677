"""The built-in sampler, which chooses the anchors or proposals that a loss is taken over."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...keys import BOX_SAMPLERS
from .ground_truth import BACKGROUND
from .sizes import check_size

Sampler = Callable[[Tensor], Tensor]


@BOX_SAMPLERS.register("random", check_arg=check_size)
class RandomSampler:
    """Draws `count` boxes of each image: foreground up to `foreground_fraction` of them, and then background."""

    def __init__(self, count: int, foreground_fraction: float) -> None:
        self.count, self.foreground_fraction = count, foreground_fraction

    @property
    def most_foreground(self) -> int:
        """The most foreground boxes of an image. They come first among its indices."""
        return int(self.count * self.foreground_fraction)

    def __call__(self, matches: Tensor) -> Tensor:
        """Returns (N, count) indices into (N, A) `matches`. Where an image has too few boxes, -1 fills the rest."""
        keys = torch.rand(matches.shape, device=matches.device)

        def draw(is_wanted: Tensor, count: int) -> Tensor:
            drawn, indices = keys.masked_fill(~is_wanted, -1).topk(min(count, keys.shape[1]))
            return indices.masked_fill(drawn < 0, -1)

        foreground = draw(matches >= 0, self.most_foreground)
        both = torch.cat([foreground, draw(matches == BACKGROUND, self.count)], 1)
        chosen = both.gather(1, (both < 0).int().argsort(dim=1, stable=True)[:, : self.count])
        return functional.pad(chosen, (0, self.count - chosen.shape[1]), value=-1)
