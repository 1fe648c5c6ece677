"""The detection evaluator."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from numpy.typing import NDArray
from torchvision.ops import box_convert

from framework import EVALUATORS, Dataset, Supplied, Task, UserError, logger, some_of, write_text

from ..data.dataset import DetectionDataset
from ..data.keypoints import oks_sigmas
from ..data.targets import Truth
from ..predict.postprocess import Detections
from .matching import box_overlaps
from .metrics import Record, Scorer
from .operating_point import BestF1

_KEY_OF_KIND = {"segm": "masks", "keypoints": "keypoints"}


@EVALUATORS.register("coco")
class CocoEvaluator:
    """COCO's AP and AR for boxes, masks and keypoints, and the score threshold of the boxes' best F1.

    It also writes the detections in COCO's results format. A subclass scores boxes of another `box_kind` that hotcoco
    knows, by its own `overlaps` and `box_numbers`.
    """

    box_kind = "bbox"
    overlaps = staticmethod(box_overlaps)

    def __init__(
        self,
        test_set: Annotated[Dataset, Supplied()],
        task: Annotated[Task, Supplied()],
        results_folder: Annotated[Path, Supplied()],
        sigmas: Annotated[Sequence[float], Supplied("TEST.KEYPOINT_OKS_SIGMAS")],
        cap: Annotated[int | None, Supplied("TEST.DETECTIONS_PER_IMAGE")] = None,
    ) -> None:
        self._folder, self._keypoint_names = results_folder, test_set.vocabulary.keypoints
        # The file whose category ids the detections get: the dataset's own, or that of the one that it wraps.
        sources = [each for each in test_set.parts[0].indexed if isinstance(each, DetectionDataset)]
        own_classes = list(getattr(test_set.parts[0].samples, "classes", ()))
        has_its_classes = [
            each.classes == own_classes and len(own_classes) == len(each.truth.classes) for each in sources
        ]
        self._source = sources[0] if has_its_classes == [True] else None
        self._has_ids_of_files = bool(sources)
        self._ids = _category_ids(test_set, self._source)
        self._scorer = Scorer(
            test_set.classes,
            {category_id: label for label, category_id in enumerate(self._ids) if category_id is not None},
            cap,
            oks_sigmas(self._keypoint_names, sigmas, "TEST.KEYPOINT_OKS_SIGMAS") if "keypoints" in task.fields else (),
        )
        # The first is the task's headline.
        kinds = [*(kind for kind in ("keypoints", "segm") if _KEY_OF_KIND[kind] in task.fields), self.box_kind, "bbox"]
        self._records: dict[str, list[Record]] = {kind: [] for kind in kinds}
        self._truths: list[Truth] = []
        self._owners: list[int] = []  # for each record, its image's place in `_truths`
        self._unscored: set[str] = set()
        self._is_annotated = self._source is None or self._source.is_annotated
        self._best_f1 = BestF1([key is not None for key in self._ids], self.box_kind, self.overlaps)
        self.metrics = [name for kind in self._records for name in self._scorer.names(kind)] + self._best_f1.names
        self.metrics = self.metrics if self._is_annotated else []
        self.higher_is_better = [name for name in self.metrics if name != f"{self.box_kind}/threshold"]

    def box_numbers(self, objects: dict[str, Any]) -> NDArray[Any]:
        """Returns, for an image's detections or ground truth, each one's value under `box_kind` in COCO's files."""
        return box_convert(objects["boxes"].double(), "xyxy", "xywh").numpy()

    def announce(self) -> None:
        """Says, before the run, how it will be scored."""
        if self._scorer.sigmas:
            pairs = zip(self._keypoint_names, self._scorer.sigmas, strict=True)
            shown = ", ".join(f"{name} {sigma:g}" for name, sigma in pairs)
            logger.info(f"Keypoints are scored with these sigmas, which TEST.KEYPOINT_OKS_SIGMAS sets: {shown}.")
        lacking = [repr(name) for name, key in zip(self._scorer.classes, self._ids, strict=True) if key is None]
        if lacking and self._source and not self._is_annotated:
            problem = (
                f"{self._source.index.source} has no category for {len(lacking)} of the model's classes, so their "
                f"detections cannot be written: {some_of(lacking)}. It has {some_of(map(repr, self._source.classes))}."
            )
            if len(lacking) == len(self._ids):
                raise UserError(problem)
            logger.warning(problem)
        if self._source:
            self._warn_of_crowding([len(self._source.labels_of(position)) for position in range(len(self._source))])

    def process(self, predictions: list[Detections], targets: list[dict[str, Any]]) -> None:
        for found, target in zip(predictions, targets, strict=True):
            self._truths.append(
                {key: value.numpy().copy() if hasattr(value, "numpy") else value for key, value in target.items()}
            )
            if self.box_kind != "bbox":
                self._truths[-1][self.box_kind] = self.box_numbers(target)
            self._best_f1.add(found, target)
            self._unscored |= {key for kind, key in _KEY_OF_KIND.items() if key in found and kind not in self._records}
            heads = [
                {"image_id": target["image_id"], "category_id": self._ids[label], "score": score}
                for label, score in zip(found["labels"].tolist(), found["scores"].tolist(), strict=True)
            ]
            self._owners += [len(self._truths) - 1 for head in heads if head["category_id"] is not None]
            for kind, records in self._records.items():
                bodies = self._bodies(found, kind) if heads else []
                records += [
                    head | body for head, body in zip(heads, bodies, strict=True) if head["category_id"] is not None
                ]

    def compute(self) -> dict[str, float | None]:
        for image_id, count in Counter(str(truth["image_id"]) for truth in self._truths).most_common(1):
            if count > 1:
                self._renumber_images(f"DATASETS.TEST: {count} images have the image_id {image_id}.")
        for key in sorted(self._unscored):
            logger.warning(f"The model predicts {key}, which are scored only with MODEL.{key[:-1].upper()}_ON true.")
        if self._source is None:
            self._warn_of_crowding([int((~truth["iscrowd"]).sum()) for truth in self._truths])
        results: dict[str, float | None] = {}
        for kind, records in self._records.items():
            file = self._folder / f"detections_{kind}.json"
            write_text(file, json.dumps(records) + "\n")
            if self._is_annotated:
                results |= self._scorer.score(self._truths, records, kind)
            else:
                logger.info(f"The test set has no annotations to score against. Its detections are in {file}")
        return results | self._best_f1.compute() if self._is_annotated else results

    def _renumber_images(self, problem: str) -> None:
        """Gives each sample an id of its own, where a wrapper repeats a file's images or joins several files'."""
        if not self._has_ids_of_files:
            raise UserError(f"{problem} Give each its own.")
        logger.warning(f"{problem} Each is scored by itself, and the written detections number the images from 0.")
        for number, truth in enumerate(self._truths):
            truth["image_id"] = number
        for records in self._records.values():
            for record, number in zip(records, self._owners, strict=True):
                record["image_id"] = number

    def _warn_of_crowding(self, counts: list[int]) -> None:
        if warning := self._scorer.crowding(counts, next(iter(self._records)), "TEST.DETECTIONS_PER_IMAGE"):
            logger.warning(f"DATASETS.TEST: {warning}")

    def _bodies(self, found: Detections, kind: str) -> list[Record]:
        if kind == "bbox":
            return [{kind: box} for box in CocoEvaluator.box_numbers(self, found).round(3).tolist()]
        if kind == self.box_kind:
            return [{kind: box} for box in self.box_numbers(found).round(6).tolist()]
        key = _KEY_OF_KIND[kind]
        if key not in found:
            raise UserError(f"MODEL.{key[:-1].upper()}_ON is true, but the model predicts no `{key}`.")
        if kind == "segm":
            return [{"segmentation": mask} for mask in found["masks"]]
        if found["keypoints"].shape[1:] != (len(self._keypoint_names), 3):
            raise UserError(
                f"The data has {len(self._keypoint_names)} keypoints, but the model's have the shape "
                f"{tuple(found['keypoints'].shape)}."
            )
        return [{"keypoints": points} for points in found["keypoints"].double().flatten(1).numpy().round(3).tolist()]


def _category_ids(test_set: Dataset, source: DetectionDataset | None) -> list[int | None]:
    """Returns the id of each of the model's labels. A class that the file does not declare has none."""
    if source is None:
        return list(range(len(test_set.classes)))
    by_name = dict(zip(source.classes, source.truth.category_ids, strict=True))
    if not by_name:  # a Pascal VOC split with no objects, numbered as one with all of them would be
        by_name = {name: number for number, name in enumerate(sorted(test_set.classes), 1)}
    return [by_name.get(name) for name in test_set.classes]
