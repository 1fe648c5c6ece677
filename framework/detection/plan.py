"""The rules by which a detector's run is planned. docs/plan.md explains them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from framework import IndexedDataset, Plan, Survey, UserError, Wanted, round_up

from .data.tiles import count_tiles
from .evaluation.operating_point import RESULTS, BestF1
from .models.linear_detector import LinearDetector

_SURVEYED = 2000  # the most images whose objects are measured
_SHORT_SIDE, _LONG_SIDE = 320, 533  # of a whole image in the small recipes
_PIXELS = 4 * 320 * 427  # in one of their steps
_SMALL, _LARGE = 0.2, 0.9  # the shares of the objects that count as the small ones, and that are under the large ones
_LEAST_SIDE, _WANTED_SIDE = 20, 32  # of a small object in the model's input: what will do, and what is aimed at
_MOST_ZOOM, _MOST_GPU_ZOOM = 1.6, 2.5  # of a whole image, from the recipes' size. Beyond it, tiles are cheaper
_MOST_SCALE = 3  # enlarging shows no more detail, and only brings an object up to the feature maps' strides
_TILES, _OBJECTS_PER_TILE = (256, 512), 2  # a tile's least and most side, and its least side in large objects
_MANY_PASSES, _LEAST_CROP, _CROP_ZOOM = 20, 0.75, 1.15  # the last is by how much such a crop enlarges, on average
_USUAL_LIMIT, _DETR_QUERIES = 100, 100
_PROBED, _FEWEST_PROBED = 36, 9  # training images
_DETR_LEAD = 15  # in the probes' F1
_DETR_COST, _BRANCH_COST = 5, 1.25  # of a step: DETR's, and one with a head for masks or keypoints
_CHOOSING_A_MODEL = ("NAME", "ARGS", "WEIGHTS", "BACKBONE", "NECK", "MASK_ON", "KEYPOINT_ON")
_RECIPES = {
    "hf_detector": "detr_r50",
    "fcos": "fcos_r18_small",
    "retinanet": "fcos_r18_small",
    "mask_rcnn": "mask_rcnn_r18_small",
}


@dataclass(frozen=True)
class ObjectSizes:
    """The sizes of a training set's images and objects, in their own pixels.

    Attributes:
        images: (I, 2), the height and width of each image that was measured.
        sides: (N, 2), the height and width of each of their objects.
        owners: (N,), each object's row in `images`.
        weights: (N,), which give each class the same total, as AP does.
        count: the number of training images, of which these may be a sample.
        classes: the class names.
        most: the most objects in one of them.
    """

    images: NDArray[np.float64]
    sides: NDArray[np.float64]
    owners: NDArray[np.intp]
    weights: NDArray[np.float64]
    count: int
    classes: list[str]
    most: int

    @classmethod
    def measure(cls, survey: Survey, data: IndexedDataset) -> Self:
        counts = np.diff(data.index.starts)
        positions = survey.choose(len(data), _SURVEYED)
        positions += [] if counts[positions].any() else [int(counts.argmax())]
        objects = [data.truth.objects(position) for position in positions]
        boxes, labels = (np.concatenate([each[key] for each in objects]) for key in ("boxes", "labels"))
        if not len(boxes):
            raise UserError(f"{data.index.source} has no annotations, so there is nothing to train on.")
        return cls(
            images=np.array([data.truth.size(position) for position in positions], np.float64),
            sides=np.maximum(boxes[:, 2:] - boxes[:, :2], 1)[:, ::-1],
            owners=np.repeat(np.arange(len(objects)), [len(each["labels"]) for each in objects]),
            weights=1 / np.bincount(labels)[labels],
            count=len(data),
            classes=data.truth.classes,
            most=int(counts.max()),
        )

    def small(self, shrunk: bool) -> float:
        """Returns the side of the small objects, in their images' own pixels or once those are `shrunk` whole."""
        factors = np.minimum(_SHORT_SIDE / self.images.min(1), _LONG_SIDE / self.images.max(1))
        return self._quantile(np.sqrt(self.sides.prod(1)) * (factors[self.owners] if shrunk else 1), _SMALL)

    def large(self) -> float:
        """Returns the longer side of the large objects."""
        return self._quantile(self.sides.max(1), _LARGE)

    def _quantile(self, values: NDArray[np.float64], share: float) -> float:
        order = values.argsort(kind="stable")
        totals = self.weights[order].cumsum()
        return float(values[order][np.searchsorted(totals, share * totals[-1])])


