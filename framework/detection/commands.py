"""What `predict`, `export`, `check-data`, `check-model` and `new` do for a detector."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor, nn

from framework import DATASETS, ImageBatch, Plan, Task, Tile, UserError, logger

from .data.fields import further_columns
from .evaluation.operating_point import RESULTS
from .export import pad_detections, pair_detections
from .predict.tiles import Record, merge_detections

if TYPE_CHECKING:
    from framework import Survey

_FIRST_OUTPUTS = ("boxes", "labels", "scores")
_OVERFIT_SCENES = (((128, 160), 2), ((144, 120), 1))  # the size and the index of two generated images
_REGIONS = 32  # that an R-CNN trains on in each image. With its usual 512, its heads take nearly all the time
_IOU = 0.5
_USUAL_LIMIT = 100  # of an image's detections


class DetectionCommands(Task):
    """Implements the optional methods for a model that returns boxes, labels and scores for each image."""

    template = Path(__file__).with_name("templates")
    generated_dataset = "shapes"
    uses_readers = True
    generated_size = (480, 640)
    export_rows = "detections"
    overfit_unit = "objects found"
    overfit_advice = (
        "boxes are x1, y1, x2, y2 in the input's pixels, labels start at 0, and the best have the highest scores"
    )

    _across_classes = False  # the model's NMS leaves one box for an object, whatever its class
    _may_be_limited = False  # the model has a limit of its own that cannot be lifted, and no warning has said so

    @staticmethod
    def plan(survey: "Survey") -> Plan | None:
        from .plan import plan_detection

        return plan_detection(survey)

    def prepare_to_predict(self, model: nn.Module, threshold: float, overridden: Sequence[str]) -> None:
        """Lifts the limit on an image's detections for those that reach `threshold`, unless the user has set it."""
        from .models.parts.detection_filter import DetectionFilter

        filters = [layer for layer in model.modules() if isinstance(layer, DetectionFilter)]
        for layer in filters:
            layer.unlimited_from = None if "TEST.DETECTIONS_PER_IMAGE" in overridden else threshold
            self._across_classes = getattr(layer.nms, "across_classes", False)
        if cfg := getattr(model, "exported_cfg", None):
            self._across_classes = cfg.MODEL.NMS.ARGS.get("across_classes", False)
        self._may_be_limited = not filters

    def to_records(self, predictions: list[dict[str, Any]], threshold: float) -> list[list[Record]]:
        """Returns all of each image's detections, whatever the threshold."""
        for scores in (found["scores"] for found in predictions):
            if self._may_be_limited and len(scores) >= _USUAL_LIMIT and scores.min() >= threshold > 0:
                self._may_be_limited = False
                logger.warning(
                    f"All {len(scores)} detections of an image reach the threshold, so the model may have left more "
                    "out. Add a higher TEST.DETECTIONS_PER_IMAGE to the command, or predict with --tile."
                )
        return [sorted(self._describe_detections(found), key=lambda each: -each["score"]) for found in predictions]

    def _describe_detections(self, found: dict[str, Any]) -> list[Record]:
        """Returns an image's records, with whatever the model has added to each detection."""
        records = self.target_to_records(found)
        for name, values in further_columns(found, self.vocabulary.object_fields).items():
            for record, value in zip(records, values, strict=False):
                record.setdefault(name, value)
        return records

    def operating_point(self, results: Mapping[str, float | None]) -> dict[str, float]:
        return {key: value for key, name in RESULTS.items() if (value := results.get(name)) is not None}

    def merge_tiles(self, tiles: Sequence[Tile], size: tuple[int, int]) -> list[Record]:
        return merge_detections(tiles, size, self._across_classes)

    def target_to_records(self, target: dict[str, Any]) -> list[Record]:
        columns = {"label": [self.classes[label] for label in target["labels"].tolist()]}
        if "scores" in target:
            columns["score"] = target["scores"].tolist()
        columns["box"] = target["boxes"].double().round(decimals=3).tolist()
        if "masks" in target:
            columns["mask"] = list(target["masks"])
        if "keypoints" in target:
            columns["keypoints"] = target["keypoints"].double().round(decimals=3).tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def export_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        return self._detect_for_export(model, images, 1)[0]

    def export_padded_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        layer = self.find_score_filter(model)
        limit = getattr(layer, "limit", None) or getattr(layer, "detections_per_img", _USUAL_LIMIT)
        return pad_detections(self._detect_for_export(model, images, len(images)), limit)

    def import_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return outputs

    def _detect_for_export(self, model: nn.Module, images: Tensor, count: int) -> list[dict[str, Tensor]]:
        output = self.forward(model, ImageBatch(images, [(images.shape[2], images.shape[3])] * count))
        if not (isinstance(output, list | tuple) and len(output) == count and all(map(_is_detections, output))):
            raise UserError(
                "In evaluation a detector returns for each image a dict of tensors: boxes, labels and scores."
            )
        return [
            {name: found[name] for name in (*_FIRST_OUTPUTS, *found) if isinstance(found[name], Tensor)}
            for found in output
        ]

    def find_score_filter(self, model: nn.Module) -> nn.Module | None:
        from torchvision.models.detection import FCOS, RetinaNet
        from torchvision.models.detection.roi_heads import RoIHeads

        from .models.parts.detection_filter import DetectionFilter

        kinds = FCOS | RetinaNet | RoIHeads | DetectionFilter
        filters: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, kinds)]
        return filters[0] if len(filters) == 1 else None

    def pair_rows(self, expected: dict[str, Tensor], actual: dict[str, Tensor]) -> tuple[int, int]:
        return pair_detections(expected, actual)

    def check_predictions(self, predictions: list[dict[str, Any]], count: int) -> str:
        scores = torch.cat([found["scores"].flatten() for found in predictions])
        if len(scores) and not 0 <= scores.min() <= scores.max() <= 1:
            raise UserError(f"Scores run from {scores.min():.3g} to {scores.max():.3g}. Give 0 to 1, by a sigmoid say.")
        return f"{len(scores)} detections in {count} images"

    def count_correct(self, predictions: list[dict[str, Any]], targets: list[dict[str, Any]]) -> tuple[int, int]:
        """Counts the objects that are found, by only as many of an image's best detections as it has objects."""
        from torchvision.ops import box_iou

        right = 0
        for found, target in zip(predictions, targets, strict=True):
            best = found["scores"].argsort(descending=True)[: len(target["labels"])]
            hits = box_iou(target["boxes"].float(), found["boxes"][best]) >= _IOU
            right += int((hits & (target["labels"][:, None] == found["labels"][best])).any(1).sum())
        return right, sum(len(target["labels"]) for target in targets)

    def overfit_samples(self) -> list[tuple[Image.Image, Any]]:
        """Returns two small generated images, with a few plain objects each."""
        samples = []
        for size, index in _OVERFIT_SCENES:
            shapes = DATASETS.get("shapes")(size=size, keypoints=len(self.vocabulary.keypoints), task=self)
            image, target = shapes[index]
            for name, field in self.vocabulary.object_fields.items():
                target[name] = target[name] % len(field.values) if field.values else target[name].float()
            samples.append((image, target | {"labels": target["labels"] % len(self.classes)}))
        return samples

    def speed_up_checks(self, model: nn.Module) -> None:
        from torchvision.models.detection.roi_heads import RoIHeads

        from .models.parts.samplers import RandomSampler
        from .models.rcnn.roi_stage import RoiStage

        for layer in model.modules():
            if isinstance(layer, RoIHeads):
                layer.fg_bg_sampler.batch_size_per_image = min(layer.fg_bg_sampler.batch_size_per_image, _REGIONS)
            elif isinstance(layer, RoiStage) and isinstance(layer.sampler, RandomSampler):
                layer.sampler.count = min(layer.sampler.count, _REGIONS)

    def empty_targets(self, targets: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
        return [{key: values[:0] for key, values in target.items()} for target in targets[:count]] + targets[count:]


def _is_detections(found: Any) -> bool:
    return isinstance(found, dict) and all(isinstance(found.get(name), Tensor) for name in _FIRST_OUTPUTS)
