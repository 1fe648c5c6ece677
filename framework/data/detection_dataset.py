"""The built-in dataset for detectors."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from framework.annotations.coco_json import read_coco
from framework.annotations.coco_shapes import ShapeReader
from framework.annotations.ground_truth import GroundTruth
from framework.annotations.layouts import read_split
from framework.annotations.masks import as_rle, decode
from framework.annotations.repairs import clipped_corners, repaired
from framework.data.images import read_image
from framework.errors import UserError
from framework.log import logger
from framework.registry import DATASETS


@DATASETS.register("detection", folder="coco", _supplied=("with_masks", "with_keypoints"), _replaces_root="annotations")
class DetectionDataset:
    """Boxes, masks and keypoints: a split of a COCO or Pascal VOC folder, or one COCO file as `annotations`."""

    def __init__(
        self,
        root: Path,
        split: str = "train",
        annotations: Path | None = None,
        images: Path | None = None,
        crowd_as_instances: bool = False,
        with_masks: bool = False,
        with_keypoints: bool = False,
    ) -> None:
        if images and not images.is_dir():
            raise UserError(f"There is no image folder {images}.")
        if annotations and split not in ("train", "val"):  # those two may be left over from a recipe
            raise UserError(
                f"The split {split!r} is asked for, but `annotations` names the file {annotations}. Keep one."
            )
        if annotations:
            index = read_coco(annotations, images or annotations.parent, ShapeReader(with_masks, with_keypoints))
        else:
            index = read_split(root, split, images, with_masks, with_keypoints)
        self.index = repaired(index, crowd_as_instances, "the dataset the argument `crowd_as_instances: true`")
        self.truth = GroundTruth(self.index)
        self.classes = self.truth.classes
        self.keypoint_names = self.truth.shapes.keypoint_names
        self._has_keypoints = with_keypoints
        self.is_annotated = bool(len(self.truth.labels))
        if self.is_annotated and with_masks and not self.truth.has_masks:
            raise UserError(f"{index.source} has no masks, which the model needs. Choose a model for boxes.")
        if self.is_annotated and with_keypoints and not self.truth.has_keypoints:
            raise UserError(f"{index.source} has no keypoints, which the model needs. Choose a model for boxes.")
        self.fingerprint = self._fingerprint()
        logger.info(f"{index.source}: {len(index):,} images, with {len(self.truth.labels):,} objects.")

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Image.Image, dict[str, Any]]:
        """Without crowd regions. An object that has no mask gets one of zeros."""
        shapes, rows, size = self.truth.shapes, self.index.rows(position), self.size_of(position)
        kept = ~shapes.crowd[rows]
        target = {
            "boxes": torch.from_numpy(clipped_corners(shapes.boxes[rows][kept], np.array(size))).float(),
            "labels": torch.from_numpy(self.truth.labels[rows][kept]),
        }
        image = self.image(position)  # first, since it checks the size that the masks are made in
        if shapes.masks is not None:
            masks = [mask for mask, keep in zip(self.truth.packed_masks(position), kept, strict=True) if keep]
            target["masks"] = torch.zeros(len(masks), *size, dtype=torch.uint8)
            for slot, mask in zip(target["masks"], masks, strict=True):
                if mask:
                    slot.copy_(torch.from_numpy(decode(as_rle(mask, size))))
        if shapes.keypoints is not None:
            target["keypoints"] = torch.from_numpy(shapes.keypoints[rows][kept]).float()
        elif self._has_keypoints:
            target["keypoints"] = torch.zeros(0, len(self.keypoint_names), 3)
        return image, target

    def image(self, position: int) -> Image.Image:
        return read_image(self.index.path(position), self.index.size(position))

    def file_name(self, position: int) -> str:
        return str(self.index.path(position))

    def size_of(self, position: int) -> tuple[int, int]:
        return self.truth.size(position)

    def labels_of(self, position: int) -> list[int]:
        rows = self.index.rows(position)
        return self.truth.labels[rows][~self.truth.shapes.crowd[rows]].tolist()

    def _fingerprint(self) -> str:
        shapes, digest = self.truth.shapes, hashlib.sha256(self.index.files.buffer)
        arrays = (self.index.sizes, self.index.starts, self.truth.labels, shapes.boxes, shapes.crowd, shapes.difficult)
        for values in (*arrays, shapes.keypoints):
            digest.update(b"" if values is None else values.tobytes())
        digest.update(b"" if shapes.masks is None else shapes.masks.buffer)
        return digest.hexdigest()