def plan_detection(survey: Survey) -> Plan | None:
    """Returns the plan for data that has boxes, with or without masks or keypoints."""
    if not (survey.layout and survey.layout.has_objects):
        return None
    data = survey.read(Wanted(masks=survey.typed("MODEL.MASK_ON") is not False))
    sizes, plan = ObjectSizes.measure(survey, data), _choose_small_model(survey, data)
    if plan.base == "detr_r50":
        return _plan_detr(survey, sizes, plan.reason)
    is_free = not survey.typed("INPUT.SCALE") and not any(survey.typed(f"MODEL.{key}") for key in _CHOOSING_A_MODEL)
    if is_free and data.index.bands.any():
        plan.notes.append("detr_r50 was not tried: the images have bands, and what it has learnt is about photos.")
    elif is_free and "MODEL.KEYPOINT_ON" not in plan.settings and (detr := _try_detr(survey, sizes, plan)):
        return detr
    plan_training(plan, survey, sizes)
    _crop_few_images(plan, survey, sizes)
    return plan


def plan_training(plan: Plan, survey: Survey, sizes: ObjectSizes | None = None) -> None:
    """Sets the scale or the tiles, the augmentation, the limit on detections, the batch and the length.

    The plan's base is a recipe that builds on bases/r18_small.yaml.
    """
    sizes = sizes or ObjectSizes.measure(survey, survey.read(Wanted()))
    zoom, scale = _choose_scale(sizes, survey.has_gpu)
    scale = survey.typed("INPUT.SCALE") or (None if survey.typed("INPUT.MIN_SIZE_TRAIN") else scale)
    shrunk = f"In whole images of {_SHORT_SIDE} pixels, the small objects have {sizes.small(True):.0f}"
    if scale:
        tile = int(np.clip(round_up(math.ceil(_OBJECTS_PER_TILE * scale * sizes.large()), 32), *_TILES))
        aim = f"{shrunk}. At this scale they have {scale * sizes.small(False):.0f}."
        plan.set("INPUT.SCALE", scale, f"{aim} Evaluation and `predict` use it too, in tiles.")
        plan.set("INPUT.SIZE", [tile, tile], f"A tile holds the large objects, of {scale * sizes.large():.0f} pixels.")
        transforms = ["rescale", "crop_around_objects", "flip"]
        plan.set("INPUT.TRAIN_TRANSFORMS", transforms, "Tiles around objects, and some of background.")
        samples = sizes.count * np.mean([count_tiles(size, scale, (tile, tile)) for size in sizes.images.tolist()])
        batch, cost = max(round(_PIXELS / tile**2), 2), 1.0
    else:
        _set_sides(plan, zoom, f"{shrunk}, and here {zoom * sizes.small(True):.0f}.")
        samples, batch = sizes.count, max(round(4 / zoom**2), 2)
        cost = batch * zoom**2 / 4
    if survey.are_characters(sizes.classes):
        transforms = transforms[:-1] if scale else ["resize_short_side"]
        plan.set("INPUT.TRAIN_TRANSFORMS", transforms, "No flips: the classes look like characters.")
    if sizes.most > _USUAL_LIMIT / 2:
        limit = round_up(2 * sizes.most, _USUAL_LIMIT)
        plan.set("TEST.DETECTIONS_PER_IMAGE", limit, f"A training image has up to {sizes.most:,} objects.")
    has_branch = plan.base == "mask_rcnn_r18_small" or "MODEL.KEYPOINT_ON" in plan.settings
    plan.set_length(float(samples), batch, survey.has_gpu, cost * (_BRANCH_COST if has_branch else 1))


