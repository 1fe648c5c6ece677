"""The rule by which a run on oriented boxes is planned. docs/plan.md explains it."""

import numpy as np
import shapely

from framework import Plan, Survey, Wanted
from framework.detection import plan_training

from .polygons import smallest_rectangles

_SURVEYED = 300  # the most images whose objects are looked at
_FILLED = 0.8  # the share of its smallest rectangle that a quadrilateral has to fill, to count as one
_TURNED = 0.9  # a rectangle that fills less of its upright box is turned
_LEAST_RECTANGLES, _LEAST_TURNED = 0.7, 0.1  # shares of the objects


def plan_oriented(survey: Survey) -> Plan | None:
    """Returns the plan for data whose objects are turned rectangles, or for any boxes if the model is oriented."""
    if not (survey.layout and survey.layout.has_objects):
        return None
    is_left_open = survey.typed("MODEL.MASK_ON") is None and not survey.typed("MODEL.KEYPOINT_ON")
    if survey.model:
        reason = f"The recipe nearest to the model {survey.model!r}."
    elif not is_left_open or (turned := _turned_share(survey)) < _LEAST_TURNED:
        return None
    else:
        reason = f"{turned:.0%} of the objects are turned rectangles. For upright boxes, give MODEL.NAME faster_rcnn."
    plan = Plan("oriented_fcos_r18_small", reason)
    plan_training(plan, survey)
    transforms, why = plan.settings.get("INPUT.TRAIN_TRANSFORMS", ([], ""))
    if "flip" in transforms:  # without one, the classes are characters, and a turned 6 would be a 9
        plan.set("INPUT.TRAIN_TRANSFORMS", [*transforms, "rotate"], f"{why} They are turned, to show every angle.")
    return plan


def _turned_share(survey: Survey) -> float:
    """Returns the share of the objects that are turned rectangles, or 0 if too many are no rectangles at all."""
    data = survey.read(Wanted(masks=True, contours=True))
    is_rectangle, is_turned = [], []
    for position in survey.choose(len(data), _SURVEYED):
        contours = data.truth.objects(position)["contours"]
        rectangles = smallest_rectangles(contours)
        areas, upright = shapely.area(shapely.polygons(rectangles)), np.ptp(rectangles, axis=1).prod(1)
        for points, area in zip(contours, areas, strict=True):
            hull = shapely.MultiPoint(np.unique(points, axis=0)[:5])
            is_rectangle.append(len(hull.geoms) == 4 and hull.convex_hull.area >= _FILLED * area)
        is_turned += (areas < _TURNED * upright).tolist()
    if not is_rectangle or np.mean(is_rectangle) < _LEAST_RECTANGLES:
        return 0.0
    return float(np.mean(np.logical_and(is_rectangle, is_turned)))
