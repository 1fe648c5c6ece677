"""A dataset of coloured shapes that are drawn as they are asked for."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image

from framework.annotations.boxes import box_polygon
from framework.data.datasets.generated import SHAPES, Shape, draw_scene
from framework.errors import UserError
from framework.registry import DATASETS, Supplied
from framework.tasks.task import Task
from framework.tasks.vocabulary import ObjectField

_LENGTHS = {"train": 512, "val": 96, "test": 96}
_SMALLEST_SIDE = 8


@DATASETS.register("shapes", recognises=lambda root, layout: False)
class Shapes:
    """Generated discs, squares, triangles and crosses, to try a model with no data. `--data` takes its place.

    An image has one of them and its label or, for a task with `fields`, up to three and a dict of those.
    Keypoints lie on a ring in the box. Any further field is a flag, which says whether the label is odd.
    """

    classes = SHAPES

    def __init__(
        self,
        split: str = "train",
        size: tuple[int, int] = (96, 128),
        keypoints: int = 4,
        task: Annotated[Task | None, Supplied()] = None,
    ) -> None:
        if split not in _LENGTHS or min(size) < _SMALLEST_SIDE:
            raise UserError(f"shapes has the splits {', '.join(_LENGTHS)}, with sides from {_SMALLEST_SIDE} pixels.")
        self.fingerprint = f"{split} {size}"
        self.keypoint_names = [f"point {number}" for number in range(keypoints)]
        if task and task.object_fields:
            self.object_fields = dict.fromkeys(task.object_fields, ObjectField("flag"))
        self._split, self._size, self._fields = split, size, list(task.fields if task else ())

    def __len__(self) -> int:
        return _LENGTHS[self._split]

    def size_of(self, index: int) -> tuple[int, int]:
        return self._size

    def labels_of(self, index: int) -> list[int]:
        return [each.label for each in self._draw(index)[1]]

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        image, shapes = self._draw(index)
        if not self._fields:
            return image, shapes[0].label
        columns = {
            "boxes": [[each.x, each.y, each.x + each.side, each.y + each.side] for each in shapes],
            "labels": [each.label for each in shapes],
            "masks": [np.array(each.mask) for each in shapes],
            "contours": [np.reshape(box_polygon([each.x, each.y, each.side, each.side]), (4, 2)) for each in shapes],
            "keypoints": [self._ring(each.x, each.y, each.side) for each in shapes],
        }
        target = {key: torch.from_numpy(np.array(columns[key])) for key in self._fields}
        return image, target | dict.fromkeys(getattr(self, "object_fields", ()), target["labels"] % 2)

    def _draw(self, index: int) -> tuple[Image.Image, list[Shape]]:
        return draw_scene(self._split, range(len(self))[index], self._size, several=bool(self._fields))

    def _ring(self, x: int, y: int, side: int) -> list[tuple[float, float, float]]:
        angles = [2 * math.pi * number / len(self.keypoint_names) for number in range(len(self.keypoint_names))]
        return [(x + side * (0.5 + 0.4 * math.sin(a)), y + side * (0.5 - 0.4 * math.cos(a)), 2.0) for a in angles]
