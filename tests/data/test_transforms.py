import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from framework import TRANSFORMS, UserError
from framework.data.datasets.joined import Dataset, Part
from framework.data.images.convert import as_tensor
from framework.data.images.decoder import Decoder
from framework.data.mapper import Mapper
from framework.data.transforms import geometric as transforms
from framework.data.transforms import photo as photo_transforms
from framework.data.transforms.transform import Transform
from framework.registry import Entry
from framework.tasks.build import build_task
from framework.tasks.vocabulary import Vocabulary
from tests.detection.data.test_transforms import PIPELINES
from tests.runs import config

BUILT_IN = {
    "resize": functools.partial(transforms.resize, input_size=[150, 110]),
    "resize_short_side": functools.partial(transforms.resize_short_side, short_sides=[90, 170], longest_side=200),
    "resize_without_antialiasing": functools.partial(transforms.resize_without_antialiasing, input_size=[150, 110]),
    "resize_shortest_edge": functools.partial(transforms.resize_shortest_edge, short_sides=[90, 170], longest_side=200),
    "rescale": functools.partial(transforms.rescale, factor=1.3),
    "flip": transforms.flip,
    "crop": functools.partial(transforms.crop, min_fraction=0.4),
    "large_scale_jitter": functools.partial(transforms.large_scale_jitter, input_size=[140], min_scale=0.7),
    "shift": functools.partial(transforms.shift, pixels=20),
    "color_jitter": transforms.color_jitter(0.1, 0.1, 0.1, 0.01),
    "center_crop": functools.partial(photo_transforms.center_crop, input_size=[140, 120]),
    "random_resized_crop": photo_transforms.random_resized_crop([140], min_area=0.4),
}
REFUSED_FOR_BOXES = {"rand_augment", "random_erasing"}
STOCK = {
    "RandomHorizontalFlip": v2.RandomHorizontalFlip(),
    "RandomVerticalFlip": v2.RandomVerticalFlip(),
    "RandomZoomOut": v2.RandomZoomOut(side_range=(1, 1.3)),
    "RandomResizedCrop": v2.RandomResizedCrop(140, scale=(0.4, 1)),
}
TRIANGLE = torch.tensor([[0.25, 0.25], [0.7, 0.35], [0.35, 0.7]])  # a nose, then left, then right


def made(sample, *steps):
    task = build_task(config("faster_rcnn_r18_small"), Vocabulary(["a", "b", "c"], ["nose", "left eye", "right eye"]))
    task.prepare_training()
    entry, convert = Entry("", print, {"moves_outlines": False}), functools.partial(as_tensor, channels=3, tones=None)
    mapper = Mapper(task, "train", [Transform(step, entry, {}, convert) for step in steps], Decoder(3), Decoder(3))
    return mapper(Dataset([Part("one", [sample])], task), 0)


def painted(height, width):
    """Three blocks, each in the channel of its label."""
    corners = torch.cat([torch.randint(30, (3, 2)), torch.randint(60, 80, (3, 2))], 1)
    corners += torch.tensor([[0, 0], [width - 80, 0], [0, height - 80]]).repeat(1, 2)
    masks = torch.zeros(3, height, width, dtype=torch.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, corners, strict=True):
        mask[y1:y2, x1:x2] = 1
    points = corners[:, None, :2] + TRIANGLE * (corners[:, None, 2:] - corners[:, None, :2])
    keypoints = torch.cat([points, torch.full((3, 3, 1), 2)], -1)
    return masks * 255, {"boxes": corners.float(), "labels": torch.arange(3), "masks": masks, "keypoints": keypoints}


def turn(points):
    return torch.det(points[1:, :2] - points[0, :2]).sign()


def test_every_built_in_transform_is_in_the_property_test():
    built_in = {name for name, entry in TRANSFORMS.entries().items() if entry.source.startswith("framework.")}
    with_a_dataset = {step["NAME"] if isinstance(step, dict) else step for steps in PIPELINES for step in steps}
    built_in -= {"rotate"}  # it enlarges an upright box, so tests/oriented/ checks it by corners
    assert built_in - REFUSED_FOR_BOXES - {"views"} == BUILT_IN.keys() | with_a_dataset


