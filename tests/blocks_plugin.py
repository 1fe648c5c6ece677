"""A tiny backbone, and a detector that finds the blocks of block_files.py by their colour."""

import torch
from torch import nn
from torchvision.ops import masks_to_boxes

from framework import BACKBONES, MODELS


@BACKBONES.register("tiny_stages")
class TinyStages(nn.ModuleList):
    def __init__(self):
        super().__init__(
            nn.Sequential(nn.Conv2d(8 if stage else 3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()) for stage in range(5)
        )

    def forward(self, images):
        return [images := stage(images) for stage in self]


@MODELS.register("colour_finder", task="detection", masks=True, keypoints=True)
class ColourFinder(nn.Module):
    """Right by construction in its input's pixels, so any error is the framework's."""

    def __init__(self, classes, label_offset: int = 0):
        super().__init__()
        self.channels = [["red", "green", "blue"].index(name) for name in classes]
        self.label_offset = label_offset
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, images, targets=None):
        if self.training:
            return {"loss": self.unused.square()}
        return [self.find(image[:, :h, :w]) for image, (h, w) in zip(images.tensors, images.sizes, strict=True)]

    def find(self, image):
        masks = image[self.channels] > 0.3
        labels = masks.flatten(1).any(1).nonzero().flatten()
        boxes = masks_to_boxes(masks[labels]) + torch.tensor([0, 0, 1, 1])
        inner = torch.lerp(boxes, boxes[:, [2, 3, 0, 1]], 0.06)
        points = inner[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2)
        return {
            "boxes": boxes,
            "labels": labels + self.label_offset,
            "scores": torch.full((len(labels),), 0.9),
            "masks": masks[labels, None].float(),
            "keypoints": torch.cat([points, torch.ones(len(labels), 4, 1)], -1),
        }
