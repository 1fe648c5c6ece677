import math
from types import SimpleNamespace

import hotcoco
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_convert

from framework.oriented.boxes import from_corners, to_corners
from framework.oriented.coding import PhaseCoder, phase_distance
from framework.oriented.matcher import match_by_center
from framework.oriented.nms import OrientedNms
from framework.oriented.polygons import cut_to_windows, oriented_iou, smallest_rectangles
from tests.oriented.bars import corners, iou, polygon

ANCHOR = torch.tensor([[40.0, 32, 48, 40]], dtype=torch.float64)

places, sides = st.floats(3950, 4050), st.floats(1, 150)
turned_boxes = st.tuples(places, places, sides, sides, st.floats(-360, 360) | st.sampled_from([0, 45, 90]))


def ours(*boxes):
    """From degrees clockwise on the screen."""
    return torch.tensor(boxes, dtype=torch.float64) * torch.tensor([1, 1, 1, 1, math.pi / 180], dtype=torch.float64)


def rivals(box):
    """Boxes with sides on the same lines, which is where fast routines go wrong."""
    x, y, w, h, degrees = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    slid = x + 0.3 * w * cos, y + 0.3 * w * sin, w, h, degrees
    return [box, (x, y, h, w, degrees + 90), (x, y, 0.7 * w, h, degrees), slid]


@given(turned_boxes, st.lists(turned_boxes, max_size=4))
def test_the_iou_is_shapelys_and_that_of_boxes_on_the_same_lines_is_known(box, others):
    others = [*rivals(box), *others]
    (found,) = oriented_iou(to_corners(ours(box)), to_corners(ours(*others)))
    shared = [polygon(*box).intersection(polygon(*each), grid_size=1e-9).area for each in others]
    expected = [area / (box[2] * box[3] + each[2] * each[3] - area) for area, each in zip(shared, others, strict=True)]
    assert found == pytest.approx(expected, abs=1e-6)
    assert found[:4] == pytest.approx([1, 1, 0.7, 0.7 / 1.3], abs=1e-6)


@given(turned_boxes, st.lists(turned_boxes, max_size=4))
def test_hotcoco_takes_our_angle_and_gives_the_same_iou(box, others):
    others, image = [*rivals(box), *others], {"image_id": 0, "category_id": 0}
    truth = {"id": 1, "bbox": [0, 0, 1, 1], "area": 1, "obb": ours(box)[0].tolist()} | image
    document = {"images": [{"id": 0}], "categories": [{"id": 0, "name": "a"}], "annotations": [truth]}
    ground_truth = hotcoco.COCO(document)
    for other in others:
        found = ground_truth.load_res([{"score": 1.0, "obb": ours(other)[0].tolist()} | image])
        evaluation = hotcoco.COCOeval(ground_truth, found, "obb")
        expected = oriented_iou([corners(*box)], [corners(*other)]).item()
        evaluation.params.iou_thrs = [max(expected - 1e-4, 0), min(expected + 1e-4, 1)]
        evaluation.evaluate()
        (below,), (above,) = evaluation.eval_imgs[0]["dtMatched"]
        assert below
        assert not above or expected > 0.9999


def test_a_positive_angle_is_clockwise_on_the_screen_and_torchvisions_is_the_other_way():
    found = to_corners(ours((50, 40, 20, 10, 90), (50, 40, 20, 10, 30)))
    np.testing.assert_allclose(found[0], [[55, 30], [55, 50], [45, 50], [45, 30]], atol=1e-9)
    theirs = box_convert(torch.tensor([[50, 40, 20, 10, -30.0]]), "cxcywhr", "xyxyxyxy")
    np.testing.assert_allclose(found[1].flatten(), theirs[0], atol=1e-4)
    np.testing.assert_allclose(from_corners(found), ours((50, 40, 20, 10, 90), (50, 40, 20, 10, 30)))


def test_a_detection_inside_a_crowd_region_overlaps_it_wholly():
    region = corners(50, 50, 80, 80, 10)
    np.testing.assert_allclose(oriented_iou([corners(50, 50, 8, 8, 40)], [region] * 2, [True, False]), [[1, 0.01]])


@given(st.lists(st.tuples(st.integers(5000, 5100), st.integers(0, 60)), min_size=1, max_size=9))
def test_the_smallest_rectangle_holds_the_points_and_no_angle_gives_a_smaller_one(points):
    (found,) = smallest_rectangles([points])
    np.testing.assert_allclose(to_corners(from_corners(torch.tensor(found))), found, atol=1e-5)
    assert shapely.Polygon(found).buffer(1e-5).covers(shapely.MultiPoint(points))
    turned = np.outer(np.exp(1j * np.linspace(0, np.pi / 2, 2000)), np.array(points) @ [1, 1j])
    least = (np.ptp(turned.real, axis=1) * np.ptp(turned.imag, axis=1)).min()
    if shapely.MultiPoint(points).convex_hull.area:
        assert shapely.Polygon(found).area <= least + 1e-5
    else:
        assert min(from_corners(torch.tensor(found))[2:4]) == pytest.approx(1, abs=0.1)


