"""The detection task."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from framework import TASKS, ImageBatch, InverseTransform, SampleInfo, Supplied, UserError, pad_images

from .commands import DetectionCommands
from .data import targets
from .data.cropping import shrink_cut_boxes
from .data.fields import mirror_fields, mirrored_codes, parse_field_names
from .data.ground_truth import TestTarget, ground_truth_of
from .data.keypoints import keypoint_pairs
from .data.padding import PaddedSides, pad_targets, trim_masks
from .data.targets import CHECKED_LABELS, Sample, size_of
from .data.tiles import count_tiles
from .evaluation.mistakes import DetectorMistakes
from .predict.postprocess import postprocess
from .predict.tiled import detect_in_tiles, needs_tiles
from .predict.views import fuse_detections, mirror_detections

_HEADS = {"masks": "MODEL.ROI_MASK_HEAD", "keypoints": "MODEL.ROI_KEYPOINT_HEAD"}
_BY_SHORT_SIDE = {"resize_short_side", "resize_shortest_edge"}
_KEYPOINT_FILTER = ("MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE", "keypoint_count", "too few labelled keypoints")


@TASKS.register("detection")
class Detection(DetectionCommands):
    """Boxes, with masks or keypoints. The model gets a padded ImageBatch, and a dict of tensors for each image.

    In training, the objects go through the transforms. In evaluation they stay in the image's own pixels, and a probe
    goes in their place, by which the predictions are mapped back.
    """

    evaluators = ("coco",)
    dataset = "detection"
    needs_classes = True
    has_spatial_targets = True

    def __init__(
        self,
        model_options: Annotated[Mapping[str, Any], Supplied()],
        masks: Annotated[bool | None, Supplied("MODEL.MASK_ON")],
        keypoints: Annotated[bool | None, Supplied("MODEL.KEYPOINT_ON")],
        flip_pairs: Annotated[list[list[str]] | None, Supplied("INPUT.KEYPOINT_FLIP_PAIRS")],
        keypoint_offset: Annotated[float, Supplied("INPUT.KEYPOINT_OFFSET")],
        pad_multiple: Annotated[int, Supplied("INPUT.PAD_MULTIPLE")],
        groups_by_aspect: Annotated[bool, Supplied("DATALOADER.ASPECT_RATIO_GROUPING")],
        static_shapes: Annotated[bool | None, Supplied("MODEL.STATIC_SHAPES")] = None,
        compiles: Annotated[bool | str, Supplied("MODEL.COMPILE")] = False,
        model_name: Annotated[str, Supplied("MODEL.NAME")] = "",
        step_name: Annotated[str, Supplied("SOLVER.STEP.NAME")] = "",
        transforms: Annotated[Sequence[Mapping[str, Any]], Supplied("INPUT.TRAIN_TRANSFORMS")] = (),
        short_sides: Annotated[Sequence[int], Supplied("INPUT.MIN_SIZE_TRAIN")] = (),
        longest_side: Annotated[int, Supplied("INPUT.MAX_SIZE_TRAIN")] = 0,
        input_size: Annotated[Sequence[int], Supplied("INPUT.SIZE")] = (),
        scale: Annotated[float, Supplied("INPUT.SCALE")] = 1.0,
        test_tile: Annotated[list[int] | None, Supplied("TEST.TILE_SIZE")] = None,
        test_batch: Annotated[int, Supplied("TEST.IMS_PER_BATCH")] = 1,
        object_fields: Annotated[Sequence[str], Supplied("DATASETS.OBJECT_FIELDS")] = (),
        field_pairs: Annotated[list[list[str]] | None, Supplied("INPUT.FIELD_FLIP_PAIRS")] = None,
    ) -> None:
        switches = {"masks": masks, "keypoints": keypoints}
        self._optional = [name for name, is_on in switches.items() if (model_options[name] if is_on is None else is_on)]
        self.fields = ("boxes", "labels", *self._optional)
        self.image_filters = [_KEYPOINT_FILTER] if "keypoints" in self._optional else []
        self._given_pairs, self._pad_multiple, self._groups_by_aspect = flip_pairs, pad_multiple, groups_by_aspect
        self._flip_pairs: list[tuple[int, int]] = []
        self._keypoint_offset = keypoint_offset
        self.has_static_shapes = bool(static_shapes)
        self._wants_static_shapes = compiles if static_shapes is None else static_shapes
        self._model_name, self._step_name, self._sizing = model_name, step_name, (transforms, short_sides, longest_side)
        names = {choice["NAME"] for choice in transforms}
        self._training_tile = [input_size[0], input_size[-1]] if {"rescale", "crop_around_objects"} <= names else []
        self._test_tile = self._training_tile if test_tile is None else test_tile
        self._scale, self._test_batch = scale, test_batch
        self.object_fields, self._field_pairs = parse_field_names(object_fields), field_pairs
        self._mirrored_codes: dict[str, Tensor] = {}
        self._per_object = set(self.object_fields)

    def check_dataset(self, dataset: Any) -> None:
        self._per_object.update(targets.per_object_fields(dataset))

    def check_model(self, name: str, model: Callable[..., Any], parts: Collection[str]) -> None:
        if getattr(model, "boxes_only", False) and any(_HEADS[field] not in parts for field in self._optional):
            raise UserError(f"{name} predicts boxes alone. MODEL.MASK_ON and MODEL.KEYPOINT_ON are for the R-CNNs.")

    def settle_keys(self, make_model: Callable[[], nn.Module]) -> dict[str, Any]:
        if self._wants_static_shapes:
            from .static_shapes import choose_static_shapes

            is_required = self.has_static_shapes
            self.has_static_shapes = choose_static_shapes(is_required, self._model_name, self._step_name, make_model)
        return {"MODEL.STATIC_SHAPES": self.has_static_shapes, "TEST.TILE_SIZE": self._test_tile}

    def has_steady_shapes(self, is_fixed_size: bool) -> bool:
        # A mask or keypoint head gets another number of regions at every step.
        return is_fixed_size and not self._optional

    def prepare_training(self) -> None:
        self._flip_pairs = keypoint_pairs(self.vocabulary.keypoints, self._given_pairs)
        self._mirrored_codes = mirrored_codes(self.vocabulary.object_fields, self._field_pairs)

    def describe_unreachable(self, model: nn.Module, samples: Iterable[Sample]) -> dict[str, bool]:
        from .reach import describe_unreachable

        names = {choice["NAME"] for choice in self._sizing[0]}
        keys = "INPUT.MIN_SIZE_* and INPUT.MAX_SIZE_*" if names & _BY_SHORT_SIDE else "INPUT.SIZE"
        enlarge = f"raise {keys}, or leave out --config so that `train` plans a scale and tiles"
        enlarge = "raise INPUT.SCALE" if "rescale" in names else enlarge
        return describe_unreachable(model, samples, self.classes, self.padded_size, enlarge)

    def relabel(self, target: Any, label_map: Tensor) -> Any:
        if not isinstance(target, Mapping):
            return target  # `before_transforms` says what is wrong with it
        keys = target.keys() & {"labels", *CHECKED_LABELS}
        return {**target, **{key: label_map[_check_labels(target[key], len(label_map))] for key in keys}}

    def batch_groups(self, sizes: Callable[[], list[Any]], training: bool) -> Sequence[Hashable] | None:
        if not training:
            # Padding moves a detector's predictions, so a batch holds images of one size. A large one is alone.
            return [size if size and not self.is_tiled(size) else None for size in sizes()]
        if self._training_tile or not self._groups_by_aspect:
            return None
        return [operator.gt(*size) if size else 2 for size in sizes()]

    def is_tiled(self, size: tuple[int, int]) -> bool:
        return needs_tiles((round(size[0] * self._scale), round(size[1] * self._scale)), self._test_tile)

    def samples_per_image(self, sizes: Callable[[], list[Any]]) -> Sequence[float] | float:
        if not self._training_tile:
            return 1.0
        return [count_tiles(size, self._scale, self._training_tile) if size else 1.0 for size in sizes()]

    def before_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        image, target = sample
        if info.mode != "train":
            return image, InverseTransform.probe(info.size)
        declared = targets.per_object_fields(info.dataset)
        wrapped = targets.wrap_target(target, info.size, declared, self.object_fields, bool(self._mirrored_codes))
        return image, self._require_fields(_shift_keypoints(wrapped, self._keypoint_offset))

    def apply_transform(self, transform: Any, sample: Sample) -> Sample:
        image, before = sample
        before = before if transform.options["moves_outlines"] else targets.rasterise_masks(before)
        moved, after = transform((image, dict(before)))
        sizes = size_of(image), size_of(moved)
        return moved, targets.check_transformed(before, after, *sizes, self._flip_pairs, self._mirrored_codes)

    def after_crop(self, before: Any, target: Any, window: tuple[int, int, int, int]) -> Any:
        return shrink_cut_boxes(before, target, window)

    def after_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        image, target = sample
        if info.mode == "train":
            target = targets.unwrap_target(target, size_of(image), targets.per_object_fields(info.dataset))
            _check_labels(target["labels"], len(self.classes))
            return image, target
        truth = self._require_fields(ground_truth_of(info, self.object_fields)) if info.mode == "test" else {}
        if truth and info.label_map is not None:
            truth = self.relabel(truth, info.label_map)
            truth = {key: value.numpy() if isinstance(value, Tensor) else value for key, value in truth.items()}
        _check_labels(truth.get("labels", []), len(self.classes))
        return image, TestTarget(InverseTransform.from_probe(target, info.size), truth)

    def collate(self, samples: Sequence[Sample], training: bool) -> tuple[Any, list[Any]]:
        def pad(images: Sequence[Any]) -> Any:
            if isinstance(images[0], tuple):
                return tuple(map(pad, zip(*images, strict=True)))
            sizes = list(map(size_of, images))
            return ImageBatch(pad_images(images, at_least=self.padded_size(sizes) if training else (0, 0)), sizes)

        images, objects = [image for image, _ in samples], [target for _, target in samples]
        if training and self.has_static_shapes and isinstance(objects[0], Mapping):  # an unlabelled image has none
            sizes = list(map(size_of, images))
            objects = pad_targets(objects, sizes, self.padded_size(sizes), self._per_object)
        return pad(images), objects

    def split(self, images: Any, targets: Any, rows: slice) -> tuple[Any, Any]:
        def trim(images: Any) -> Any:
            """Removes the padding that only other images needed."""
            if not isinstance(images, ImageBatch):
                return tuple(map(trim, images)) if type(images) is tuple else images
            height, width = self.padded_size(images.sizes)
            trimmed = images.tensors[..., :height, :width]
            if self.has_static_shapes:  # a graph is compiled for its input's strides too, and a view has the batch's
                layout = torch.contiguous_format if images.tensors.is_contiguous() else torch.channels_last
                trimmed = trimmed.clone(memory_format=layout)
            return ImageBatch(trimmed, images.sizes)

        images, targets = super().split(images, targets, rows)
        if self.has_static_shapes and isinstance(images, ImageBatch):
            targets = [
                trim_masks(target, self.padded_size(images.sizes)) if isinstance(target, dict) else target
                for target in targets
            ]
        return trim(images), targets

    def infer_batch(self, forward: Callable[[Any], Any], images: Any, targets: list[TestTarget]) -> tuple[Any, Any]:
        if not (isinstance(images, ImageBatch) and any(needs_tiles(size, self._test_tile) for size in images.sizes)):
            return super().infer_batch(forward, images, targets)

        def detect(tiles: ImageBatch) -> Any:
            unmoved = [TestTarget(InverseTransform(size, (1, 1), (0, 0)), {}) for size in tiles.sizes]
            return self.postprocess(forward(tiles), tiles, unmoved)[0]

        found = [
            detect_in_tiles(detect, self, image[:, :height, :width], target.inverse, self._test_tile, self._test_batch)
            for image, (height, width), target in zip(images.tensors, images.sizes, targets, strict=True)
        ]
        return found, list(map(_truth_as_tensors, targets))

    def forward(self, model: nn.Module, images: Any) -> Any:
        options = {"box_masks": True} if "box_masks" in inspect.signature(model.forward).parameters else {}
        return model(images, **options)

    def postprocess(self, outputs: Any, images: Any, targets: list[TestTarget]) -> tuple[Any, Any]:
        """Returns two lists with a dict for each image, both in the original images' pixels."""
        inverses = [target.inverse for target in targets]
        on_cpu, _ = super().postprocess(outputs, images, None)
        found = postprocess(on_cpu, images, inverses, len(self.classes))
        return [_shift_keypoints(each, -self._keypoint_offset) for each in found], list(map(_truth_as_tensors, targets))

    def mirror_outputs(self, outputs: Any, images: ImageBatch, label_map: Tensor) -> list[dict[str, Any]]:
        pairs = zip(outputs, images.sizes, strict=True)
        mirrored = (mirror_detections(found, width, label_map, self._test_flip_pairs) for found, (_, width) in pairs)
        return [mirror_fields(found, self._test_mirrored_codes) for found in mirrored]

    def merge_views(self, predictions: Sequence[Any], is_mirrored: Sequence[bool]) -> list[dict[str, Any]]:
        return [fuse_detections(views, is_mirrored) for views in zip(*predictions, strict=True)]

    @functools.cached_property
    def _test_flip_pairs(self) -> list[tuple[int, int]]:
        return keypoint_pairs(self.vocabulary.keypoints, self._given_pairs)

    @functools.cached_property
    def _test_mirrored_codes(self) -> dict[str, Tensor]:
        return mirrored_codes(self.vocabulary.object_fields, self._field_pairs)

    def rank_mistakes(self) -> DetectorMistakes:
        return DetectorMistakes(self.classes)

    @functools.cached_property
    def padded_size(self) -> PaddedSides:
        """The function from the sizes of a training batch's images to the size that they are padded to."""
        if self.has_static_shapes:
            return PaddedSides.for_transforms(*self._sizing, self._pad_multiple)
        return PaddedSides(self._pad_multiple, is_fixed=True)

    def _require_fields(self, target: dict[str, Any]) -> dict[str, Any]:
        for key in (*self._optional, *self.object_fields):
            # An empty test set of an index has none of its optional fields.
            if key not in target and ("bbox" not in target or len(target["bbox"])):
                raise UserError(f"its target has no `{key}`, which the model needs.")
        return target


def _truth_as_tensors(target: TestTarget) -> dict[str, Any]:
    return {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in target.truth.items()}


def _shift_keypoints(objects: dict[str, Any], offset: float) -> dict[str, Any]:
    if not offset or "keypoints" not in objects:
        return objects
    shifted = objects["keypoints"].clone()
    shifted[..., :2] += offset
    return objects | {"keypoints": shifted}


def _check_labels(labels: Any, num_classes: int) -> list[int]:
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if wrong := [label for label in labels if not isinstance(label, int | np.integer) or not 0 <= label < num_classes]:
        raise UserError(
            f"it has the label {wrong[0]}, but labels run from 0 to {num_classes - 1}, with none for the background."
        )
    return labels
