"""The built-in dataset for detectors."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch

from framework import (
    DATASETS,
    HoldOut,
    IndexedDataset,
    Supplied,
    Task,
    UserError,
    Wanted,
    logger,
    recognise,
)

from .origin import note_origin
from .outlines import Outlines


@DATASETS.register("detection", folder="coco", replaces_root="annotations")
class DetectionDataset(IndexedDataset):
    """Boxes, masks and keypoints: a split of a folder in any layout of boxes, or one file as `annotations`."""

    def __init__(
        self,
        root: Path,
        split: str = "train",
        annotations: Path | None = None,
        images: Path | None = None,
        crowd_as_instances: bool = False,
        task: Annotated[Task | None, Supplied()] = None,
        holdout: Annotated[HoldOut | None, Supplied()] = None,
        layout: Annotated[str, Supplied("DATASETS.FORMAT")] = "",
    ) -> None:
        self.fields = ["boxes", "labels", *(key for key in ("masks", "keypoints") if task and key in task.fields)]
        with_masks, with_keypoints = "masks" in self.fields, "keypoints" in self.fields
        if images and not images.is_dir():
            raise UserError(f"There is no image folder {images}.")
        if annotations and not annotations.is_file():
            raise UserError(f"There is no annotation file {annotations}.")
        found = recognise(annotations or root, "detection", "" if annotations else layout)
        if not found.has_objects:
            raise UserError(
                f"{annotations or root} has a class for each image, in the layout {found.entry.name}, and no boxes. "
                "Choose a classifier's recipe, such as classify_r18."
            )
        if annotations and found.is_unsplit:
            if split not in ("train", "val"):  # those two may be left over from a recipe
                raise UserError(
                    f"The split {split!r} is asked for, but `annotations` names the file {annotations}. Keep one."
                )
            split = "all"
        contours = task is not None and "contours" in task.fields
        further = tuple(getattr(task, "object_fields", ()))
        wanted = Wanted(True, with_masks or contours, with_keypoints, crowd_as_instances, images, contours, further)
        super().__init__(found, split, wanted, holdout)
        index = self.index
        self.classes, self.labels = self.truth.classes, self.truth.labels
        self.keypoint_names = self.truth.keypoint_names
        self.used_classes = [self.classes[label] for label in np.unique(self.labels)]
        self.is_annotated = bool(len(self.truth.labels))
        if self.is_annotated and with_masks and not self.truth.has_masks:
            raise UserError(f"{index.source} has no masks, which the model needs. Choose a model for boxes.")
        if self.is_annotated and with_keypoints and not self.truth.has_keypoints:
            raise UserError(f"{index.source} has no keypoints, which the model needs. Choose a model for boxes.")
        logger.info(f"{index.source}: {len(index):,} images, with {len(self.truth.labels):,} objects.")

    def target(self, position: int) -> dict[str, Any]:
        """Returns an image's objects, without crowd regions. Its masks are Outlines, yet to be rasterised."""
        objects = self.truth.objects(position)
        target: dict[str, Any] = {
            "boxes": torch.from_numpy(objects["boxes"]).float(),
            "labels": torch.from_numpy(objects["labels"]),
        }
        note_origin(target, self, position)
        if "segmentations" in objects:
            target["masks"] = Outlines.of_image(objects["segmentations"], self.size_of(position))
        if "contours" in objects:
            target["contours"] = torch.from_numpy(objects["contours"])
        if "keypoints" in objects:
            target["keypoints"] = torch.from_numpy(objects["keypoints"]).float()
        elif "keypoints" in self.fields:
            target["keypoints"] = torch.zeros(0, len(self.keypoint_names), 3)
        return target | {name: torch.from_numpy(values) for name, values in self.truth.fields_of(position).items()}

    def size_of(self, position: int) -> tuple[int, int]:
        return self.truth.size(position)

    def labels_of(self, position: int) -> list[int]:
        return self.truth.labels_of(position)

    def keypoint_count(self, position: int) -> int:
        return self.truth.count_keypoints(position)
