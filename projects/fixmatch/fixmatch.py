"""FixMatch (Sohn and others, 2020) with an EMA teacher, and a dataset that keeps only a few labels."""

from collections import Counter
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Subset

from framework import DATASETS, STEPS, Hook, Runner, UserError, build_model


@STEPS.register("fixmatch")
class FixMatch(Hook):
    """Adds a loss on strong views of unlabelled images, against the teacher's confident labels for their weak views.

    The teacher is a moving average of the model. It is also what is evaluated, and written to the weight files.
    """

    def __init__(
        self,
        classes: list[str],
        stream: str = "unlabelled",
        threshold: float = 0.95,
        weight: float = 1.0,
        decay: float = 0.99,
    ) -> None:
        self.classes, self.stream, self.threshold, self.weight, self.decay = classes, stream, threshold, weight, decay

    def __call__(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        views = batch.streams[self.stream].images
        if not (isinstance(views, tuple) and len(views) == 2):
            raise UserError(f"FixMatch needs a weak and a strong view. Give the stream {self.stream!r} two `views`.")
        weak, strong = views
        with torch.no_grad():
            confidence, labels = self.teacher(weak).float().softmax(1).max(1)
        losses = functional.cross_entropy(model(strong), labels, reduction="none") * (confidence >= self.threshold)
        return {**model(*batch), "loss_unlabelled": self.weight * losses.mean()}

    def before_restore(self, runner: Runner) -> None:
        self.teacher = build_model(runner.cfg, self.classes).eval().requires_grad_(False)
        self.teacher.load_state_dict(runner.model.state_dict())

    def before_run(self, runner: Runner) -> None:
        runner.eval_weights = self.teacher.state_dict()

    @torch.no_grad()
    def after_train_iter(self, runner: Runner) -> None:
        decay = min(self.decay, runner.steps_done / (runner.steps_done + 10))  # forgets the first weights sooner
        for name, value in runner.model.state_dict().items():
            if value.is_floating_point():
                runner.eval_weights[name].lerp_(value, 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return self.teacher.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.teacher.load_state_dict(state)


@DATASETS.register("few_labels")
class FewLabels(Subset[Any]):
    """A random `per_class` images of each class of another dataset. SEED picks them."""

    def __init__(self, dataset: Annotated[Any, DATASETS], per_class: int = 10) -> None:
        chosen, counts = [], Counter[int]()
        for index in torch.randperm(len(dataset)).tolist():
            counts[label := dataset[index][1]] += 1
            if counts[label] <= per_class:
                chosen.append(index)
        super().__init__(dataset, chosen)
        self.classes = dataset.classes
