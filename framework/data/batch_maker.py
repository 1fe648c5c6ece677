"""Making the batch that a plan describes."""

from collections.abc import Callable
from dataclasses import dataclass

from framework.data.collate import Collate, Sample
from framework.data.datasets import Dataset
from framework.data.sampler import BatchPlan
from framework.errors import UserError
from framework.seeding import reseed
from framework.structures import Batch


@dataclass(frozen=True)
class BatchMaker:
    """The result depends on the plan alone, whichever process makes it."""

    dataset: Dataset
    make_sample: Callable[[Dataset, int], Sample]
    collate: Collate

    def __call__(self, plan: BatchPlan) -> Batch:
        samples = []
        for place, index in enumerate(plan.indices, plan.first):
            reseed(*plan.stream, place)
            try:
                samples.append(self.make_sample(self.dataset, index))
            except UserError as error:
                name = self.dataset.describe(index)
                raise UserError(str(error) if name in str(error) else f"{name}: {error}") from None
            except StopIteration as error:  # let through, it would pass for the end of the data
                raise RuntimeError(f"Loading {self.dataset.describe(index)} raised StopIteration.") from error
            except Exception as error:
                error.add_note(f"This happened while loading {self.dataset.describe(index)}.")
                raise
        images, targets = self.collate(
            samples, lambda place: self.dataset.describe(plan.indices[place]), len(self.dataset.classes)
        )
        return Batch(images, targets, plan.size, plan.weight)
