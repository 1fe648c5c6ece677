"""Compares the images that a recipe trains on, and their targets, with those of Detectron2's loader."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.agreement.parity.cases import Case, Sample
from benchmarks.agreement.parity.ours import config_of
from framework.data.build import make_training_mapper
from framework.data.datasets.build import build_training_set
from framework.data.datasets.filtering import images_to_train_on
from framework.data.loader.batch_maker import BatchMaker
from framework.data.sampler import BatchPlan
from framework.resolve import resolve_config


def compare_data(
    family: str, case: Case, coco: Path, files: Sequence[str], samples: Sequence[Sample]
) -> dict[str, Any]:
    """Returns the largest differences from Detectron2's `samples`, and whether the same `files` pass the filters."""
    cfg = resolve_config(config_of(family, case, "DATASETS.ROOT", coco, "INPUT.TRAIN_TRANSFORMS.1.ARGS.p", 0))
    dataset = build_training_set(cfg)
    kept = {
        Path(dataset.describe(index)).name: index for index in np.flatnonzero(images_to_train_on(cfg, dataset)).tolist()
    }
    make, pixels, points = BatchMaker(dataset, make_training_mapper(cfg, dataset)), [], []
    for sample in samples:
        images, (target,) = make(BatchPlan([kept[sample["file"]]], (0,), 0, 1))
        height, width = images.sizes[0]
        pixels.append((images.tensors[0, :, :height, :width].float() - sample["image"]).abs().mean())
        for key in sample.keys() & {"boxes", "labels", "polygons", "keypoints"}:
            # An unlabelled keypoint's place means nothing.
            theirs = sample[key] * (sample[key][..., 2:] > 0) if key == "keypoints" else sample[key]
            points.append((target[key] - theirs).abs().max().float())
    return {
        "images": len(kept),
        "same_images": kept.keys() == set(files),
        "mean_pixel_levels": float(torch.stack(pixels).max()),
        "target_px": float(torch.stack(points).max()),
    }
