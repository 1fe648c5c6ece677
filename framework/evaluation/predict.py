"""Running a model on one batch, for evaluation or for a prediction."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from framework.data.augmented_mapper import ViewTargets
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.solver.cudnn import without_autotuning
from framework.solver.precision import Precision
from framework.structures import ImageBatch, map_leaves
from framework.tasks.task import Task


def predict_batch(task: Task, model: nn.Module, images: Any, targets: Any, precision: Precision) -> tuple[Any, Any]:
    """Returns the (predictions, targets) that evaluators get, on the CPU."""
    # A sharded model runs only if every process runs it, and a task may call it more often for one image than another.
    in_step, last = is_sharded(model), None

    def forward(inputs: Any) -> Any:
        with precision.autocast(), nullcontext() if task.has_steady_shapes(False) else without_autotuning():
            return model(inputs) if getattr(model, "includes_forward", False) else task.forward(model, inputs)

    def forward_in_step(inputs: Any) -> Any:
        nonlocal last
        comm.all_reduce_max(1)
        return forward(last := inputs)

    predict = functools.partial(_predict_views, task) if isinstance(targets, ViewTargets) else task.infer_batch
    predicted = predict(forward_in_step if in_step else forward, images, targets)
    while in_step and comm.all_reduce_max(0)[0]:
        forward(last)
    return predicted


def _predict_views(task: Task, forward: Callable[[Any], Any], images: Any, targets: ViewTargets) -> tuple[Any, Any]:
    """Predicts at each size, and mirrored, and merges the predictions."""

    def forward_mirrored(inputs: Any) -> Any:
        outputs = forward(map_leaves(Tensor | ImageBatch, _mirror, inputs))
        return task.mirror_outputs(outputs, inputs, torch.tensor(targets.mirrored_labels, dtype=torch.int64))

    forwards = [forward] if targets.mirrored_labels is None else [forward_mirrored, forward]  # it may work in place
    views = [task.infer_batch(each, *batch) for batch in zip(images, targets.by_size, strict=True) for each in forwards]
    is_mirrored = [each is forward_mirrored for each in forwards] * len(images)
    return task.merge_views([predictions for predictions, _ in views], is_mirrored), views[0][1]


def _mirror(images: Tensor | ImageBatch) -> Tensor | ImageBatch:
    """Mirrors each image left to right, and leaves its padding where it is."""
    if isinstance(images, Tensor):
        return images.flip(-1)
    mirrored = images.tensors.clone()
    for image, (_, width) in zip(mirrored, images.sizes, strict=True):
        image[..., :width] = image[..., :width].flip(-1)
    return ImageBatch(mirrored, images.sizes)
