"""Making the batch that a plan describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from framework.data.collate import COLLATE, Sample
from framework.data.datasets import Dataset
from framework.data.images import as_tensor
from framework.data.sampler import BatchPlan
from framework.errors import UserError
from framework.seeding import reseed
from framework.structures import Batch


@dataclass(frozen=True)
class BatchMaker:
    """The result depends on the plan alone, whichever process makes it."""

    dataset: Dataset
    transforms: Sequence[Callable[[Sample], Any]]
    task: str
    channels: int

    def __call__(self, plan: BatchPlan) -> Batch:
        samples = []
        for place, index in enumerate(plan.indices, plan.first):
            reseed(*plan.stream, place)
            try:
                samples.append(self._sample(index))
            except UserError as error:
                name = self.dataset.describe(index)
                raise UserError(str(error) if name in str(error) else f"{name}: {error}") from None
            except StopIteration as error:  # let through, it would pass for the end of the data
                raise RuntimeError(f"Loading {self.dataset.describe(index)} raised StopIteration.") from error
            except Exception as error:
                error.add_note(f"This happened while loading {self.dataset.describe(index)}.")
                raise
        images, targets = COLLATE[self.task](
            samples, lambda place: self.dataset.describe(plan.indices[place]), len(self.dataset.classes)
        )
        return Batch(images, targets, plan.size, plan.weight)

    def _sample(self, index: int) -> Sample:
        sample = self._checked(self.dataset[index], "the dataset")
        for transform in self.transforms:
            sample = self._checked(transform(sample), "a transform")
        image = sample[0]
        if not image.is_floating_point() and len(image) != self.channels:
            raise UserError(f"its image has {len(image)} channels, but MODEL.PIXEL_MEAN has {self.channels} values.")
        return sample

    def _checked(self, sample: Any, source: str) -> Sample:
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise UserError(f"{source} returned a {type(sample).__name__}, not a pair (image, target).")
        return as_tensor(sample[0], self.channels), sample[1]
