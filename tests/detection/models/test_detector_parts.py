import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision import models, ops
from torchvision.models.detection import _utils as reference
from torchvision.models.detection.retinanet import RetinaNetHead

import framework as vr
from framework.detection.models.parts import ground_truth
from framework.detection.models.parts.box_losses import box_loss_rows
from framework.detection.models.parts.ground_truth import GroundTruth
from tests.block_files import edit_blocks
from tests.detection.models.test_detectors import options
from tests.runs import config, final_weights, metrics


def random_boxes(count):
    corners = torch.rand(count, 2) * 100
    return torch.cat([corners, corners + 5 + torch.rand(count, 2) * 60], 1)


def model_and_batch(cfg):
    torch.manual_seed(0)
    return vr.build_model(cfg).train(), *next(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"))


def gradients(model, images, targets):
    torch.manual_seed(0)
    model.zero_grad()
    sum(model(images, targets).values()).backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("pairs", [1, 3000, 10**9])
@pytest.mark.parametrize("keeps_best", [False, True])
def test_a_batch_is_matched_as_torchvision_matches_each_image(monkeypatch, pairs, keeps_best):
    monkeypatch.setattr(ground_truth, "_PAIRS_ON_CPU", pairs)
    torch.manual_seed(0)
    anchors, objects = random_boxes(400), [random_boxes(count) for count in (3, 0, 1, 9, 2)]
    truth = GroundTruth([{"boxes": each, "labels": torch.zeros(len(each))} for each in objects])
    theirs = reference.Matcher(0.7, 0.3, keeps_best)
    expected = [theirs(ops.box_iou(each, anchors)) if len(each) else torch.full((400,), -1) for each in objects]
    found = truth.match(lambda *given: vr.MATCHERS.get("iou")(*given, 0.7, 0.3, keeps_best), anchors)
    assert torch.equal(found, torch.stack(expected))
    assert {-2, -1, 0} == set(found.clamp(max=0).flatten().tolist())


def test_a_match_to_padding_is_background_and_a_wrong_shape_is_refused():
    truth = GroundTruth([{"boxes": random_boxes(count), "labels": torch.zeros(count)} for count in (2, 1)])
    second = truth.match(lambda boxes, *_: torch.ones(boxes.shape[:2], dtype=torch.int64), random_boxes(2))
    assert second.tolist() == [[1, 1], [-1, -1]]
    with pytest.raises(vr.UserError, match=r"returns int64 \(2, 3\)"):
        truth.match(lambda boxes, *_: boxes[..., 0] > 0, random_boxes(3))


def test_the_sampler_takes_its_share_of_foreground_and_fills_up_with_background():
    kinds = [(30, 60, 10), (2, 90, 8), (40, 5, 55), (0, 0, 100)]  # foreground, background and ignored
    matches = torch.stack([torch.tensor([0, -1, -2]).repeat_interleave(torch.tensor(each)) for each in kinds])
    sampler, seen = vr.BOX_SAMPLERS.get("random")(16, 0.25), torch.zeros(101)
    torch.manual_seed(0)
    for _ in range(600):
        chosen = sampler(matches)
        seen[chosen[0]] += 1
    drawn = [own[rows[rows >= 0].unique()] for own, rows in zip(matches, chosen, strict=True)]
    assert [((each == 0).sum(), (each == -1).sum(), len(each)) for each in drawn] == [
        (4, 12, 16),
        (2, 14, 16),
        (4, 5, 9),
        (0, 0, 0),
    ]
    torch.testing.assert_close(seen[:90] / 600, torch.tensor([4 / 30] * 30 + [12 / 60] * 60), atol=0.06, rtol=0)
    assert vr.BOX_SAMPLERS.get("random")(300, 0.5)(matches).shape == (4, 300)


def test_the_coders_and_losses_are_torchvisions():
    torch.manual_seed(0)
    boxes, anchors, deltas = random_boxes(50), random_boxes(50), torch.randn(50, 4) * 3
    deltas[0, 2] = 100
    coder, theirs = vr.BOX_CODERS.get("deltas")((10, 10, 5, 5)), reference.BoxCoder((10, 10, 5, 5))
    wanted, decoded = theirs.encode_single(boxes, anchors), theirs.decode_single(deltas, anchors)
    torch.testing.assert_close((coder.encode(boxes, anchors), coder.decode(deltas, anchors)), (wanted, decoded))
    distances, linear = vr.BOX_CODERS.get("distances")(), reference.BoxLinearCoder()
    torch.testing.assert_close(distances.encode(boxes, anchors), linear.encode(anchors, boxes))
    torch.testing.assert_close(distances.decode(deltas, anchors), linear.decode(deltas, anchors))
    expected = {
        "l1": (deltas - wanted).abs().sum(),
        "smooth_l1": nn.functional.huber_loss(deltas, wanted, "sum", 1 / 9) * 9,
        "giou": ops.generalized_box_iou_loss(decoded, boxes, "sum"),
    }
    found = {name: box_loss_rows(vr.BOX_LOSSES.get(name), coder, deltas, anchors, boxes).sum() for name in expected}
    torch.testing.assert_close(found, expected)


def test_the_rpn_gives_the_same_gradients_from_its_sampled_anchors_alone(blocks):
    model, images, targets = model_and_batch(blocks(*options("faster_rcnn"), "MODEL.RPN_SAMPLER.ARGS.count", 200))
    shapes, head = [], model.rpn.head
    head.at_anchors = lambda *given: shapes.append(given[1].shape) or type(head).at_anchors(head, *given)
    sparse = gradients(model, images, targets)
    head.cls_logits.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(sparse, gradients(model, images, targets))
    assert shapes == [(2, 200)]


def test_the_mask_head_gives_the_same_gradients_from_each_regions_own_class_alone(blocks, monkeypatch):
    model, images, targets = model_and_batch(blocks(*options("mask_rcnn")))
    calls, forward = [], nn.ConvTranspose2d.forward
    monkeypatch.setattr(nn.ConvTranspose2d, "forward", lambda *given: calls.append(1) or forward(*given))
    own = gradients(model, images, targets)
    assert not calls
    model.roi_heads.mask.head.predictor.relu.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(own, gradients(model, images, targets))
    assert calls == [1]


@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [
        ("conv5_mask", nn.ConvTranspose2d, {"kernel_size": 4, "stride": 2, "padding": 1}),
        ("conv5_mask", nn.ConvTranspose2d, {"kernel_size": 2}),
        ("mask_fcn_logits", nn.Conv2d, {"kernel_size": 3, "padding": 1}),
        ("mask_fcn_logits", nn.Conv2d, {"kernel_size": 1, "bias": False}),
    ],
)
def test_a_mask_predictors_layer_of_another_shape_is_called_as_it_is(blocks, name, kind, arguments):
    model, images, targets = model_and_batch(blocks(*options("mask_rcnn")))
    predictor = model.roi_heads.mask.head.predictor
    old = getattr(predictor, name)
    setattr(predictor, name, kind(old.in_channels, old.out_channels, **arguments))
    found = gradients(model, images, targets)
    predictor.relu.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(found, gradients(model, images, targets))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_folded_batchnorm_gives_torchvisions_values_and_gradients(name):
    torch.manual_seed(0)
    theirs = models.get_model(name).double().eval()
    for layer in theirs.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(values, 0.3, 0.9)
    cfg = config("coco_r18", "MODEL.BACKBONE", {"NAME": name, "WEIGHTS": "", "FROZEN_BN": True}, "MODEL.DEVICE", "cpu")
    ours, images = vr.build_model(cfg, ["a"]).backbone.double().train(), torch.randn(1, 3, 32, 32).double()
    ours.load_state_dict(theirs.state_dict(), strict=False)
    with torch.profiler.profile() as profile:
        found = ours.feature_maps(images)[-1]
    assert not any("batch_norm" in event.name for event in profile.events())
    expected = nn.Sequential(*list(theirs.children())[:-2])(images)
    torch.testing.assert_close(found, expected)
    pairs = ((found, ours), (expected, theirs))
    torch.testing.assert_close(*(torch.autograd.grad(maps.sum(), net.conv1.weight) for maps, net in pairs))

    seen = []
    ours.layer1[0].bn1.register_forward_hook(lambda *_: seen.append("called"))
    torch.testing.assert_close(ours.feature_maps(images)[-1], expected)
    assert seen == ["called"]