@settings(max_examples=200)
@given(
    names=st.lists(st.sampled_from([*BUILT_IN, *STOCK]), min_size=1, max_size=3, unique=True),
    size=st.tuples(st.integers(100, 160), st.integers(100, 160)),
    seed=st.integers(0, 10**6),
)
def test_boxes_masks_and_keypoints_stay_on_their_object(names, size, seed):
    torch.manual_seed(seed)
    image, target = made(painted(*size), *({**BUILT_IN, **STOCK}[name] for name in names))
    shown = image > 170  # the padding's grey is darker
    slack = 1 + 1.5 * len(names)
    assert {type(values) for values in target.values()} == {torch.Tensor}
    assert target.keys() == {"boxes", "labels", "masks", "keypoints"}
    assert set(target["labels"].tolist()) >= {label for label in range(3) if shown[label].sum() > 400}
    for box, label, mask, points in zip(
        *(target[key] for key in ("boxes", "labels", "masks", "keypoints")), strict=True
    ):
        if min(box[2:] - box[:2]) <= 2 * slack:
            continue
        for pixels in (shown[label], mask):
            assert (masks_to_boxes(pixels[None])[0] + torch.tensor([0, 0, 1, 1]) - box).abs().max() <= slack
        visible = points[points[:, 2] > 0, :2]
        assert ((box[:2] - 1 <= visible) & (visible <= box[2:] + 1)).all()
        if len(visible) == 3:
            assert turn(points) == turn(TRIANGLE), "left and right are mixed up"
        if not any(word in name.lower() for name in names for word in ("crop", "shift", "large_scale_jitter")):
            fractions = (visible[0] - box[:2]) / (box[2:] - box[:2])
            assert torch.minimum(fractions, 1 - fractions).tolist() == pytest.approx([0.25, 0.25], abs=0.04)


def test_a_flip_is_exact_and_swaps_left_and_right():
    before = painted(100, 120)
    image, target = made(before, functools.partial(transforms.flip, p=1))
    assert torch.equal(image, before[0].flip(-1))
    assert torch.equal(target["boxes"][:, [0, 2]], 120 - before[1]["boxes"][:, [2, 0]])
    torch.testing.assert_close(target["keypoints"][..., 0], 120 - before[1]["keypoints"][:, [0, 2, 1], 0])


def test_a_resized_mask_is_not_shifted_against_the_image():
    image, target = made(painted(100, 100), functools.partial(transforms.resize, input_size=[300]))
    assert torch.equal(target["masks"] > 0, image > 100) or ((target["masks"] > 0) != (image > 127)).sum() < 20
    image, target = made(painted(120, 120), functools.partial(transforms.resize, input_size=[40]))
    assert ((target["masks"] > 0) != (image > 127)).sum() <= 12  # the corners


def test_a_crop_shrinks_a_box_to_what_is_left_of_its_mask():
    mask = torch.ones(1, 60, 60, dtype=torch.uint8).tril()
    sample = (mask.expand(3, -1, -1), {"boxes": [[0, 0, 60, 60]], "labels": [0], "masks": mask})
    crop = functools.partial(transforms.crop, min_fraction=0.2, task=build_task(config("mask_rcnn_r18_small")))
    for seed in range(20):
        torch.manual_seed(seed)
        image, target = made(sample, crop)
        assert torch.equal(
            target["boxes"], masks_to_boxes(image[:1][: len(target["boxes"])]) + torch.tensor([0, 0, 1, 1])
        )
        assert len(target["boxes"]) == int(image.any())


@pytest.mark.parametrize(("size", "expected"), [((480, 640), (800, 1067)), ((1000, 300), (1333, 400))])
def test_the_short_side_is_resized_within_the_limit_on_the_long_one(size, expected):
    image, _ = transforms.resize_short_side((torch.zeros(3, *size, dtype=torch.uint8), 0), [800], 1333)
    assert image.shape[1:] == expected


@pytest.mark.parametrize("name", [*BUILT_IN, *STOCK])
def test_an_image_with_no_objects_goes_through(name):
    image, target = painted(100, 120)
    image, target = made((image, {key: values[:0] for key, values in target.items()}), {**BUILT_IN, **STOCK}[name])
    assert (target["masks"].shape, target["keypoints"].shape) == ((0, *image.shape[1:]), (0, 3, 3))


def test_a_plain_datasets_crowds_and_box_format_are_honoured():
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4], [5, 5, 2, 2]], format="XYWH", canvas_size=(9, 9))
    given = {"boxes": boxes, "labels": [1, 0], "iscrowd": [0, 1], "area": torch.tensor([12, 4]), "image_id": 7}
    _, target = made((torch.zeros(3, 9, 9, dtype=torch.uint8), given))
    assert (target["boxes"].tolist(), target["area"].tolist(), target["image_id"]) == ([[1, 2, 4, 6]], [12], 7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.tensor([[50.0, 50, 10, 10]] * 3)}, "not all x1, y1, x2, y2"),
        ({"labels": torch.arange(2)}, r"`labels` have the shape \(2,\), where \(3,\)"),
        ({"masks": torch.zeros(3, 28, 28)}, "`masks` have the shape"),
    ],
)
def test_a_faulty_target_is_refused(change, message):
    image, target = painted(100, 100)
    with pytest.raises(UserError, match=message):
        made((image, target | change))
