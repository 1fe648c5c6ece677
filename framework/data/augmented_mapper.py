"""Test-time augmentation's side of loading: a mapper that gives each image at several sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.config.node import Config
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import as_tensor
from framework.data.mapper import Mapper
from framework.errors import UserError
from framework.registry import TRANSFORMS
from framework.registry.component import Component
from framework.tasks.collate import Sample


class ViewTargets(NamedTuple):
    """A batch's targets at each size. `mirrored_labels` has each label in a mirror, or is None for no flips."""

    by_size: Sequence[Any]
    mirrored_labels: list[int] | None


@dataclass(frozen=True)
class AugmentedMapper(Mapper):
    """Maps a sample once for each size, to a tuple of images and one of targets. Flips are made on the device."""

    by_size: Sequence[Mapper] = ()
    mirrored_labels: list[int] | None = None

    def __call__(self, dataset: Dataset, index: int, step: int = 0, damaged: list[str] | None = None) -> Sample:
        images, targets = zip(*(mapper(dataset, index) for mapper in self.by_size), strict=True)
        return images, targets

    def map_image(self, image: Any) -> Sample:
        pixels = as_tensor(image, self.decoder.channels, self.decoder.tones)
        images, targets = zip(*(mapper.map_image(pixels.clone()) for mapper in self.by_size), strict=True)
        return images, targets

    def collate(self, samples: Sequence[Sample], training: bool) -> tuple[Any, Any]:
        by_size = zip(*(zip(*sample, strict=True) for sample in samples), strict=True)
        images, targets = zip(*(self.task.collate(each, training) for each in by_size), strict=True)
        return images, ViewTargets(targets, self.mirrored_labels)


def with_input_size(cfg: Config, short_side: int, name: str) -> Config:
    """Returns the config with the sizes of evaluation scaled, so that their short side is `short_side`.

    At a fixed scale, that side is the one of a training tile. `name` is the option that asks for it.
    """
    used = [each for choice in cfg.INPUT.TEST_TRANSFORMS for each in Component(TRANSFORMS, choice).walk()]
    sized = (each.takes(size) and size not in each.args for each in used for size in ("input_size", "short_sides"))
    if not (any(sized) or any(each.entry.options["sets_scale"] for each in used)):
        raise UserError(f"{name} has no effect: none of INPUT.TEST_TRANSFORMS takes INPUT.SIZE or INPUT.MIN_SIZE_TEST.")
    cfg = cfg.thawed()
    sizes = cfg.INPUT
    sizes.SCALE *= short_side / min(sizes.SIZE)
    sizes.SIZE = [round(side * short_side / min(sizes.SIZE)) for side in sizes.SIZE]
    sizes.MAX_SIZE_TEST = max(round(sizes.MAX_SIZE_TEST * short_side / sizes.MIN_SIZE_TEST), 1)
    sizes.MIN_SIZE_TEST = short_side
    cfg.freeze()
    return cfg
