"""With `every_object`, no object is trained as background."""

import pytest
import torch
from torchvision import ops

from framework import ImageBatch, build_model, train
from framework.detection import ANCHOR_GENERATORS, BOX_CODERS, HEADS, MATCHERS, GroundTruth
from framework.detection.data.padding import pad_targets
from tests.detection.models.test_detectors import options
from tests.detection.test_static_shapes import COMPILED, ONE_SHAPE, backend  # noqa: F401
from tests.gpu.test_static_shapes_on_gpu import FEW_REGIONS, train_without_syncs  # noqa: F401
from tests.runs import config, losses

HEIGHT, WIDTH = 256, 384
FAMILIES = {
    "fcos": ((8, 16, 32, 64, 128), 1, (1.0,), "center", {}),
    "rpn": ((4, 8, 16, 32, 64), 4, (0.5, 1.0, 2.0), "iou", {"foreground_iou": 0.7, "background_iou": 0.3}),
}


def anchors_and_matches(family, objects, every_object=True):
    strides, scale, ratios, name, settings = FAMILIES[family]
    grid = ANCHOR_GENERATORS.get("grid")(strides, [(scale * each,) for each in strides], ratios)
    levels = grid(torch.empty(0, 3, HEIGHT, WIDTH), [torch.empty(0, 0, HEIGHT // s, WIDTH // s) for s in strides])
    settings = settings | {"every_object": every_object} | ({"keeps_best": True} if name == "iou" else {})
    anchors, sizes = torch.cat(levels), [len(each) for each in levels]
    return anchors, MATCHERS.get(name)(anchors[None], torch.as_tensor(objects).float()[None], sizes, **settings)[0]


def any_shapes(count):
    """Sides from half a pixel to the whole image, evenly in their logarithm."""
    limits = torch.tensor([WIDTH, HEIGHT])
    sides = (2 * limits) ** torch.rand(count, 2) / 2
    corners = torch.rand(count, 2) * (limits - sides)
    return torch.cat([corners, corners + sides], 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_objects_of_any_shape_are_matched_and_the_others_keep_nearly_all_their_anchors(family):
    torch.manual_seed(0)
    lost = 0
    for _ in range(10):
        objects = any_shapes(40)
        (_, before), (_, after) = (anchors_and_matches(family, objects, each) for each in (False, True))
        missing = set(range(40)) - set(before.tolist())
        lost += len(missing)
        assert set(after[after >= 0].tolist()) == set(range(40))
        assert set(after[after != before].tolist()) == missing
        assert ((after != before) & (before >= 0)).sum() <= len(missing)
    assert lost > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_nine_objects_in_one_spot_are_all_matched_and_padding_is_not(family):
    objects = [[0, 0, 0, 0], *([42, 42, 45, 45] for _ in range(9)), [0, 0, 0, 0]]
    anchors, matches = anchors_and_matches(family, objects)
    assert set(matches[matches >= 0].tolist()) == set(range(1, 10))
    centres = ops.box_convert(anchors[matches >= 0], "xyxy", "cxcywh")[:, :2]
    assert (centres - 43.5).abs().max() < 16


def test_a_tiny_object_gets_the_nearest_position_of_the_finest_level():
    anchors, matches = anchors_and_matches("fcos", [[125, 130, 127, 132], [381, 253, 384, 256]])
    assert anchors[matches == 0].tolist() == [[124, 124, 132, 132]]
    assert anchors[matches == 1].tolist() == [[372, 244, 380, 252]]


@pytest.mark.parametrize(("top", "stride", "row"), [(46, 16, 48), (38, 8, 40), (33, 32, 32)])
def test_a_thin_object_gets_positions_near_its_middle_on_the_coarsest_level_that_touches_it(top, stride, row):
    anchors, matches = anchors_and_matches("fcos", [[20, top, 300, top + 4]])
    x, y, width, _ = ops.box_convert(anchors[matches == 0], "xyxy", "cxcywh").T
    assert (set(width.tolist()), set(y.tolist())) == ({stride}, {row})
    assert (x - 160).abs().max() <= 28


def test_a_signed_head_has_the_usual_weights_and_reaches_a_box_beside_its_position():
    usual, signed = (HEADS.get("fcos_towers")(8, 1, 0, first_distance=3, signed=each) for each in (False, True))
    signed.load_state_dict(usual.state_dict())
    maps = [torch.randn(2, 8, 3, 4), torch.randn(2, 8, 2, 2)]
    torch.testing.assert_close(signed(maps), usual(maps), rtol=0, atol=0)

    layer, position = signed.regression_head.bbox_reg, torch.tensor([4.0, 4, 12, 12])
    for distances in ([-0.25, 0.5, 0.5, -0.125], [-0.5, 0.125, 0.25, -0.5]):  # the second's sides have crossed
        layer.bias.data = torch.tensor(distances)
        found = signed([torch.zeros(1, 8, 1, 1)])["bbox_regression"][0, 0]
        assert BOX_CODERS.get("distances")().decode(found, position).tolist() == [10, 4, 12, 7]


def tiny_model(recipe, blocks):
    plugins = blocks().PLUGINS
    backbone = {"NAME": "tiny_stages", "WEIGHTS": "", "FREEZE_AT": 0, "FROZEN_BN": False}
    model = {"BACKBONE": backbone, "NECK": {"ARGS": {"channels": 32}}, "NUM_CLASSES": 1, "DEVICE": "cpu"}
    return build_model(config(recipe, "PLUGINS", plugins, "MODEL", model))


@pytest.mark.parametrize(
    "recipe",
    [f"{family}_r18_small" for family in ("fcos", "faster_rcnn", "mask_rcnn")]
    + [f"{family}_r50_fpn_1x" for family in ("fcos", "retinanet", "faster_rcnn", "cascade_mask_rcnn")]
    + ["detectron2/faster_rcnn_r50_fpn_1x", "detectron2/retinanet_r50_fpn_1x"],
)
def test_our_recipes_match_every_object_and_detectron2s_do_not(blocks, recipe):
    model = tiny_model(recipe, blocks)
    stage = getattr(model, "rpn", model)
    levels = stage.anchors(*model.features(ImageBatch(torch.zeros(2, 3, 128, 128), [(128, 128)] * 2)))
    boxes = torch.tensor([[40.0, 40, 72, 72], [50, 50, 52, 52], [51, 51, 53, 53], [0, 97, 128, 99], [0, 0, 128, 128]])
    targets = [{"boxes": boxes, "labels": torch.zeros(5, dtype=torch.int64)}]
    plain, padded = (
        GroundTruth(each).match(stage.matcher, torch.cat(levels), [len(own) for own in levels])
        for each in (targets, pad_targets(targets, [(128, 128)], (128, 128), []))
    )
    assert torch.equal(plain, padded)
    assert (set(plain[plain >= 0].tolist()) == set(range(5))) == ("detectron2" not in recipe)


def test_fcos_learns_to_detect_a_speck_and_a_line_that_contain_no_position(blocks):
    torch.manual_seed(0)
    model, boxes = tiny_model("fcos_r18_small", blocks).train(), torch.tensor([[18.0, 10, 21, 13], [4, 42, 60, 45]])
    images = ImageBatch(torch.zeros(2, 3, 64, 64), [(64, 64)] * 2)
    for left, top, right, bottom in boxes.int().tolist():
        images.tensors[..., top:bottom, left:right] = 1
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, (0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        sum(model(images, [{"boxes": boxes, "labels": torch.zeros(2, dtype=torch.int64)}] * 2).values()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        found, _ = model(images)  # with the batch's statistics, since so few steps leave the running ones behind
    assert ops.box_iou(boxes, found["boxes"][found["scores"] > 0.5]).amax(1).min() > 0.75


FCOS = ("MODEL.FCOS_MATCHER.ARGS.every_object", True, "MODEL.FCOS_HEAD.ARGS.signed", True)
RPN = ("MODEL.RPN_MATCHER.ARGS.every_object", True)


@pytest.mark.cuda
@pytest.mark.parametrize("keys", [FCOS, ("MODEL.NAME", "faster_rcnn", *FEW_REGIONS, *RPN)], ids=["fcos", "rpn"])
def test_it_never_waits_for_the_gpu(train_without_syncs, keys):  # noqa: F811
    train_without_syncs(*keys)
    assert list(losses("output/blocks")) == [3]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [FCOS, (*options("faster_rcnn"), *RPN)], ids=["fcos", "rpn"])
def test_it_compiles_as_one_graph_with_the_same_losses(blocks, backend, keys):  # noqa: F811
    settings = (*keys, "DATASETS.TEST", [], *ONE_SHAPE, "MODEL.STATIC_SHAPES", True)
    train(blocks(*settings, *COMPILED))
    train(blocks(*settings, "OUTPUT_DIR", "eager"))
    assert backend.frame_count == 1
    assert losses("output/blocks") == pytest.approx(losses("eager"), rel=1e-4)
