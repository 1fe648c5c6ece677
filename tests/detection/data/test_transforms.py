"""Mosaic, MixUp, copy-paste, zoom-out and the IoU crop. The pixels themselves say where each object is."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional
from torchvision import ops, tv_tensors

from framework import DATASETS, UserError, make_data_loader
from framework.data.build import make_training_mapper
from framework.data.datasets.build import build_training_set
from framework.runtime.seeding import reseed
from tests.block_files import CLASSES, CORNERS, block_record
from tests.runs import BLOCKS, config

WITH_ALL = ("MODEL.NAME", "colour_finder", "INPUT.KEYPOINT_FLIP_PAIRS", [CORNERS[:2], CORNERS[2:]])


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Three blocks an image that do not touch, each in its class's channel."""
    root, random, images, annotations = tmp_path_factory.mktemp("scenes"), np.random.RandomState(0), [], []
    for number in range(8):
        height, width = random.randint(130, 170, 2).tolist()
        pixels = np.zeros((height, width, 3), np.uint8)
        for channel, cell in enumerate(random.permutation(4)[: 3 * (number < 7)].tolist()):
            x, y = cell % 2 * width // 2 + random.randint(8), cell // 2 * height // 2 + random.randint(8)
            w, h = random.randint(36, 54, 2).tolist()
            pixels[y : y + h, x : x + w, channel] = 255
            ids = {"id": len(annotations), "image_id": number, "category_id": [*CLASSES.values()][channel]}
            inner = [value for row in (y + 8, y + h - 8) for column in (x + 8, x + w - 8) for value in (column, row, 2)]
            annotations.append(ids | block_record(x, y, w, h) | {"keypoints": inner})
        Image.fromarray(pixels).save(root / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
    categories = [{"id": key, "name": name, "keypoints": CORNERS} for name, key in CLASSES.items()]
    (root / "a.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    mappers = {}

    def load(transforms, index, seed, *overrides):
        if (key := repr((transforms, overrides))) not in mappers:
            data = {"ROOT": str(root), "TEST": []}
            cfg = config(BLOCKS, *WITH_ALL, "DATASETS", data, "INPUT.TRAIN_TRANSFORMS", transforms, *overrides)
            mappers[key] = make_training_mapper(cfg, dataset := build_training_set(cfg)), dataset
        reseed(seed)
        mapper, dataset = mappers[key]
        return mapper(dataset, index)

    return load


def always(name, **arguments):
    return {"NAME": name, "ARGS": {"p": 1, **arguments}}


def shrink(masks, pixels=2):
    """Takes the edge off, where resizing blurs the pixels."""
    outside = functional.pad(1 - masks[:, None].float(), [pixels] * 4, value=1)
    return functional.max_pool2d(outside, 2 * pixels + 1, 1)[:, 0] == 0


PIPELINES = [
    ["flip", always("mosaic", min_visible=0), "flip"],
    [always("copy_paste", min_visible=0), "flip"],
    ["flip", always("mosaic", min_visible=0), always("copy_paste", min_visible=0)],
    ["flip", always("mixup", alpha=1000)],
    [always("zoom_out", max_scale=2), "flip"],
    [always("zoom_out", max_scale=2), "iou_crop", "flip"],
    ["rescale", {"NAME": "crop_around_objects", "ARGS": {"min_visible": 0, "jitter": 2}}, "flip"],
]


@pytest.mark.parametrize(
    "transforms", PIPELINES, ids=["mosaic", "copy_paste", "both", "mixup", "zoom_out", "iou_crop", "tiles"]
)
@settings(max_examples=20)
@given(index=st.integers(0, 7), seed=st.integers(0, 10**6))
def test_boxes_masks_and_keypoints_stay_on_their_objects(scenes, transforms, index, seed):
    image, target = scenes(transforms, index, seed)
    is_blend = "mixup" in str(transforms)
    # Grey is 114 in every channel. A blend has half of each image.
    lit = image >= 120 if is_blend else image > 180
    masks, boxes, labels, points = (target[key] for key in ("masks", "boxes", "labels", "keypoints"))
    assert len(masks) == len(boxes) == len(labels) == len(points)
    assert not (shrink(masks) & ~lit[labels]).any()
    if "iou_crop" not in transforms:  # which drops objects that are partly there
        labelled = torch.stack([masks[labels == label].any(0) for label in range(3)]).bool()
        assert not (shrink(lit) & ~labelled).any()
    has_pixels = masks.flatten(1).any(1).bool()
    tight = ops.masks_to_boxes(masks[has_pixels]) + torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(boxes[has_pixels], tight, atol=1.5, rtol=0)
    for mask, (top_left, top_right, bottom_left, bottom_right) in zip(masks, points.tolist(), strict=True):
        for x, y, flag in (top_left, top_right, bottom_left, bottom_right):
            assert not flag or mask[max(int(y) - 1, 0) : int(y) + 2, max(int(x) - 1, 0) : int(x) + 2].any()
        for left, right in ((top_left, top_right), (bottom_left, bottom_right)):
            assert not (left[2] and right[2]) or left[0] < right[0]


@pytest.mark.parametrize("name", ["mosaic", "mixup", "copy_paste"])
def test_mixing_adds_objects_and_keeps_the_images_size(scenes, name):
    for seed in range(5):
        (plain, _), (image, target) = (scenes(each, 7, seed) for each in ([], [always(name)]))
        assert image.shape == plain.shape
        assert len(target["boxes"]) > 0
        assert (target["keypoints"][..., 2] > 0).any()
        assert ("polygons" in target) == (name != "copy_paste")


def test_copy_paste_cuts_by_boxes_for_a_model_without_masks(scenes):
    for seed in range(10):
        image, target = scenes([always("copy_paste", share=1, min_visible=0)], 0, seed, "MODEL.MASK_ON", False)
        covered = torch.zeros_like(image, dtype=torch.bool)
        for label, (left, top, right, bottom) in zip(target["labels"], target["boxes"].round().int(), strict=True):
            covered[label, top:bottom, left:right] = True
        assert not (shrink(image > 180) & ~covered).any()


def test_the_iou_crop_keeps_an_object_and_only_those_centred_in_it(scenes):
    counts = {len(scenes(["iou_crop"], 0, seed)[1]["boxes"]) for seed in range(30)}
    assert counts == {1, 2, 3}


@DATASETS.register("with_fields")
class WithFields(list):
    classes, per_object_fields = ("a", "b"), ("depth", "names")

    def __init__(self, scene: bool = False):
        for n in range(6):
            objects = {"boxes": [[0, 0, 20, 20], [20, 20, 40, 40]], "labels": [0, 1], "depth": torch.tensor([0.0, 1])}
            further = {"sky": tv_tensors.Mask(torch.zeros(40, 40))} if scene else {}
            self.append((torch.zeros(3, 40, 40, dtype=torch.uint8), objects | {"names": ["a", "b"], "n": n} | further))


@pytest.mark.parametrize("transform", [always("mosaic"), always("mixup"), always("copy_paste"), "iou_crop"], ids=str)
def test_a_datasets_own_fields_follow_their_objects(transform):
    data = {"ROOT": "", "TRAIN": ["with_fields"], "TEST": []}
    for _, targets in make_data_loader(config(BLOCKS, "DATASETS", data, "INPUT.TRAIN_TRANSFORMS", [transform])):
        for target in targets:
            assert target["depth"].tolist() == target["labels"].tolist()
            assert target["names"] == ["ab"[label] for label in target["labels"]]
            assert target["n"] in range(6)


def test_what_cannot_be_mixed_is_refused(toy):
    data = {"ROOT": "", "TRAIN": [{"NAME": "with_fields", "ARGS": {"scene": True}}], "TEST": []}
    with pytest.raises(UserError, match="`sky` follows the image"):
        next(make_data_loader(config(BLOCKS, "DATASETS", data, "INPUT.TRAIN_TRANSFORMS", "mosaic")))
    with pytest.raises(UserError, match=r"SOLVER.STEP `mixup`"):
        next(make_data_loader(toy("INPUT.TRAIN_TRANSFORMS", "mixup")))
