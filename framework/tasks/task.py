"""The `Task` base class: what the loader, the engine, evaluation and the commands ask about a kind of problem."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from framework.errors import UserError
from framework.structures import map_tensors, to_cpu
from framework.tasks.collate import Sample, collate_targets, select_rows, stack_images
from framework.tasks.commands import TaskCommands
from framework.tasks.vocabulary import Vocabulary


@dataclass(frozen=True)
class SampleInfo:
    """Describes the sample that a task is preparing.

    Attributes:
        mode: `train` if the model will get the target, `test` if evaluators will, and `predict` if there is none.
        size: the image's (height, width) before the transforms.
        dataset, index: the registered dataset that gave the sample, and its index there. None and 0 in `predict`.
        target: the target as that dataset gave it.
        label_map: the model's label for each of that dataset's own, or None if they are the same.
    """

    mode: Literal["train", "test", "predict"]
    size: tuple[int, int]
    dataset: Any = None
    index: int = 0
    target: Any = None
    label_map: Tensor | None = None


class Task(TaskCommands):
    """Defines how a kind of problem's samples become batches, and how a model's outputs become predictions.

    As it is, this class serves any problem whose target is a number, a tensor or a dict of those. A subclass overrides
    what differs. The methods are called in this order:

        sample = before_transforms(dataset[index], info)       # in a worker process
        for transform in transforms:
            sample = apply_transform(transform, sample)
        sample = after_transforms(sample, info)
        images, targets = collate(samples, training)
        losses = model(*split(images, targets, rows))          # in training, for each micro-batch
        outputs = forward(model, images)                       # in evaluation, where `infer_batch` calls these two
        predictions, targets = postprocess(outputs, images, targets)

    Attributes:
        evaluators: the default of TEST.EVALUATORS.
        dataset: the registered dataset that reads `--data` where the config's own cannot, if there is one.
        needs_classes: a dataset without `classes` is refused.
        fields: the parts of a target that the built-in datasets are to give, of `boxes`, `labels`, `masks` and
            `keypoints`. In place of `masks`, `contours` gives the (G, P, 2) points round each object.
        object_fields: the further fields that those datasets are to give for each object, each with its kind, or with
            "" if the data is to decide.
        has_spatial_targets: whether targets follow the image through geometric transforms. Such an image is always
            decoded at its full size, and cannot go through INPUT.BATCH_TRANSFORMS. With None, they do if they hold a
            `tv_tensors` value.
        allows_shortcuts: a target is a number, and the methods up to `collate` only check it. The loader may then take
            whole batches from memory or from its cache. A subclass that overrides one of those has to set it again.
        has_static_shapes: training batches have a few shapes, each of which MODEL.COMPILE is to compile by itself.
        image_filters: rules that leave training images out. Each is a config key with the least count, the dataset's
            method that counts for an index, and what such an image has, for the log.
        name: the name that it is registered under. The framework sets it.
        vocabulary: the model's `classes`, `keypoints` and `object_fields`. The framework sets it from the data.
    """

    evaluators: Sequence[str] = ()
    dataset: str = ""
    needs_classes: bool = False
    fields: Collection[str] = ()
    object_fields: Mapping[str, str] = {}
    has_spatial_targets: bool | None = None
    allows_shortcuts: bool = False
    has_static_shapes: bool = False
    image_filters: Sequence[tuple[str, str, str]] = ()
    name: str = ""
    vocabulary: Vocabulary = Vocabulary()

    @property
    def classes(self) -> list[str]:
        """The model's class names, by label."""
        return self.vocabulary.classes

    def implements(self, method: str) -> bool:
        """Returns whether this task overrides one of the base class's methods."""
        return getattr(type(self), method) is not getattr(Task, method)

    def require(self, method: str, purpose: str) -> None:
        """Raises a UserError unless this task overrides `method`."""
        if not self.implements(method):
            page = "commands" if hasattr(TaskCommands, method) else "tasks"
            raise UserError(
                f"The task {self.name!r} has no method `{method}`, which {purpose} needs. "
                f"docs/extending/{page}.md describes it."
            )

    def check_dataset(self, dataset: Any) -> None:
        """Raises a UserError if a registered dataset, just built, does not suit the task."""

    def check_model(self, name: str, model: Callable[..., Any], parts: Collection[str]) -> None:
        """Raises a UserError if the registered `model`, which takes the keys `parts`, cannot serve the task."""

    def settle_keys(self, make_model: Callable[[], nn.Module]) -> dict[str, Any]:
        """Returns values for the task's open keys, by dotted name, at each start of training and before its loader.

        A run stores them, and its task is then built with them. `make_model()` builds a model to look at, on the CPU.
        """
        return {}

    def has_steady_shapes(self, is_fixed_size: bool) -> bool:
        """Tells whether training steps repeat the same shapes, so that tuning cuDNN's kernels pays.

        `is_fixed_size` says that the training transforms end at one size.
        """
        return True

    def prepare_training(self) -> None:
        """Checks or logs the task's settings, once a process, before the first training sample is loaded."""

    def describe_unreachable(self, model: nn.Module, samples: Iterable[Sample]) -> dict[str, bool]:
        """Returns messages that count the targets which the model cannot learn, each with whether it is a warning.

        A new run's start and `check-data --config` call it on the CPU, with random samples that have gone through the
        training transforms. It need not take them all, and must leave the model as it is.
        """
        return {}

    def relabel(self, target: Any, label_map: Tensor) -> Any:
        """Returns `target` with each label `k` replaced by `label_map[k]`.

        It joins datasets whose classes differ, and swaps left and right classes in a flip.
        """
        raise UserError(
            f"the task {self.name!r} has no method `relabel`, which datasets with different `classes` need, as do "
            "classes that change places in a flip. INPUT.CLASS_FLIP_PAIRS [] turns the latter off."
        )

    def batch_groups(self, sizes: Callable[[], list[Any]], training: bool) -> Sequence[Hashable] | None:
        """Returns a key for each sample, where only those with equal keys are to share a batch, or None if all may.

        `sizes()` gives each image's (height, width), or None where its dataset has no `size_of`. Training keys are
        integers, and what is left over of each shares a batch. In evaluation, a sample whose key is None is alone.
        """
        return None

    def samples_per_image(self, sizes: Callable[[], list[Any]]) -> Sequence[float] | float:
        """Returns how often an epoch shows each training image, or all of them. `sizes` is as in `batch_groups`."""
        return 1.0

    def before_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        """Returns the (image, target) that the first transform gets. The image is a (C, H, W) `tv_tensors.Image`."""
        return sample

    def apply_transform(self, transform: Callable[[Sample], Sample], sample: Sample) -> Sample:
        """Calls one transform. Its registration's options are in `transform.options`."""
        return transform(sample)

    def after_crop(self, before: Any, target: Any, window: tuple[int, int, int, int]) -> Any:
        """Returns the `target` that a built-in transform has cut out of `before`, mended.

        `window` is the crop's top, left, height and width.
        """
        return target

    def after_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        """Returns the (image, target) to collate. A UserError that is raised here gets the sample's name."""
        return sample

    def collate(self, samples: Sequence[Sample], training: bool) -> tuple[Any, Any]:
        """Joins samples into (N, C, H, W) images, or a tuple of those for views, and their stacked targets."""
        images, targets = zip(*samples, strict=True)
        return stack_images(images), collate_targets(targets)

    def split(self, images: Any, targets: Any, rows: slice) -> tuple[Any, Any]:
        """Returns the micro-batch that holds some `rows` of a batch, for gradient accumulation."""
        return select_rows(images, targets, rows)

    def infer_batch(self, forward: Callable[[Any], Any], images: Any, targets: Any) -> tuple[Any, Any]:
        """Returns a batch's (predictions, targets) for the evaluators. It may call `forward(images)` several times."""
        return self.postprocess(forward(images), images, targets)

    def forward(self, model: nn.Module, images: Any) -> Any:
        """Calls the model in evaluation, inside autocast and without gradients."""
        return model(images)

    def postprocess(self, outputs: Any, images: Any, targets: Any) -> tuple[Any, Any]:
        """Returns the (predictions, targets) that evaluators get, on the CPU. The arguments are on the device."""
        return map_tensors(to_cpu, (outputs, targets))

    def mirror_outputs(self, outputs: Any, images: Any, label_map: Tensor) -> Any:
        """For TEST.AUG.FLIP: turns what `forward` gave for the mirrored `images` into outputs for those themselves.

        `label_map` has the label that each class gets in a mirror.
        """
        raise NotImplementedError

    def merge_views(self, predictions: Sequence[Any], is_mirrored: Sequence[bool]) -> Any:
        """For TEST.AUG: returns a batch's predictions from those of each view, which `postprocess` gave."""
        raise NotImplementedError

    def rank_mistakes(self) -> Any:
        """Returns an object that finds a test set's worst images for the report, or None if the task has none.

        On rank 0, its `add(indices, predictions, targets)` gets every batch. Its `worst()` then returns, by index, what
        worst_images.json holds of each image. `threshold` is the lowest score that counts, or None, and
        `picture_side` the longer side of the pictures to keep.
        """
        return None
