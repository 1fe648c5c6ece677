"""Masks that stay polygons until the size of training, against pycocotools and against masks that are pixels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from torch.nn.functional import max_pool2d, pad

from framework import TRANSFORMS, make_data_loader, rle
from tests.block_files import edit_blocks

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

MASKS = ("MODEL.NAME", "mask_rcnn", "INPUT.SIZE", 80, "SOLVER.MAX_ITER", 1)
MOVES = ["resize", "resize_short_side", "flip", "crop", "shift", "color_jitter"]
MOVES += [{"NAME": "large_scale_jitter", "ARGS": {"min_scale": 0.7, "max_scale": 1.6}}]


@pytest.fixture
def sizes_seen():
    """Registers a plugin's transform that changes nothing, and returns the shapes of the masks and images it got."""
    seen = []
    TRANSFORMS.register("looks")(lambda sample: seen.append((sample[1]["masks"].shape, sample[0].shape)) or sample)
    return seen


def rasterised(polygons, height, width):
    """The mask of one object's rows of `polygons`, by pycocotools."""
    parts = [polygons[polygons[:, 2] == number, :2].flatten().tolist() for number in polygons[:, 2].unique() if number]
    return torch.from_numpy(coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(parts, height, width))))


def as_rles(document):
    sizes = {image["id"]: (image["height"], image["width"]) for image in document["images"]}
    for each in document["annotations"]:
        rle = coco_mask.merge(coco_mask.frPyObjects(each["segmentation"], *sizes[each["image_id"]]))
        each["segmentation"] = rle | {"counts": rle["counts"].decode()}


def as_two_triangles(document):
    for each in document["annotations"]:
        x, y, width, height = each["bbox"]
        left, right = [x, y, x + width / 3, y, x, y + height], [x + width, y, x + width, y + height, x + width / 2, y]
        each["segmentation"] = [left, right]


def inner(masks, pixels):
    return -max_pool2d(-pad(masks.float(), [pixels] * 4), 2 * pixels + 1, 1)


@pytest.mark.parametrize("edits", [[as_two_triangles], [as_two_triangles, as_rles]], ids=["polygons", "rles"])
@pytest.mark.usefixtures("sizes_seen")
def test_any_transforms_move_them_as_they_move_pixels(blocks, edits):
    for edit in edits:
        edit_blocks("train", edit)

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=3), st.integers(0, 99))
    def check(moves, seed):
        late, early = (
            next(make_data_loader(blocks(*MASKS, "INPUT.TRAIN_TRANSFORMS", [*first, *moves], "SEED", seed)))
            for first in ([], ["looks"])
        )
        assert torch.equal(late.images.tensors, early.images.tensors)
        for ours, theirs in zip(late.targets, early.targets, strict=True):
            if len(ours["labels"]):
                torch.testing.assert_close(ours["labels"], theirs["labels"])
                assert (inner(ours["masks"], 2) <= theirs["masks"]).all()
                assert (inner(theirs["masks"], 2) <= ours["masks"]).all()

    check()


def test_a_targets_polygons_give_its_masks(blocks):
    edit_blocks("train", as_two_triangles)
    cfg = blocks(*MASKS, "INPUT.TRAIN_TRANSFORMS", "[resize_short_side, crop, flip]", "SOLVER.IMS_PER_BATCH", 10)
    pairs = [
        pair
        for each in next(make_data_loader(cfg)).targets
        for pair in zip(each["polygons"], each["masks"], strict=True)
    ]
    assert len(pairs) > 10
    for polygons, mask in pairs:
        assert (rasterised(polygons, *mask.shape) != mask).sum() <= 2  # of float32's rounding


def test_a_plugins_transform_gets_them_as_pixels_at_the_size_so_far(blocks, sizes_seen):
    cfg = blocks(*MASKS, "INPUT.TRAIN_TRANSFORMS", "[resize, looks]", "SOLVER.IMS_PER_BATCH", 10)
    targets = next(make_data_loader(cfg)).targets
    assert {(masks[1:], image[1:]) for masks, image in sizes_seen} == {((80, 80), (80, 80))}
    assert not any("polygons" in target for target in targets)  # the plugin may have moved the masks


def test_nothing_is_rasterised_at_the_size_of_a_large_image(blocks, monkeypatch):
    Image.new("RGB", (3000, 2000)).save("blocks/train/0.png")
    edit_blocks("train", lambda document: document["images"][0].update(width=3000, height=2000))
    sizes, decode = [], rle.decode
    monkeypatch.setattr(rle, "decode", lambda mask: sizes.append(tuple(mask["size"])) or decode(mask))
    next(make_data_loader(blocks(*MASKS, "INPUT.TRAIN_TRANSFORMS", "[flip, crop, resize]", "SOLVER.IMS_PER_BATCH", 10)))
    assert set(sizes) == {(80, 80)}
