"""The inputs that an export is traced and checked with, and PyTorch's results for them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from framework.workbench.export.network import Network, Outputs

Size = tuple[int, int]

_ABOVE_ANY_SCORE = 2.0


@dataclass(frozen=True)
class Case:
    """Holds one input and PyTorch's outputs for it. `threshold` is None for a network that has none."""

    images: Tensor
    threshold: float | None
    expected: Outputs

    @property
    def size(self) -> Size:
        return self.images.shape[2], self.images.shape[3]

    def __str__(self) -> str:
        count = "an image" if len(self.images) == 1 else f"{len(self.images)} images"
        return f"{count} of {self.size[1]}x{self.size[0]} pixels"


def draw_test_image(size: Size) -> Image.Image:
    """Returns coloured shapes under noise. On noise alone, which looks alike all over, scores would tie."""
    random, image = np.random.default_rng(0), Image.new("RGB", size[::-1], "grey")
    draw = ImageDraw.Draw(image)
    for number in range(60):
        centre, reach = random.random(2) * image.size, random.uniform(0.02, 0.2, 2) * image.size
        shape = draw.ellipse if number % 2 else draw.rectangle
        shape([*(centre - reach), *(centre + reach)], tuple(random.integers(256, size=3).tolist()))
    return Image.fromarray((np.asarray(image) * 0.9 + random.uniform(0, 25, (*size, 3))).astype(np.uint8))


def make_trace_case(network: Network, image: Tensor) -> Case:
    """Returns the input to trace with, which no check uses. `image` is (C, H, W), after the test transforms."""
    mirrored = image.flip(2)
    if not network.is_batched:
        return _case_with_rows(10, network, mirrored[None])
    # Two, because a batch of one is easily taken for a size to squeeze or to broadcast.
    return _case(network, torch.stack([mirrored, mirrored.flip(1)]), None)


def make_check_cases(network: Network, image: Tensor) -> Iterator[Case]:
    """Yields inputs with other pixels, sizes, batch sizes and numbers of rows than the traced one."""
    yield _case(network, image[None], network.threshold)
    turned = image.flip(1)
    if network.is_batched:
        darkest = image.min()
        yield _case(
            network, torch.stack([turned, torch.lerp(image, darkest, 0.7), image.max() + darkest - image]), None
        )
    elif network.threshold is not None:
        yield _case_with_rows(30, network, turned[None])
        yield _case(network, turned[None], _ABOVE_ANY_SCORE)
    else:
        yield _case(network, turned[None], None)
        blank = _case(network, torch.zeros_like(image)[None], None)
        if not len(next(iter(blank.expected.values()))):  # or else its scores tie
            yield blank
    if not network.takes_any_size:
        return
    for size, count in zip(_other_sizes(*image.shape[1:]), (60, 20, 4), strict=True):
        resized = functional.interpolate(turned[None], size, mode="bilinear")
        with suppress(Exception):  # a size that the model itself does not take
            yield _case_with_rows(count, network, resized)


def fix_batch(network: Network, count: int, cases: list[Case]) -> list[Case]:
    """Makes the network take `count` images, and returns the cases with that many. The added images are shifted."""
    network.batch, filled = count, []
    for case in cases:
        own, step = case.images, case.size[1] // count + 1
        images = [own[number % len(own)].roll(number // len(own) * step, 2) for number in range(count)]
        filled.append(_case(network, torch.stack(images), case.threshold))
    return filled


def _other_sizes(height: int, width: int) -> list[Size]:
    """Returns a larger size of the other orientation and a smaller one, both odd, and one in multiples of 32."""
    return [
        ((width + 40) | 1, (height + 4) | 1),
        ((height * 2 // 3) | 1, (width * 3 // 5) | 1),
        ((height // 32 + 1) * 32, (width // 32 + 2) * 32),
    ]


@torch.no_grad()
def _case(network: Network, images: Tensor, threshold: float | None) -> Case:
    return Case(images, threshold, network(images, threshold))


def _case_with_rows(count: int, network: Network, images: Tensor) -> Case:
    """Returns a case whose threshold up to `count` rows pass. It lies in a wide gap between two scores."""
    if network.threshold is None:
        return _case(network, images, None)
    everything = _case(network, images, 0.0)
    scores = everything.expected["scores"].sort(descending=True).values[count // 2 : count + 1]
    if len(scores) < 2 or scores[0] == scores[-1]:
        return everything
    place = int(scores.diff().argmin())
    return _case(network, images, float(scores[place : place + 2].mean()))
