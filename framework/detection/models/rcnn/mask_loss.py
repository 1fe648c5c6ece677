"""Mask R-CNN's loss, and the two ways to make its targets."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

from framework.annotations import masks as codec
from framework.detection.models.detector import is_hooked, to_fp32
from framework.detection.models.parts.ground_truth import GroundTruth
from framework.detection.models.rcnn.regions import Regions
from framework.detection.ops.boxes import to_device
from framework.distributed.dtensor import is_sharded
from framework.structures import host_copy

_MIN_SIDE = 0.1  # in pixels. Detectron2 stretches no region by more than this one


def mask_loss(
    branch: nn.Module, maps: list[Tensor], regions: Regions, truth: GroundTruth, from_polygons: bool
) -> Tensor:
    """Returns the cross-entropy between each foreground region's logits for its class, and its object's mask in it."""
    drawn = [target["masks"].flatten(1).any(1).bool() for target in truth.targets]
    has_mask = pad_sequence([drawn[0].new_zeros(1), *drawn], batch_first=True)[1:]
    regions = regions.select((regions.matches >= 0) & regions.pick(has_mask))
    polygons = [target.get("polygons") if from_polygons else None for target in truth.targets]
    on_host, polygons = host_copy((regions, polygons))  # one wait for all of them

    # First, so that a GPU has work while the host rasterises.
    logits = _own_logits(branch, maps, regions, regions.pick(truth.labels) + 1)
    if not len(logits):
        return logits.sum() * 0
    side, targets = logits.shape[-1], []
    counts = on_host.images.bincount(minlength=len(polygons)).tolist()
    for image, (end, count) in enumerate(zip(np.cumsum(counts).tolist(), counts, strict=True)):
        if not count:
            continue
        rows, masks = slice(end - count, end), truth.targets[image]["masks"]
        points = None if polygons[image] is None else polygons[image][on_host.matches[rows]].numpy()
        if points is not None and points[..., 2].any(1).all():
            targets.append(to_device(_rasterise(points, on_host.boxes[rows].numpy(), side), logits))
        else:
            shares = _sample(masks, regions.matches[rows], regions.boxes[rows], side)
            targets.append((shares >= 0.5).to(shares.dtype) if from_polygons else shares)
    return functional.binary_cross_entropy_with_logits(logits, torch.cat(targets))


def _own_logits(branch: Any, maps: list[Tensor], regions: Regions, classes: Tensor) -> Tensor:
    """Returns each region's (S, S) logits for its own class. The built-in head works out no other class's."""
    if not _has_plain_predictor(branch):
        logits = branch(maps, regions.boxes, regions.images)
        return logits[torch.arange(len(logits), device=logits.device), classes]
    features = branch.head.features(branch.pool(maps, regions.boxes, regions.images))
    (count, _, side, _), (enlarge, _, last) = features.shape, branch.head.predictor
    # A transposed 2×2 convolution of stride 2 is a linear layer with four outputs for each position.
    weight = enlarge.weight.permute(2, 3, 1, 0).flatten(0, 2)
    hidden = functional.linear(features.permute(0, 2, 3, 1).flatten(0, 2), weight, enlarge.bias.repeat(4)).relu_()
    # A product picks the rows, since the backward pass of indexing adds in no fixed order.
    is_own = (classes[:, None] == torch.arange(last.out_channels, device=classes.device)).to(weight.dtype)
    rows, biases = (is_own @ each for each in (last.weight.flatten(1), last.bias[:, None]))
    logits = torch.baddbmm(biases[:, None], hidden.view(count, 4 * side**2, last.in_channels), rows[..., None])
    return to_fp32(logits.view(count, side, side, 2, 2).transpose(2, 3).reshape(count, 2 * side, 2 * side))


def _has_plain_predictor(branch: Any) -> bool:
    """Tells whether the branch ends as `conv_mask` does, with no layer of that end replaced, hooked or sharded."""
    head = getattr(branch, "head", None)
    if type(head) is not nn.Sequential or [name for name, _ in head.named_children()] != ["features", "predictor"]:
        return False
    layers = list(head[1].modules())
    if [type(each) for each in layers] != [MaskRCNNPredictor, nn.ConvTranspose2d, nn.ReLU, nn.Conv2d]:
        return False
    is_built_in = _maps_blocks(layers[1], 2) and _maps_blocks(layers[3], 1)
    return is_built_in and not (is_hooked([branch, head, *layers]) or is_sharded(head))


def _maps_blocks(conv: Any, side: int) -> bool:
    """Tells whether a convolution is a linear layer, with a bias, between each position and a block of that side."""
    shape = conv.kernel_size, conv.stride, conv.padding, conv.output_padding, conv.dilation, conv.groups
    return shape == ((side, side), (side, side), (0, 0), (0, 0), (1, 1), 1) and conv.bias is not None


def _sample(masks: Tensor, objects: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Returns (R, S, S): the share of each cell of each box that its object covers, of an image's (G, H, W) masks."""
    # RoIAlign reads a mask as if pixel i were centred on i. Its centre is at i + 0.5.
    rois = torch.cat([objects[:, None].to(boxes), boxes - 0.5], 1)
    # Calls the operator, whose forward pass is deterministic. With DETERMINISTIC, torchvision's wrapper would
    # take R × S² × H × W samples in Python instead.
    return torch.ops.torchvision.roi_align(masks[:, None].to(rois), rois, 1.0, side, side, -1, False)[:, 0]


def _rasterise(points: NDArray[np.float32], boxes: NDArray[np.float32], side: int) -> NDArray[np.uint8]:
    """Returns (R, S, S): each region's polygons, (R, P, 3) as in a target, drawn on a grid that spans its box."""
    scales = side / np.maximum(boxes[:, 2:] - boxes[:, :2], _MIN_SIDE)
    places = (points[..., :2].astype(np.float64) - boxes[:, None, :2]) * scales[:, None]
    bitmaps = []
    for own, numbers in zip(places, points[..., 2], strict=True):
        parts = [own[numbers == number].ravel().tolist() for number in range(1, int(numbers.max()) + 1)]
        bitmaps.append(codec.decode(codec.polygon_rle(parts, (side, side))))
    return np.stack(bitmaps)
