"""The augmentations that add or drop objects: mosaic, MixUp, copy-paste and SSD's IoU crop."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from framework import (
    TRANSFORMS,
    Spatial,
    TransformContext,
    UserError,
    crop_sample,
    find_leaves,
    pad_sample,
    resize_sample,
)

from .cropping import mask_boxes, shrink_cut_boxes
from .targets import (
    PER_OBJECT,
    Sample,
    Size,
    Target,
    hide_outside_keypoints,
    join_objects,
    per_object_fields,
    select_objects,
    size_of,
)

GREY = 128


@TRANSFORMS.register("mosaic", output_size="same", moves_outlines=True)
def mosaic(
    sample: Sample,
    context: TransformContext,
    p: float = 1.0,
    min_scale: float = 0.5,
    max_scale: float = 1.0,
    min_visible: float = 0.1,
) -> Sample:
    """With the probability `p`, tiles this image and three others round a random point, at this image's size.

    Each is fitted into that size, times a random scale, and cut off at the edges. An object is dropped if less than
    `min_visible` of its box is left.
    """
    require_objects("mosaic", sample)
    if not 0 < min_scale <= max_scale:
        raise UserError(f"mosaic needs 0 < min_scale <= max_scale, not {min_scale} and {max_scale}.")
    size, fields = size_of(sample[0]), per_object_fields(context.dataset)
    if torch.rand(()) >= p or min(size) < 2:
        return sample
    y, x = (min(max(round(side * uniform(0.25, 0.75)), 1), side - 1) for side in size)
    canvas, placed = _blank_like(sample[0]), []
    for number, corner in enumerate(torch.randperm(4).tolist()):
        tile, is_below, is_right = context.draw() if number else sample, corner // 2, corner % 2
        full, room = size_of(tile[0]), (size[0] - y if is_below else y, size[1] - x if is_right else x)
        scale = uniform(min_scale, max_scale) * _fitting_scale(tile, size)
        height, width = (min(max(round(side * scale), 1), most) for side, most in zip(full, room, strict=True))
        # The tile's corner touches the point. Its far sides are cut off first, so that they are never resized.
        shown = min(max(round(height / scale), 1), full[0]), min(max(round(width / scale), 1), full[1])
        window = 0 if is_below else full[0] - shown[0], 0 if is_right else full[1] - shown[1]
        least = min_visible * box_areas(tile[1]["boxes"].numpy())
        tile = resize_sample(crop_objects(tile, (*window, *shown), least, fields & tile[1].keys()), height, width)
        placed.append(_paste(tile, canvas, y if is_below else y - height, x if is_right else x - width))
    return canvas, _join(sample[1], placed, context)


@TRANSFORMS.register("mixup", output_size="same", moves_outlines=True)
def mixup(sample: Sample, context: TransformContext, p: float = 0.5, alpha: float = 32.0) -> Sample:
    """With the probability `p`, blends in another image by a share from Beta(alpha, alpha), and adds its objects."""
    require_objects("mixup", sample, " A classifier has the SOLVER.STEP `mixup`.")
    if alpha <= 0:
        raise UserError(f"mixup's alpha is above 0, not {alpha}.")
    if torch.rand(()) >= p:
        return sample
    (image, target), (pixels, other) = sample, _draw_at_size(sample, context)
    blend = image.float().lerp(pixels.float(), float(torch.distributions.Beta(alpha, alpha).sample()))
    return (blend if image.is_floating_point() else blend.round()).to(image.dtype), _join(
        target, [target, other], context
    )


@TRANSFORMS.register("copy_paste", output_size="same")
def copy_paste(
    sample: Sample, context: TransformContext, p: float = 0.5, share: float = 0.5, min_visible: float = 0.1
) -> Sample:
    """With the probability `p`, pastes a random `share` of another image's objects on top of this one.

    They are cut out by their masks or, for a model without masks, by their boxes. What they cover is removed from this
    image's masks, boxes and keypoints, and an object is dropped if less than `min_visible` of it is left.
    """
    require_objects("copy_paste", sample)
    if not 0 < share <= 1:
        raise UserError(f"copy_paste's share is above 0 and at most 1, not {share}.")
    if torch.rand(()) >= p:
        return sample
    (image, target), (pixels, other) = sample, _draw_at_size(sample, context)
    fields, count = per_object_fields(context.dataset), len(other["labels"])
    other = select_objects(other, torch.randperm(count) < share * count, fields & other.keys())
    covered, regions = _regions(other, size_of(image)).any(0), _regions(target, size_of(image))
    visible = regions & ~covered
    before, after = regions.count_nonzero((1, 2)), visible.count_nonzero((1, 2))
    boxes = target["boxes"].clone()
    boxes[after < before] = mask_boxes(visible[after < before])
    target = target | {"boxes": boxes} | ({"masks": tv_tensors.Mask(visible.byte())} if "masks" in target else {})
    if "keypoints" in target:
        columns, rows = target["keypoints"].as_subclass(Tensor).long().unbind(-1)
        is_covered = covered[rows.clamp(0, covered.shape[0] - 1), columns.clamp(0, covered.shape[1] - 1)]
        target["visibility"] = target["visibility"] * ~is_covered
    target = select_objects(target, after >= min_visible * before, fields)
    return torch.where(covered, pixels, image), _join(target, [target, other], context)


@TRANSFORMS.register("iou_crop", moves_outlines=True)
def iou_crop(sample: Sample, context: TransformContext, min_scale: float = 0.3) -> Sample:
    """SSD's crop: a random part that overlaps some object by a random IoU, with the objects whose centres are in it.

    Each side keeps at least `min_scale` of its length. One time in seven, the image is left as it is.
    """
    require_objects("iou_crop", sample)
    if not 0 < min_scale <= 1:
        raise UserError(f"iou_crop's min_scale is above 0 and at most 1, not {min_scale}.")
    image, target = sample
    if not len(target["boxes"]) or min(size_of(image)) * min_scale < 1:
        return sample
    if not (chosen := v2.RandomIoUCrop(min_scale).make_params([image, target["boxes"]])):
        return sample
    target = select_objects(target, chosen.pop("is_within_crop_area"), per_object_fields(context.dataset))
    return _crop((image, target), (chosen["top"], chosen["left"], chosen["height"], chosen["width"]))


def require_objects(name: str, sample: Sample, advice: str = "") -> None:
    image, target = sample
    if not (isinstance(image, Tensor) and isinstance(target, Mapping) and {"boxes", "labels"} <= target.keys()):
        raise UserError(f"the transform {name} is for one image with a detector's boxes.{advice}")


def uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def _crop(sample: Sample, window: tuple[int, int, int, int], cut: list[int] | None = None) -> Sample:
    image, target = crop_sample(sample, *window)
    return image, shrink_cut_boxes(sample[1], target, window, cut)


def _blank_like(image: Tensor) -> Tensor:
    """Returns a grey image. Floats are normalised already, so their grey is 0."""
    return torch.full_like(image.as_subclass(Tensor), 0 if image.is_floating_point() else GREY)


def _fitting_scale(sample: Sample, size: Size) -> float:
    """Returns the largest scale at which a sample fits into `size`."""
    return min(side / own for side, own in zip(size, size_of(sample[0]), strict=True))


def crop_objects(
    tile: Sample, window: tuple[int, int, int, int], least: NDArray[np.floating], fields: Collection[str]
) -> Sample:
    """Crops a sample to a top, left, height and width, and drops each object whose box keeps less area than `least`."""
    (top, left), size, corners = window[:2], window[2:], tile[1]["boxes"].numpy().reshape(-1, 2, 2)
    clipped = corners.clip(*np.add([(0, 0), size[::-1]], (left, top)))
    # By the boxes first, which saves rasterising the masks of objects that are dropped or left whole.
    may_stay = box_areas(clipped) >= least
    cut = np.flatnonzero((clipped != corners).any((1, 2))[may_stay]).tolist()
    target = select_objects(tile[1], torch.from_numpy(may_stay), fields)
    pixels, target = _crop((tile[0], target), window, cut)
    is_kept = torch.from_numpy(box_areas(target["boxes"].numpy()) >= least[may_stay])
    return pixels, select_objects(hide_outside_keypoints(target, size), is_kept, fields)


def box_areas(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.diff(boxes.reshape(-1, 2, 2), axis=1).prod((1, 2))


def _paste(sample: Sample, canvas: Tensor, top: int, left: int) -> Target:
    """Copies a sample's pixels onto the canvas, and returns its target in the canvas's pixels."""
    (pixels, target), (height, width) = sample, size_of(sample[0])
    canvas[:, top : top + height, left : left + width] = pixels
    return pad_sample(((), target), [left, top, canvas.shape[2] - left - width, canvas.shape[1] - top - height])[1]


def _draw_at_size(sample: Sample, context: TransformContext) -> Sample:
    """Draws another sample, fitted into this one's size at a random place."""
    size, canvas = size_of(sample[0]), _blank_like(sample[0])
    other = context.draw()
    scale = _fitting_scale(other, size)
    other = resize_sample(other, *(max(1, round(side * scale)) for side in size_of(other[0])))
    top, left = (int(torch.randint(side - own + 1, ())) for side, own in zip(size, size_of(other[0]), strict=True))
    return canvas, _paste(other, canvas, top, left)


def _join(own: Target, targets: list[Target], context: TransformContext) -> Target:
    """Returns the objects of `targets`, of which the first is this sample's, with the other fields of `own`."""
    fields = per_object_fields(context.dataset)
    for key in own.keys() - {*PER_OBJECT, "handedness", *fields}:
        if find_leaves(tv_tensors.TVTensor | Spatial, own[key]):
            raise UserError(f"its `{key}` follows the image but belongs to no object, so no others can be mixed in.")
    return join_objects(targets, fields)


def _regions(target: Target, size: Size) -> Tensor:
    """Returns (N, H, W) booleans: each object's mask or, without masks, the pixels whose centres are in its box."""
    if "masks" in target:
        return target["masks"].as_subclass(Tensor).bool()
    boxes = target["boxes"].as_subclass(Tensor)
    rows, columns = (torch.arange(side) + 0.5 for side in size)
    in_rows, in_columns = (
        (each >= boxes[:, [n]]) & (each < boxes[:, [n + 2]]) for n, each in ((1, rows), (0, columns))
    )
    return in_rows[:, :, None] & in_columns[:, None]
