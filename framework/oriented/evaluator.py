"""COCO's scoring of oriented boxes."""

from typing import Any

from numpy.typing import NDArray

from framework import EVALUATORS
from framework.detection import CocoEvaluator

from .boxes import from_corners
from .polygons import oriented_iou

Objects = dict[str, Any]


@EVALUATORS.register("oriented")
class OrientedEvaluator(CocoEvaluator):
    """COCO's AP and AR by the exact IoU of oriented boxes, as `obb`, and then those of their upright boxes."""

    box_kind = "obb"

    @staticmethod
    def overlaps(found: Objects, truth: Objects) -> NDArray[Any]:
        return oriented_iou(found["corners"], truth["corners"], truth["iscrowd"])

    def box_numbers(self, objects: Objects) -> NDArray[Any]:
        """Returns hotcoco's five numbers. Its angle is ours: in radians, and clockwise on the screen."""
        return from_corners(objects["corners"].double()).numpy()