def test_a_cut_box_keeps_its_angle_and_shrinks_to_what_is_left():
    diagonal = corners(0, 0, 200, 10 * math.sqrt(2), 45)
    boxes = [diagonal, corners(3, 50, 20, 20, 45), corners(-30, 50, 20, 20, 45), corners(-9, -9, 20, 20, 45)]
    found, upright = cut_to_windows(boxes, [0, 0, 100, 100])
    reach = 100 / math.sqrt(2)
    assert iou(found[0], corners(reach / 2, reach / 2, 100, 10 * math.sqrt(2), 45)) == pytest.approx(1)
    np.testing.assert_allclose(found[1], boxes[1], atol=1e-9)  # only a corner sticks out
    np.testing.assert_allclose(upright[0], [0, 0, reach + 5, reach + 5], atol=1e-9)
    assert not upright[2:].any()


@given(turned_boxes)
def test_a_box_has_one_code_however_it_is_described_and_decodes_to_itself(box):
    x, y, w, h, degrees = box
    codes = PhaseCoder().encode(ours(box, (x, y, h, w, degrees + 90), (x, y, w, h, degrees - 180)), ANCHOR)
    np.testing.assert_allclose(codes, codes[[0, 0, 0]], atol=1e-9)
    decoded = to_corners(PhaseCoder().decode(codes, ANCHOR))
    assert oriented_iou(decoded, [corners(*box)]) == pytest.approx(1, abs=1e-6)


def loss(codes, boxes):
    coder = PhaseCoder()
    predicted = SimpleNamespace(boxes=coder.decode(codes, ANCHOR), deltas=codes)
    return phase_distance(predicted, SimpleNamespace(boxes=boxes, deltas=coder.encode(boxes, ANCHOR)))


@pytest.mark.parametrize("height", [40, 39, 8])
def test_the_loss_has_no_jump_as_an_object_turns_through_every_angle(height):
    contours = [corners(47, 33, 40, height, degrees) for degrees in np.arange(0, 360.1, 0.25)]
    boxes = from_corners(torch.tensor(smallest_rectangles(contours)))
    assert boxes[:, 4].diff().abs().max() > 1  # the angle itself does jump
    values = loss(PhaseCoder().encode(ours((45, 35, 30, 20, 10)), ANCHOR).expand(len(boxes), -1), boxes)
    assert values.diff().abs().max() < 0.02 * (values.max() - values.min())


@pytest.mark.parametrize("degrees", [10, 44, 45, -30])
def test_descending_the_loss_finds_a_squares_angle(degrees):
    square, codes = (45, 35, 30, 30, degrees), torch.zeros(1, 7, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([codes], 0.05)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / 120)
        optimizer.zero_grad()
        loss(codes, ours(square)).backward()
        optimizer.step()
    assert iou(to_corners(PhaseCoder().decode(codes.detach(), ANCHOR))[0], corners(*square)) > 0.97


@pytest.mark.parametrize("across_classes", [False, True])
def test_nms_keeps_what_a_plain_loop_keeps(across_classes):
    random = np.random.default_rng(0)
    boxes = random.uniform([0, 0, 20, 5, -90], [60, 60, 60, 30, 90], (80, 5)).tolist()
    scores, labels, expected = torch.tensor(random.random(80)), torch.tensor(random.integers(2, size=80)), []
    for row in scores.argsort(descending=True).tolist():
        better = [each for each in expected if across_classes or labels[each] == labels[row]]
        if all(iou(corners(*boxes[row]), corners(*boxes[each])) <= 0.3 for each in better):
            expected.append(row)
    kept, kept_scores = OrientedNms(0.3, across_classes)(ours(*boxes), scores, labels)
    assert 10 < len(expected) < 70
    assert (kept.tolist(), kept_scores.tolist()) == (expected, scores[expected].tolist())


def test_positions_go_to_the_box_that_they_are_in_and_a_box_between_them_gets_some():
    points = torch.cartesian_prod(*[torch.arange(0.0, 128, 8)] * 2)
    boxes = [(44, 44, 60, 10, 45), (56, 32, 60, 10, 45), (100, 100, 2, 2, 30), (84, 40, 1, 50, 2), (0, 0, 0, 0, 0)]
    anchors = torch.cat([points - 4, points + 4], 1)[None]
    (matches,) = match_by_center(anchors, ours(*boxes).float()[None], [len(points)])
    assert matches.unique().tolist() == [-1, 0, 1, 2, 3]
    for row, distance in enumerate([0, 0, 5, 4]):
        assert shapely.distance(polygon(*boxes[row]), shapely.points(points[matches == row].numpy())).max() <= distance
