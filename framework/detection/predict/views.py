"""Test-time augmentation for detectors: mirrors detections back, and fuses those of an image's views."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou

from ..data.targets import mirrored_order
from .postprocess import Detections, gather_rows

_SAME_OBJECT = 0.55  # the IoU from which two views have found one object


def mirror_detections(
    found: Detections, width: int, label_map: Tensor, keypoint_pairs: Sequence[tuple[int, int]]
) -> Detections:
    """Returns the detections of a mirrored input, `width` pixels wide, as those of the input itself."""
    x1, y1, x2, y2 = found["boxes"].float().reshape(-1, 4).unbind(1)
    found = found | {
        "boxes": torch.stack([width - x2, y1, width - x1, y2], 1),
        "labels": label_map.to(x1.device)[found["labels"].long()],
    }
    if "box_masks" in found:
        found["box_masks"] = found["box_masks"].flip(-1)
    elif "masks" in found:  # they may be as wide as the padded batch
        found["masks"] = torch.cat([found["masks"][..., :width].flip(-1), found["masks"][..., width:]], -1)
    if "keypoints" in found and len(x1):
        order = mirrored_order(found["keypoints"].shape[1], keypoint_pairs)
        found |= {key: found[key][:, order] for key in ("keypoints", "keypoints_scores") if key in found}
        found["keypoints"] = found["keypoints"].float()
        found["keypoints"][..., 0] = width - found["keypoints"][..., 0]
    return found


def fuse_detections(
    views: Sequence[Detections],
    is_mirrored: Sequence[bool],
    overlaps: Tensor | None = None,
    average: Callable[[list[int], Tensor], Detections] | None = None,
) -> Detections:
    """Returns one detection for each object, best first, from the detections of one image's views.

    As in weighted boxes fusion, its box is the mean of the views', weighted by their scores, and its score is the mean
    over all views. All else is that of the surest view, and of an unmirrored one if it can be, since a model's own
    fields cannot be mirrored back.

    For other shapes than upright boxes, `overlaps` has the (D, D) IoUs of all the views' detections, in order, and
    `average(rows, weights)` returns the fields that place one object, from its rows among those.
    """
    boxes, scores, labels = (torch.cat([each[key] for each in views]) for key in ("boxes", "scores", "labels"))
    sources = [(number, row) for number, each in enumerate(views) for row in range(len(each["boxes"]))]
    if not sources:
        return views[0]
    view_of = torch.tensor([number for number, _ in sources])
    groups = _group(boxes, scores, labels, view_of, overlaps)
    groups.sort(key=lambda rows: -float(scores[rows].sum()))
    chosen = [sources[min(rows, key=lambda row: is_mirrored[sources[row][0]])] for rows in groups]
    fused = gather_rows(views, chosen)
    weights = scores.float().clamp(min=1e-9)
    average = average or (lambda rows, own: {"boxes": own @ boxes[rows] / own.sum()})
    means = [average(rows, weights[rows]) | {"scores": scores[rows].sum() / len(views)} for rows in groups]
    return fused | {key: torch.stack([each[key] for each in means]) for key in means[0]}


def _group(boxes: Tensor, scores: Tensor, labels: Tensor, view_of: Tensor, ious: Tensor | None) -> list[list[int]]:
    """Returns the rows of each object, surest first. The surest free row takes its best match in each other view."""
    is_free, groups = torch.ones(len(boxes), dtype=torch.bool), []
    for first in scores.argsort(descending=True, stable=True).tolist():
        if not is_free[first]:
            continue
        others = (is_free & (labels == labels[first]) & (view_of != view_of[first])).nonzero()[:, 0]
        overlaps = box_iou(boxes[[first]], boxes[others])[0] if ious is None else ious[first, others]
        near, overlaps = others[overlaps >= _SAME_OBJECT], overlaps[overlaps >= _SAME_OBJECT]
        near = near[(overlaps * scores[near]).argsort(stable=True)]
        best_of_view = dict(zip(view_of[near].tolist(), near.tolist(), strict=True))  # the last of a view is its best
        groups.append([first, *sorted(best_of_view.values(), key=lambda row: -float(scores[row]))])
        is_free[groups[-1]] = False
    return groups
