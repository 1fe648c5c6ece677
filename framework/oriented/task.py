"""The task of oriented boxes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import tv_tensors

from framework import TASKS, ImageBatch, Plan, SampleInfo, Supplied, Tile, UserError
from framework.detection import Detection, DetectorMistakes, merge_detections

from .boxes import from_corners
from .evaluator import OrientedEvaluator
from .merging import OrientedPieces, fuse_views
from .nms import OrientedFilter
from .polygons import cut_to_windows, oriented_iou, smallest_rectangles

if TYPE_CHECKING:
    from framework import Survey

Objects = dict[str, Any]
Record = dict[str, Any]
Sample = tuple[Any, Any]

_IOU = 0.5
_USUAL_LIMIT = 100  # of an image's detections


@TASKS.register("oriented")
class Oriented(Detection):
    """Oriented boxes: detection in which each object is the smallest rectangle round its `contours`.

    A training target's `contours` are that rectangle's (G, 4, 2) corners. Detections, and the ground truth that
    evaluators get, have them as `corners`. All have the upright `boxes` too.
    """

    evaluators = ("oriented",)
    template = None  # type: ignore[assignment]

    def __init__(
        self,
        make_nms: Annotated[Callable[..., Any], Supplied("MODEL.ORIENTED_NMS")],
        limit: Annotated[int | None, Supplied("TEST.DETECTIONS_PER_IMAGE")],
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.fields = (*self.fields, "contours")
        self._exported_filter = OrientedFilter(0, limit or _USUAL_LIMIT, make_nms)

    @staticmethod
    def plan(survey: "Survey") -> Plan | None:
        from .plan import plan_oriented

        return plan_oriented(survey)

    def check_model(self, name: str, model: Callable[..., Any], parts: Collection[str]) -> None:
        if "masks" in self.fields or "keypoints" in self.fields:
            raise UserError(f"{name} predicts oriented boxes alone. Leave MODEL.MASK_ON and MODEL.KEYPOINT_ON out.")

    def before_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        image, target = sample
        if info.mode == "train" and isinstance(target, Mapping) and "boxes" in target:
            target = {**target, "contours": _rectangles(target)}
        return _follow_boxes(super().before_transforms((image, target), info))

    def apply_transform(self, transform: Any, sample: Sample) -> Sample:
        return _follow_boxes(super().apply_transform(transform, sample))

    def after_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        image, target = super().after_transforms(sample, info)
        if info.mode == "train":
            target["contours"] = _rectangles(target)  # a stretch makes parallelograms of them
        elif info.mode == "test":
            target.truth["corners"] = _rectangles(target.truth, torch.float64).numpy()
            target.truth.pop("contours", None)
        return image, target

    def postprocess(self, outputs: Any, images: Any, targets: list[Any]) -> tuple[Any, Any]:
        predictions, truths = super().postprocess(outputs, images, targets)
        for found, inverse in zip(predictions, (target.inverse for target in targets), strict=True):
            rectangles = smallest_rectangles(inverse.points(_check_corners(found).double()))
            corners, boxes = cut_to_windows(rectangles, [0, 0, *inverse.size[::-1]])
            found |= {"corners": torch.from_numpy(corners).float(), "boxes": torch.from_numpy(boxes).float()}
        return predictions, truths

    def mirror_outputs(self, outputs: Any, images: ImageBatch, label_map: Tensor) -> list[Objects]:
        mirrored = super().mirror_outputs(outputs, images, label_map)
        for found, (_, width) in zip(mirrored, images.sizes, strict=True):
            x, y = _check_corners(found).unbind(2)
            found["corners"] = torch.stack([width - x, y], 2)
        return mirrored

    def merge_views(self, predictions: Sequence[Any], is_mirrored: Sequence[bool]) -> list[Objects]:
        return [fuse_views(views, is_mirrored) for views in zip(*predictions, strict=True)]

    def rank_mistakes(self) -> DetectorMistakes:
        return DetectorMistakes(self.classes, OrientedEvaluator.overlaps)

    def operating_point(self, results: Mapping[str, float | None]) -> dict[str, float]:
        ours = {name.replace("obb/", "bbox/"): value for name, value in results.items() if name.startswith("obb/")}
        return super().operating_point(ours)

    def target_to_records(self, target: Objects) -> list[Record]:
        corners = target["corners" if "corners" in target else "contours"].double().round(decimals=3).tolist()
        return [each | {"corners": own} for each, own in zip(super().target_to_records(target), corners, strict=True)]

    def prepare_to_predict(self, model: nn.Module, threshold: float, overridden: Sequence[str]) -> None:
        is_exported = hasattr(model, "exported_cfg")
        super().prepare_to_predict(self._exported_filter if is_exported else model, threshold, overridden)

    def merge_tiles(self, tiles: Sequence[Tile], size: tuple[int, int]) -> list[Record]:
        across_classes = getattr(self._exported_filter.nms, "across_classes", False)
        return merge_detections(tiles, size, across_classes, OrientedPieces(size))

    def count_correct(self, predictions: list[Objects], targets: list[Objects]) -> tuple[int, int]:
        """Counts the objects that are found, by only as many of an image's best detections as it has objects."""
        right = 0
        for found, truth in zip(predictions, targets, strict=True):
            best = found["scores"].argsort(descending=True)[: len(truth["labels"])]
            hits = torch.from_numpy(oriented_iou(found["corners"][best], truth["corners"]) >= _IOU)
            right += int((hits & (found["labels"][best, None] == truth["labels"])).any(0).sum())
        return right, sum(len(truth["labels"]) for truth in targets)

    def export_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        """Returns the best candidates before NMS, for which ONNX has no operator."""
        with self._without_nms(model):
            return super().export_outputs(model, images)

    def export_padded_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        with self._without_nms(model):
            return super().export_padded_outputs(model, images)

    def import_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._exported_filter(from_corners(outputs["corners"]), outputs["scores"], outputs["labels"])

    def _without_nms(self, model: nn.Module) -> AbstractContextManager[None]:
        layer = self.find_score_filter(model)
        return layer.without_nms() if isinstance(layer, OrientedFilter) else nullcontext()


