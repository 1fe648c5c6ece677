"""Presents an index's objects image by image, with labels numbered from 0."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations.boxes import clipped_corners, to_corners
from framework.annotations.index import Index, Shapes
from framework.annotations.masks import as_rle, contours_of, extent, rle_size, unpack_mask

# One image's ground truth, in its original pixels, with the keys documented for evaluators. The extra key `bbox`
# keeps the file's own x, y, width, height: a round trip through corners could move an IoU of 0.5 across the threshold.
Truth = dict[str, Any]

# The keys for LVIS's evaluation: the labels known to be absent from an image, and those not exhaustively annotated.
CHECKED_LABELS = ("absent_labels", "partial_labels")


def unnamed(count: int) -> tuple[str, ...]:
    """Returns "0", "1", ... as the names of keypoints that the data does not name."""
    return tuple(map(str, range(count)))


class Labels:
    """Maps an index's category ids to labels from 0. Categories with the same name become one class.

    Attributes:
        classes: the class names, in the order of their category ids.
        category_ids: the category id that results files give each class.
        label_of: the label of each category id, except the index's `headings`.
        labels: (M,), the label of each object.
    """

    def __init__(self, index: Index) -> None:
        categories = {key: name for key, name in sorted(index.categories.items()) if key not in index.headings}
        self.classes = list(dict.fromkeys(categories.values()))
        by_name = {name: label for label, name in enumerate(self.classes)}
        self.label_of = {key: by_name[name] for key, name in categories.items()}
        used, places = np.unique(index.category_ids, return_inverse=True)
        self.labels = np.array([self.label_of[key] for key in used.tolist()], dtype=np.int64)[places]
        preferred = {categories[key]: key for key in [*reversed(categories), *reversed(used.tolist())]}
        self.category_ids = [preferred[name] for name in self.classes]


class GroundTruth(Labels):
    """Gives each image's objects in the form that evaluators take. With `as_contours`, masks become `contours`.

    Attributes:
        fields: (M,) numbers for each of the index's further fields, once the run has decided how to code them.
    """

    def __init__(self, index: Index, as_contours: bool = False) -> None:
        super().__init__(index)
        self.index, self._as_contours = index, as_contours
        self.fields: dict[str, NDArray[Any]] = {}

    @property
    def shapes(self) -> Shapes:
        assert self.index.shapes is not None, "the shapes were not asked for"
        return self.index.shapes

    @property
    def keypoint_names(self) -> Sequence[str]:
        return self.shapes.keypoint_names

    @property
    def has_masks(self) -> bool:
        return self.shapes.masks is not None and bool(self.shapes.masks.buffer)

    @property
    def has_keypoints(self) -> bool:
        return self.shapes.keypoints is not None and bool((self.shapes.keypoints[..., 2] > 0).any())

    def packed_masks(self, position: int) -> list[bytes]:
        masks, rows = self.shapes.masks, self.index.rows(position)
        return [] if masks is None else [masks[row] for row in range(rows.start, rows.stop)]

    def size(self, position: int) -> tuple[int, int]:
        """Returns the image's (height, width). If none is recorded, returns a size that contains its masks."""
        if size := self.index.size(position):
            return size
        masks = list(filter(None, self.packed_masks(position)))
        boxes = np.array([[0, 0, 0, 0], *(extent(mask)[0] for mask in masks)])
        width, height = (np.clip(boxes[:, :2] + boxes[:, 2:], 0, 2**15).max(0) + 2).astype(int).tolist()
        return next(filter(None, map(rle_size, masks)), (height, width))

    def labels_of(self, position: int) -> list[int]:
        """Returns the labels of an image's objects, without crowd regions."""
        rows = self.index.rows(position)
        return self.labels[rows][~self.shapes.crowd[rows]].tolist()

    def objects(self, position: int) -> dict[str, Any]:
        """Returns an image's objects, without crowd regions.

        They have `boxes`, (N, 4) corners within the image, and `labels`. Where they were read, they also have
        (N, K, 3) `keypoints`, and `segmentations` in COCO's form, which is an empty list for no mask.
        """
        shapes, rows = self.shapes, self.index.rows(position)
        kept = np.arange(rows.start, rows.stop)[~shapes.crowd[rows]]
        boxes = clipped_corners(shapes.boxes[kept], np.array(self.size(position)))
        objects: dict[str, Any] = {"boxes": boxes, "labels": self.labels[kept]}
        if shapes.masks is not None and self._as_contours:
            objects["contours"] = contours_of([shapes.masks[row] for row in kept.tolist()])
        elif shapes.masks is not None:
            objects["segmentations"] = [unpack_mask(shapes.masks[row]) for row in kept.tolist()]
        if shapes.keypoints is not None:
            objects["keypoints"] = shapes.keypoints[kept]
        return objects

    def fields_of(self, position: int) -> dict[str, NDArray[Any]]:
        """Returns the further fields of an image's `objects`."""
        rows = self.index.rows(position)
        return {name: values[rows][~self.shapes.crowd[rows]] for name, values in self.fields.items()}

    def count_keypoints(self, position: int) -> int:
        """Returns the number of an image's labelled keypoints."""
        points = self.shapes.keypoints
        return 0 if points is None else int(np.count_nonzero(points[self.index.rows(position), :, 2]))

    def of_image(self, position: int, size: tuple[int, int] | None = None) -> Truth:
        """Returns one image's ground truth. Polygons are rasterised at `size`, by default the recorded one."""
        shapes, rows, size = self.shapes, self.index.rows(position), size or self.size(position)
        boxes = shapes.boxes[rows]
        truth: Truth = {
            "image_id": self.index.image_id(position),
            "size": size,
            "bbox": boxes,
            "boxes": to_corners(boxes).astype(np.float32),
            "labels": self.labels[rows],
            "area": shapes.areas[rows],
            "iscrowd": shapes.crowd[rows],
            "difficult": shapes.difficult[rows],
        }
        truth = {name: values[rows] for name, values in self.fields.items()} | truth
        if self._as_contours:
            truth["contours"] = contours_of(self.packed_masks(position))
        elif shapes.masks is not None:
            truth["masks"] = [as_rle(mask, size) if mask else None for mask in self.packed_masks(position)]
        if shapes.keypoints is not None:
            truth["keypoints"] = shapes.keypoints[rows]
        if self.index.checked is not None:
            for key, ids in zip(CHECKED_LABELS, json.loads(self.index.checked[position]), strict=True):
                truth[key] = np.array([self.label_of[each] for each in ids if each in self.label_of], dtype=np.int64)
        return truth
