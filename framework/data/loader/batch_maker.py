"""Making the batch that a plan describes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from framework.annotations.image_files import DamagedImage
from framework.data.datasets.joined import Dataset
from framework.data.images.cache import ImageCache
from framework.data.sampler import BatchPlan
from framework.errors import UserError
from framework.runtime.seeding import derive_seed, reseed
from framework.structures import Batch
from framework.tasks.collate import Collate, Sample

_MOST_SUBSTITUTES = 30


@dataclass(frozen=True)
class BatchMaker:
    """The result depends on the plan alone, whichever process makes it.

    With `substitutes`, another sample takes a damaged image's place, and the batch's `damaged` names it.
    """

    dataset: Dataset
    make_sample: Callable[[Dataset, int], Sample]
    collate: Collate
    substitutes: bool = False

    def __call__(self, plan: BatchPlan) -> Batch:
        damaged: list[str] = []
        places = enumerate(plan.indices, plan.first)
        indices, samples = zip(
            *(self._whole((*plan.stream, place), index, damaged) for place, index in places), strict=True
        )
        images, targets = self.collate(
            samples, lambda place: self.dataset.describe(indices[place]), len(self.dataset.classes)
        )
        batch = Batch(images, targets, plan.size, plan.weight)
        batch.damaged = damaged
        return batch

    def _whole(self, position: tuple[int | str, ...], index: int, damaged: list[str]) -> tuple[int, Sample]:
        for attempt in range(_MOST_SUBSTITUTES * self.substitutes):
            with suppress(DamagedImage):
                return index, self._sample(position, index)
            damaged.append(self.dataset.describe(index))
            index = derive_seed(*position, "substitute", attempt) % len(self.dataset)
        return index, self._sample(position, index)

    def _sample(self, position: tuple[int | str, ...], index: int) -> Sample:
        reseed(*position)
        try:
            return self.make_sample(self.dataset, index)
        except UserError as error:
            name = self.dataset.describe(index)
            if name in str(error):
                raise
            raise UserError(f"{name}: {error}") from None
        except StopIteration as error:  # let through, it would pass for the end of the data
            raise RuntimeError(f"Loading {self.dataset.describe(index)} raised StopIteration.") from error
        except Exception as error:
            error.add_note(f"This happened while loading {self.dataset.describe(index)}.")
            raise


@dataclass(frozen=True)
class CachedBatches:
    """For a classifier whose transforms are all done in its cache: the batch of `otherwise`, in one copy."""

    cache: ImageCache
    otherwise: BatchMaker

    def __call__(self, plan: BatchPlan) -> Batch:
        if (images := self.cache.batch(plan.indices)) is None:
            return self.otherwise(plan)
        labels = torch.tensor(list(map(self.otherwise.dataset.target, plan.indices)))
        return Batch(images, labels, plan.size, plan.weight)