def _rectangles(objects: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns the (G, 4, 2) corners of the smallest rectangles round the `contours`, an array or a list of (P, 2)."""
    count, contours = len(objects["boxes"]), objects.get("contours", ())
    try:
        groups = [contours] if hasattr(contours, "shape") else [[each] for each in contours]
        arrays = [np.asarray(each, dtype=np.float64) for each in groups if count]
    except (TypeError, ValueError):
        arrays = []
    is_usable = all(
        each.ndim == 3 and each.shape[1] and each.shape[2] == 2 and np.isfinite(each).all() for each in arrays
    )
    if not is_usable or sum(map(len, arrays)) != count:
        raise UserError(
            f"for oriented boxes its target needs `contours`: for each of its {count} boxes, the (P, 2) points round "
            "the object, such as its four corners."
        )
    return torch.from_numpy(np.concatenate([np.zeros((0, 4, 2)), *map(smallest_rectangles, arrays)])).to(dtype)


def _follow_boxes(sample: Sample) -> Sample:
    """Cuts a training target's corners to its upright boxes, which every crop has cut, and fits those to what is left.

    The corners become keypoints, which every geometric transform moves and none clips.
    """
    image, target = sample
    if "contours" not in target:  # in evaluation it is a probe
        return sample
    upright = target["boxes"]
    corners, boxes = cut_to_windows(target["contours"].numpy(), upright.numpy())
    return image, target | {
        "boxes": tv_tensors.wrap(torch.from_numpy(boxes).float(), like=upright),
        "contours": tv_tensors.KeyPoints(torch.from_numpy(corners).float(), canvas_size=upright.canvas_size),
    }


def _check_corners(found: Objects) -> Tensor:
    count, corners = len(found["boxes"]), found.get("corners")
    if not isinstance(corners, Tensor) or corners.shape != (count, 4, 2):
        raise UserError(
            f"An oriented detector returns `corners` beside its {count} boxes, of the shape ({count}, 4, 2)."
        )
    if not corners.isfinite().all():
        raise FloatingPointError("The model's corners are not finite in evaluation.")
    return corners
