"""What both sides are given: the families, the weights, and a generated batch. It needs only torch and NumPy."""

import math
import pickle
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sample = dict[str, Any]  # an RGB `image`, its `original` size, and its objects as a target has them

FAMILIES = {
    "faster_rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    "mask_rcnn": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "keypoint_rcnn": "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml",
    "retinanet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "cascade_mask_rcnn": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
}
SCHEDULE_STEPS = (0, 1, 500, 999, 1000, 59_999, 60_000, 79_999, 80_000, 89_999)

# Factors on He's deviation that keep activations near 1 and boxes near their references, and spread the scores.
_GAINS = {
    r"stem\.conv1\.norm\.weight": 0.01,
    r"conv3\.norm\.weight": 0.3,
    r"fpn_|top_block": 0.5,
    r"anchor_deltas|^head\.bbox_pred": 0.1,
    r"^head\.cls_score": 0.5,
    r"cls_score": 1.5,
}


class Case(NamedTuple):
    """How a family is run. None leaves a limit as the recipe has it. All anchors and proposals are sampled."""

    short_side: int
    batches: int
    proposals: int | None = None
    detections: int | None = None
    float64: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.float64 else torch.float32

    @property
    def detects(self) -> bool:
        return self.batches == 1 and not self.float64

    @property
    def longest_side(self) -> int:
        return self.short_side * 5 // 3

    @property
    def weight_file(self) -> str:
        """Several steps start as a run does. One step gets seeded heads, whose scores and boxes are all unlike."""
        return "zoo.pkl" if self.batches == 1 else "own.pth"

    @property
    def sample_size(self) -> int:
        """More than an image has anchors, of which the RPN has about one for every four pixels."""
        return (self.longest_side + 32) ** 2 // 3


GENERATED = Case(64, 1, proposals=24, detections=8)


def seeded_weights(shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Returns a tensor for each of Detectron2's names. It depends on the name alone, in any version of torch."""
    weights = {}
    for name, shape in shapes.items():
        noise = torch.rand(tuple(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 2 - 1
        gain = next((gain for pattern, gain in _GAINS.items() if re.search(pattern, name)), 1.0)
        if len(shape) > 1:
            weights[name] = noise * gain * math.sqrt(6 / math.prod(shape[1:]))
        elif name.endswith(("weight", "running_var")):
            weights[name] = gain * (1 + 0.3 * noise)
        else:
            weights[name] = 0.1 * noise - (4.6 if name == "head.cls_score.bias" else 0)
    return weights


def write_zoo_file(weights: Mapping[str, Tensor], file: Path) -> None:
    arrays = {name: values.numpy() for name, values in weights.items()}
    file.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol=4))


def write_imagenet_file(weights: Mapping[str, Tensor], file: Path) -> None:
    """Writes a detector's ResNet as R-50.pkl has one: under Caffe2's names, with no running statistics."""
    layers = {"conv1": "branch2a", "conv2": "branch2b", "conv3": "branch2c", "shortcut": "branch1"}
    endings = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}
    blobs = {"conv1_b": torch.ones(64), "fc1000_w": torch.ones(1000, 8), "fc1000_b": torch.ones(1000)}
    for name, values in weights.items():
        if found := re.fullmatch(r"backbone\.bottom_up\.stem\.conv1\.(weight|norm\.weight|norm\.bias)", name):
            blobs[f"{'' if found[1] == 'weight' else 'res_'}conv1_{endings[found[1]]}"] = values
        elif found := re.fullmatch(
            r"backbone\.bottom_up\.(res\d)\.(\d+)\.(\w+)\.(weight|norm\.weight|norm\.bias)", name
        ):
            blobs[f"{found[1]}_{found[2]}_{layers[found[3]]}_{endings[found[4]]}"] = values
    file.write_bytes(pickle.dumps({name: values.numpy() for name, values in blobs.items()}, protocol=2))


def generated_batch(family: str) -> list[Sample]:
    """Returns two images of noise. Each object is two triangles, and has keypoints of which some are unlabelled."""
    generator, samples = torch.Generator().manual_seed(0), []

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    for height, width, count in ((64, 101, 3), (75, 64, 1)):
        corners = uniform(count, 1, 2) * 25
        points = corners + uniform(count, 6, 2) * 38
        boxes = torch.cat([points.amin(1), points.amax(1)], 1)
        keypoints = boxes[:, None, :2] + uniform(count, 17, 2) * (boxes[:, None, 2:] - boxes[:, None, :2])
        sample = {
            "image": (uniform(3, height, width) * 256).byte(),
            "original": (2 * height, 2 * width),
            "boxes": boxes,
            "labels": (uniform(count) * (1 if "keypoint" in family else 80)).long(),
        }
        if "mask" in family:
            sample["polygons"] = torch.cat([points, torch.tensor([1.0, 1, 1, 2, 2, 2]).expand(count, 6)[..., None]], 2)
        if "keypoint" in family:
            sample["keypoints"] = torch.cat([keypoints, (uniform(count, 17, 1) * 3).floor()], 2)
        samples.append(sample)
    return samples


def polygons_of(points: Tensor) -> list[list[float]]:
    """Returns one object's (P, 3) numbered points as COCO's lists of coordinates."""
    numbers = range(1, int(points[:, 2].max()) + 1)
    return [points[points[:, 2] == number, :2].flatten().tolist() for number in numbers]