def _crop_few_images(plan: Plan, survey: Survey, sizes: ObjectSizes) -> None:
    """Adds random crops where whole images would be shown so often that their boxes are learnt by heart."""
    values = {key: value for key, (value, _) in plan.settings.items()}
    is_sized = "INPUT.SCALE" in values or survey.typed("INPUT.MIN_SIZE_TRAIN") or survey.typed("INPUT.TRAIN_TRANSFORMS")
    if is_sized or values["SOLVER.MAX_ITER"] * values["SOLVER.IMS_PER_BATCH"] < _MANY_PASSES * sizes.count:
        return
    transforms = values.get("INPUT.TRAIN_TRANSFORMS", ["resize_short_side", "flip"])
    why = plan.settings.get("INPUT.TRAIN_TRANSFORMS", ([], ""))[1]
    crop = {"NAME": "crop", "ARGS": {"min_fraction": _LEAST_CROP}}
    plan.set("INPUT.TRAIN_TRANSFORMS", [crop, *transforms], f"Random crops, since each image is shown so often. {why}")
    for key, side in (("INPUT.MIN_SIZE_TEST", _SHORT_SIDE), ("INPUT.MAX_SIZE_TEST", _LONG_SIDE)):
        plan.set(key, round(values.get(key, side) * _CROP_ZOOM), "The crops enlarge the objects, and so does this.")


def _choose_scale(sizes: ObjectSizes, has_gpu: bool) -> tuple[float, float | None]:
    """Returns by how much whole images are larger than the recipes', or else the scale of tiles."""
    most_zoom, shrunk = _MOST_GPU_ZOOM if has_gpu else _MOST_ZOOM, sizes.small(True)
    if shrunk * most_zoom >= _LEAST_SIDE:
        return min(max((_WANTED_SIDE if has_gpu else _LEAST_SIDE) / shrunk, 1), most_zoom), None
    # The large objects have to fit into a tile. If that leaves the small ones no larger, whole images do as well.
    scale = min(_WANTED_SIDE / sizes.small(False), _TILES[1] / sizes.large(), _MOST_SCALE)
    return (most_zoom, None) if scale * sizes.small(False) <= shrunk * most_zoom else (1, float(f"{scale:.2g}"))


def _set_sides(plan: Plan, zoom: float, reason: str) -> None:
    short = round(_SHORT_SIDE * zoom / 32) * 32
    if short == _SHORT_SIDE:
        plan.notes.append(f"The images are shown whole, at a short side of {_SHORT_SIDE} pixels.")
        return
    long, same = round(short * _LONG_SIDE / _SHORT_SIDE), "In step with the short side."
    plan.set("INPUT.MIN_SIZE_TRAIN", [short], reason)
    for key, side in (("MAX_SIZE_TRAIN", long), ("MIN_SIZE_TEST", short), ("MAX_SIZE_TEST", long)):
        plan.set(f"INPUT.{key}", side, same)


def _choose_small_model(survey: Survey, data: IndexedDataset) -> Plan:
    """Returns the recipe that starts from ImageNet, and predicts all that is annotated."""
    if name := survey.model:
        return Plan(_RECIPES.get(name, "faster_rcnn_r18_small"), f"The recipe nearest to the model {name!r}.")
    if survey.typed("MODEL.KEYPOINT_ON") is not False and _has_keypoints(survey, data):
        plan = Plan("faster_rcnn_r18_small", "The data has keypoints, which a further head of this model predicts.")
        plan.set("MODEL.KEYPOINT_ON", True, "For boxes alone, give MODEL.KEYPOINT_ON false.")
        plan.set("MODEL.ROI_KEYPOINT_HEAD.ARGS", {"convs": 4, "channels": 128}, "As light as the rest of the model.")
        return plan
    if survey.typed("MODEL.MASK_ON") or _has_masks(survey, data):
        return Plan("mask_rcnn_r18_small", "The objects have masks. For boxes alone, give MODEL.MASK_ON false.")
    return Plan("faster_rcnn_r18_small", "The data has boxes. This detector learns images of any kind.")