def test_a_strided_convolution_of_a_narrow_map_has_the_right_gradient_in_bf16(blocks):
    layer, maps = vr.build_model(blocks()).neck.extra_blocks.p7, torch.randn(2, 16, 2, 1)
    (expected,) = torch.autograd.grad(layer(maps).sum(), layer.weight)
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(maps)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(torch.autograd.grad(result.sum(), layer.weight)[0], expected)


def test_an_empty_image_adds_no_spike_to_retinanets_loss(blocks):
    model, images, targets = model_and_batch(blocks("MODEL.NAME", "retinanet"))
    nn.init.constant_(model.head.classification_head.cls_logits.bias, -2)
    targets = [targets[0]] * 2
    theirs, empty = copy.deepcopy(model), [targets[0], {key: values[:0] for key, values in targets[1].items()}]
    theirs.head.compute_loss = RetinaNetHead(16, 9, 3).compute_loss  # by each image's own count
    ratios = [
        each(images, empty)["classification"] / each(images, targets)["classification"] for each in (model, theirs)
    ]
    assert ratios[0] < 2 < 3 < ratios[1]  # with half of the foreground gone, twice the loss is no spike


def test_retinanets_running_normaliser_resumes_exactly(blocks):
    keys = ("MODEL.NAME", "retinanet", "MODEL.ARGS.loss_momentum", 0.9, "DATASETS.TEST", [])
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        vr.train(blocks(*keys, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", steps))
    torch.testing.assert_close(final_weights("parts"), final_weights("whole"), rtol=0, atol=0)
    assert final_weights("whole")["loss_normaliser"] != 100


def test_a_heads_own_compute_loss_is_called(blocks):
    @vr.HEADS.register("with_own_loss")
    class WithOwnLoss(RetinaNetHead):
        def __init__(self, in_channels, num_anchors, num_outputs):
            super().__init__(in_channels, num_anchors, num_outputs)

        def compute_loss(self, *given):
            return {f"own_{name}": loss for name, loss in super().compute_loss(*given).items()}

    model, images, targets = model_and_batch(blocks("MODEL.NAME", "retinanet", "MODEL.RETINANET_HEAD", "with_own_loss"))
    assert list(model(images, targets)) == ["own_classification", "own_bbox_regression"]


def test_a_sampler_a_pooler_and_a_stage_of_ones_own_are_chosen_in_the_config(blocks):
    @vr.BOX_SAMPLERS.register("last")
    def last(matches, count):
        return torch.arange(matches.shape[1])[-count:].expand(len(matches), -1)

    @vr.ROI_POOLERS.register("finest")
    def finest(maps, boxes, images, strides, pooled_size):
        return ops.roi_pool(maps[0], torch.cat([images[:, None], boxes], 1), pooled_size, 1 / strides[0])

    @vr.ROI_STAGES.register("counting")
    class Counting(vr.ROI_STAGES.get("standard")):
        def box_losses(self, maps, regions, sizes, truth):
            return super().box_losses(maps, regions, sizes, truth) | {"regions": torch.tensor(len(regions.boxes) / 1)}

    parts = {"RPN_SAMPLER": "last", "ROI_SAMPLER": "last", "ROI_POOLER": "finest", "ROI_STAGE": "counting"}
    vr.train(blocks(*options("mask_rcnn"), "MODEL", parts, "SOLVER.MAX_ITER", 1))
    assert 16 < metrics("output/blocks")[0]["regions"] <= 32


def test_a_cascade_takes_a_head_with_a_box_for_each_class(blocks):
    model, images, targets = model_and_batch(
        blocks(*options("cascade"), "MODEL.ROI_BOX_HEAD.ARGS.class_agnostic", False)
    )
    assert [name for name in model(images, targets) if "stage2" in name] == [
        "loss_classifier_stage2",
        "loss_box_reg_stage2",
    ]
    assert model.eval()(images)[0]["boxes"].shape[1:] == (4,)


def test_a_mask_that_is_no_polygon_is_sampled_from_its_pixels(blocks):
    model, images, targets = model_and_batch(
        blocks(*options("mask_rcnn"), "MODEL.ROI_STAGE.ARGS.mask_targets", "polygons")
    )
    drawn = gradients(model, images, targets)["roi_heads.mask.head.predictor.mask_fcn_logits.bias"]
    for without in (
        lambda each: each | {"polygons": each["polygons"] * 0},
        lambda each: {key: each[key] for key in each if key != "polygons"},
    ):
        sampled = gradients(model, images, list(map(without, targets)))
        torch.testing.assert_close(
            sampled["roi_heads.mask.head.predictor.mask_fcn_logits.bias"], drawn, atol=0.02, rtol=0
        )


def trained_on(cfg):
    loader = vr.make_data_loader(cfg)
    steps = range(loader.iters_per_epoch)
    return sorted(
        Path(loader.dataset.describe(index)).stem for step in steps for index in loader._sampler.plan(step).indices
    )


def test_images_with_no_objects_or_too_few_keypoints_are_dropped_by_detectron2s_keys(blocks):
    def edit(document):
        for record in document["annotations"]:
            record["iscrowd"] = int(record["image_id"] == 900)
            record["keypoints"][2::3] = [0] * 4 if record["image_id"] == 893 else [2] * 4

    edit_blocks("train", edit)
    drop = ("DATALOADER.FILTER_EMPTY_ANNOTATIONS", True)
    assert trained_on(blocks()) == list("0123456789")
    assert trained_on(blocks(*drop)) == list("1235678")
    keypoints = (*options("keypoint_rcnn"), "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE")
    assert trained_on(blocks(*drop, *keypoints, 1)) == list("235678")
    assert set(trained_on(blocks(*drop, "DATALOADER.REPEAT_THRESHOLD", 1))) == set("1235678")
    with pytest.raises(vr.UserError, match="MIN_KEYPOINTS_PER_IMAGE leaves no image"):
        trained_on(blocks(*keypoints, 99))


def test_a_set_of_backgrounds_is_not_dropped(blocks):
    edit_blocks("val", lambda document: document.update(annotations=[]))
    sets = [{"NAME": "detection", "ARGS": {"split": split}} for split in ("train", "val")]
    cfg = blocks("DATASETS", {"TRAIN": sets, "TEST": []}, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", True)
    assert len(trained_on(cfg)) == 8 + 7