def _has_keypoints(survey: Survey, data: IndexedDataset) -> bool:
    """Tells whether the boxes' own file has keypoints. COCO's are in another file, which has only its people."""
    with_keypoints = survey.read(Wanted(keypoints=True))
    return with_keypoints.index.source == data.index.source and with_keypoints.truth.has_keypoints


def _has_masks(survey: Survey, data: IndexedDataset) -> bool:
    """Tells whether most objects have a mask that says more than their box, which some tools write as a polygon."""

    def is_shaped(mask: Any) -> bool:
        if isinstance(mask, dict) or len(mask) != 1:
            return bool(mask)
        return max(len(set(mask[0][::2])), len(set(mask[0][1::2]))) > 2

    if not data.truth.has_masks:
        return False
    positions = survey.choose(len(data), _SURVEYED)
    shaped = [is_shaped(mask) for position in positions for mask in data.truth.objects(position)["segmentations"]]
    return 2 * sum(shaped) > len(shaped)


def _try_detr(survey: Survey, sizes: ObjectSizes, small: Plan) -> Plan | None:
    """Returns DETR's plan if it suits the data. Otherwise it notes in the `small` plan why it does not."""
    if sizes.small(True) * _MOST_ZOOM < _LEAST_SIDE / 2 or sizes.most > _DETR_QUERIES or sizes.count < _FEWEST_PROBED:
        small.notes.append("detr_r50 was not tried: the objects are too small or too many, or the images too few.")
        return None
    if not all(map(find_spec, ("transformers", "timm"))):
        small.notes.append(
            "With the extra `transformers`, the plan would also try detr_r50, which does far better on photos of "
            "everyday kinds of objects."
        )
        return None
    linear = _probe(survey, Plan("fcos_r18_small", ""), lambda model: LinearDetector(model.backbone))
    finding = (
        f"With only a head fitted to some training images, ImageNet's features find objects at an F1 of {linear:.0f}"
    )
    if linear + _DETR_LEAD > 100:
        small.notes.append(f"{finding}. That leaves detr_r50 nothing to add.")
        return None
    f1 = _probe(survey, Plan("detr_r50", ""))
    if f1 < linear + _DETR_LEAD:
        small.notes.append(f"{finding}, and detr_r50 at {f1:.0f}. It needs a lead of {_DETR_LEAD} to be chosen.")
        return None
    plan = _plan_detr(
        survey, sizes, f"{finding}, and DETR at {f1:.0f}. So what it has learnt from COCO suits this data."
    )
    if small.base == "mask_rcnn_r18_small":
        plan.reason += " It predicts boxes alone. To train on the data's masks instead, give MODEL.MASK_ON true."
    return plan


def _plan_detr(survey: Survey, sizes: ObjectSizes, reason: str) -> Plan:
    plan = Plan("detr_r50", reason)
    _set_sides(plan, 2 if survey.has_gpu else 1.5, "Nearer to the 800 pixels that DETR was trained at.")
    plan.set("SOLVER.PRECISION", "auto", "Half precision, where the device is faster in it.")
    plan.set_length(sizes.count, 2, survey.has_gpu, _DETR_COST)
    return plan


def _probe(survey: Survey, plan: Plan, adapt: Callable[[Any], nn.Module] | None = None) -> float:
    """Returns the best F1 of the boxes, whatever their classes: a few images hold too few examples of each class."""
    best = BestF1([True])
    for (found,), (truth,) in survey.probe(plan, _PROBED, adapt):
        best.add(*(each | {"labels": torch.zeros_like(each["labels"])} for each in (found, truth)))
    return best.compute()[RESULTS["F1"]] or 0.0
