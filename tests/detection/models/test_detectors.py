import copy
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from framework import HEADS, NECKS, ImageBatch, Prefetcher, UserError, build_model, make_data_loader, train
from framework.eval_only import evaluate
from framework.modeling.build import build_trained_model, construct_model
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import read_weights
from tests.block_files import edit_blocks, write_blocks
from tests.runs import BLOCKS, config, final_weights, losses, metrics, results, train_net

FAMILIES = ("faster_rcnn", "mask_rcnn", "keypoint_rcnn", "retinanet", "fcos")
THREE = Vocabulary(["a", "b", "c"], ["p", "q"])
ROUNDING = {"rtol": 1e-5, "atol": 1e-5}  # some layers compute the same values by other steps than torchvision's
FEW_REGIONS = ("MODEL.ARGS", "{proposals: [20, 10], regions_per_image: 16}")


def options(family):
    if family == "cascade":
        return (*options("mask_rcnn"), "MODEL.ROI_STAGE", "cascade")
    return ("MODEL.NAME", family, *(FEW_REGIONS if "rcnn" in family else ()))


def torchvisions(family, classes=3):
    """With ResNet-18, and a transform that leaves images of the short side 100 as they are."""
    unchanged = {"min_size": 100, "max_size": 1000, "image_mean": [0] * 3, "image_std": [1] * 3}
    if "rcnn" in family:
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
        kind = {"faster": detection.FasterRCNN, "mask": detection.MaskRCNN, "keypoint": detection.KeypointRCNN}
        limits = {"rpn_post_nms_top_n_train": 20, "rpn_post_nms_top_n_test": 10, "box_batch_size_per_image": 16}
        more = {"num_keypoints": 2} if family == "keypoint_rcnn" else {}
        model = kind[family.removesuffix("_rcnn")](
            backbone, classes + 1, box_detections_per_img=6, **limits, **more, **unchanged
        )
    else:
        levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5, **levels)
        kind = detection.RetinaNet if family == "retinanet" else detection.FCOS
        model = kind(backbone, classes, detections_per_img=6, **unchanged)
        nn.init.constant_(model.head.classification_head.cls_logits.bias, -2)
    for name, values in model.backbone.body.named_buffers():
        values.uniform_(*{"running_var": (1, 3), "weight": (0.5, 1)}.get(name.rpartition(".")[2], (-0.1, 0.1)))
    return model


def ours_from(family, state, *overrides):
    torch.save(state, "theirs.pth")
    cfg = config(f"{family}_r50_fpn_1x", "MODEL.BACKBONE.NAME", "resnet18", "MODEL.DEVICE", "cpu", *overrides)
    return build_trained_model(cfg, THREE, read_weights("theirs.pth"))


@pytest.mark.parametrize("family", FAMILIES)
def test_torchvisions_weights_load_and_give_its_detections_and_losses(family):
    torch.manual_seed(0)
    theirs = torchvisions(family)
    defaults = {key: {"NAME": "smooth_l1"} for key in ("RPN_BOX_LOSS", "ROI_BOX_LOSS")}
    defaults |= {"ROI_STAGE": {"ARGS": {"mask_targets": "pixels"}}, "CHANNELS_LAST": False}
    more = ("TEST.DETECTIONS_PER_IMAGE", 6, "MODEL", defaults, "MODEL.ROI_BOX_LOSS.ARGS.beta", 1 / 9)
    ours = ours_from(family, theirs.state_dict(), *options(family), *more)
    ours.load_state_dict(theirs.state_dict())
    images = [torch.randn(3, 100, 140), torch.randn(3, 100, 110)]
    batch = ImageBatch(torch.stack([images[0], nn.functional.pad(images[1], (0, 30))]), [(100, 140), (100, 110)])
    with torch.no_grad():
        for found, expected in zip(ours.eval()(batch), theirs.eval()(images), strict=True):
            assert len(found["boxes"]) == 6
            expected["labels"] -= int("rcnn" in family)
            torch.testing.assert_close(found, expected, **ROUNDING)

        target = {
            "boxes": torch.tensor([[10.0, 20, 70, 90]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, 100, 140, dtype=torch.uint8),
            "keypoints": torch.tensor([[[30.0, 40, 2], [50, 60, 1]]]),
        }
        one, shifted = ImageBatch(images[0][None], [(100, 140)]), {"labels": target["labels"] + int("rcnn" in family)}
        if "rcnn" in family:  # every anchor and proposal is sampled, so that no random number matters
            theirs.rpn.fg_bg_sampler.batch_size_per_image = 10_000
            ours.rpn.sampler = lambda matches: torch.where(matches[0] != -2)[0][None]
            theirs.roi_heads.fg_bg_sampler.batch_size_per_image = ours.roi_heads.sampler.count = 100
        torch.testing.assert_close(ours.train()(one, [target]), theirs.train()(images[:1], [target | shifted]))


@pytest.mark.parametrize("family", ["mask_rcnn", "retinanet"])
def test_the_older_names_in_torchvisions_pretrained_files_load(family):
    def older(key):
        key = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", key).replace("rpn.head.conv.0.0.", "rpn.head.conv.")
        key = re.sub(r"mask_head\.(\d)\.0\.", lambda found: f"mask_head.mask_fcn{int(found[1]) + 1}.", key)
        return re.sub(r"_head\.conv\.(\d)\.0\.", lambda found: f"_head.conv.{2 * int(found[1])}.", key)

    state = torchvisions(family).state_dict()
    old = {older(key): value for key, value in state.items()}
    torchvisions(family).load_state_dict(old)  # so these are the names that torchvision knows
    assert old.keys() != state.keys()
    torch.testing.assert_close(ours_from(family, old).state_dict(), ours_from(family, state).state_dict())


def test_the_shape_of_torchvisions_second_version_is_read_off_its_weights():
    theirs = detection.maskrcnn_resnet50_fpn_v2(num_classes=4, min_size=64, image_mean=[0] * 3, image_std=[1] * 3)
    theirs.rpn._post_nms_top_n["testing"] = 3
    shape = {
        "BACKBONE": {"NAME": "resnet50"},
        "ARGS": {"proposals": [3, 3]},
        "CHANNELS_LAST": False,
    }
    ours, image = ours_from("mask_rcnn", theirs.state_dict(), "MODEL", shape), torch.randn(1, 3, 64, 64) / 100
    with torch.no_grad():
        (found,), (expected,) = ours.eval()(ImageBatch(image, [(64, 64)])), theirs.eval()(image)
    assert len(found["boxes"])
    torch.testing.assert_close(found, expected | {"labels": expected["labels"] - 1}, **ROUNDING)


@pytest.mark.parametrize("family", [*FAMILIES, "cascade"])
def test_a_batch_with_no_objects_gives_every_loss_and_every_gradient(blocks, family):
    cfg = blocks(*options(family))
    model, (images, targets) = build_model(cfg).train(), next(Prefetcher(make_data_loader(cfg), "cpu"))
    empty = model(images, [{key: values[:0] for key, values in target.items()} for target in targets])
    sum(empty.values()).backward()
    assert empty.keys() == model(images, targets).keys()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["retinanet", "fcos", "mask_rcnn"])
def test_two_processes_train_where_one_has_no_objects(blocks, family):
    edit_blocks("train", lambda document: document.update(annotations=document["annotations"][:1]))
    both = ("MODEL.KEYPOINT_ON", True) if family == "mask_rcnn" else ()
    train_net("--config", BLOCKS, "--num-procs", 2, *options(family), *both)
    assert list(losses("output/blocks")) == [1, 2, 3, 4, 5]
    assert all(map(math.isfinite, losses("output/blocks").values()))
    assert all(values.isfinite().all() for values in final_weights("output/blocks").values())


@pytest.mark.parametrize("family", [*FAMILIES, "cascade"])
def test_boxes_stay_in_fp32_under_autocast(blocks, family):
    cfg = blocks(*options(family), "MODEL.ARGS.score_threshold", 0)
    model, (images, targets) = build_model(cfg), next(Prefetcher(make_data_loader(cfg), "cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        sum(model.train()(images, targets).values()).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
        boxes = model.eval()(images)[0]["boxes"]
        assert getattr(model, "rpn", model).anchors(*model.features(images))[0].dtype == boxes.dtype == torch.float32
    assert not torch.equal(boxes, boxes.bfloat16().float())


def test_a_detector_learns_and_its_weights_score_the_same_again(blocks):
    # From ten images, AP50 lies anywhere from 76 to 94, by the seed and by the CPU's rounding. From these, over 90.
    write_blocks(Path("many"), (("train", 100), ("val", 30)))
    solver = {"MAX_ITER": 400, "BASE_LR": 0.005, "LR_SCHEDULER": "one_cycle", "CHECKPOINT_PERIOD": 400}
    model = {"NECK": {"ARGS": {"channels": 32}}, "FCOS_HEAD": {"ARGS": {"first_distance": 1.5}}}
    more = ("DATASETS.ROOT", "many", "SOLVER.IMS_PER_BATCH", 4, "TEST.EVAL_PERIOD", 400, "LOG_INTERVAL", 50)
    cfg = blocks("SOLVER", solver, "MODEL", model, *more)
    scores = train(cfg)
    assert scores["bbox/AP50"] > 80
    assert evaluate(cfg) == scores == results("output/blocks/eval")


def test_the_headline_of_a_mask_model_is_its_mask_ap_and_a_keypoint_head_is_reset_for_other_points(blocks):
    assert next(iter(train(blocks(*options("mask_rcnn"), "SOLVER.MAX_ITER", 1)))) == "segm/AP"
    cfg = blocks(*options("keypoint_rcnn"))
    torch.save(construct_model(cfg, THREE).state_dict(), "two_points.pth")
    train(
        blocks(*options("keypoint_rcnn"), "SOLVER.MAX_ITER", 1, "MODEL.WEIGHTS", "two_points.pth", "OUTPUT_DIR", "out")
    )
    assert "The head is reset" in Path("out/log.txt").read_text()
    assert torch.load("out/model_final.pth")["keypoints"] == ["top_left", "top_right", "bottom_left", "bottom_right"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "convnext_atto"},
        {"name": "mobilenetv3_small_050"},
        {"name": "densenet121"},
        {"name": "test_vit", "dynamic_img_size": True},
    ],
    ids=lambda arguments: arguments["name"],
)
def test_timms_backbones_serve_with_no_parameter_left_waiting(blocks, arguments):
    cfg = blocks("MODEL.BACKBONE", {"NAME": "timm", "ARGS": arguments, "FREEZE_AT": 1}, *options("faster_rcnn"))
    model, (images, targets) = copy.deepcopy(build_model(cfg)).train(), next(Prefetcher(make_data_loader(cfg), "cpu"))
    padded, maps = model.features(images)
    assert [padded.shape[-2] // each.shape[-2] for each in maps[:4]] == [4, 8, 16, 32]
    sum(model(images, targets).values()).backward()
    trained = [weight.grad is not None for weight in model.backbone.parameters()]
    assert trained == [weight.requires_grad for weight in model.backbone.parameters()]
    assert not trained[0]
    assert sum(trained) > len(trained) / 2


def test_a_backbone_for_one_size_is_refused_with_the_fix(blocks):
    with pytest.raises(UserError, match="dynamic_img_size"):
        build_model(blocks("MODEL.BACKBONE", {"NAME": "timm", "ARGS": {"name": "vit_tiny_patch16_224"}}))


@pytest.mark.parametrize(
    ("freezing", "frozen"),
    [
        ({"FREEZE_AT": 2}, r"backbone\.(conv1|bn1|layer1)\."),
        ({"FROZEN_BN": True}, r"backbone\.(.*\.)?(bn\d|downsample\.1)\."),
    ],
)
def test_what_is_frozen_does_not_change_and_the_rest_does(blocks, freezing, frozen):
    cfg = blocks("MODEL.BACKBONE", {"NAME": "resnet18", **freezing}, "SOLVER.MAX_ITER", 2, "TEST.EVAL_PERIOD", 1)
    before = build_model(cfg).state_dict()
    train(cfg)
    after = {name: values for name, values in final_weights("output/blocks").items() if name.startswith("backbone.")}
    assert {name for name in after if torch.equal(after[name], before[name])} == set(
        filter(re.compile(frozen).match, after)
    )


def test_a_neck_and_a_head_of_ones_own_are_chosen_in_the_config(blocks):
    @NECKS.register("of_one_width")
    class Laterals(nn.ModuleList):
        def __init__(self, in_channels, width: int):
            super().__init__(nn.Conv2d(channels, width, 1) for channels in in_channels)
            self.out_channels = width

        def forward(self, maps):
            return [layer(each) for layer, each in zip(self, maps, strict=True)]

    @HEADS.register("pooled_linear")
    class PooledLinear(nn.Linear):
        def __init__(self, in_channels, num_outputs):
            super().__init__(in_channels, 5 * num_outputs)

        def forward(self, pooled):
            return super().forward(pooled.mean((2, 3))).tensor_split([self.out_features // 5], dim=1)

    parts = ("MODEL.NECK", "{NAME: of_one_width, ARGS: {width: 6}}", "MODEL.ROI_BOX_HEAD", "pooled_linear")
    train(blocks(*options("faster_rcnn"), *parts, "MODEL.ARGS.strides", "[8, 16]"))
    assert final_weights("output/blocks")["roi_heads.box.head.weight"].shape == (20, 6)
    assert metrics("output/blocks")[-1]["loss_classifier"] > 0


def test_a_set_of_backgrounds_joins_keypoint_training(blocks):
    edit_blocks("val", lambda document: document.update(annotations=[], categories=[{"id": 1, "name": "red"}]))
    sets = [{"NAME": "detection", "ARGS": {"split": split}} for split in ("val", "train")]
    cfg = blocks(*options("keypoint_rcnn"), "DATASETS", {"TRAIN": sets, "TEST": []}, "SOLVER.MAX_ITER", 9)
    assert {target["keypoints"].shape[1:] for _, targets in make_data_loader(cfg) for target in targets} == {(4, 3)}
    with pytest.raises(UserError, match="nothing to train on"):
        make_data_loader(blocks("DATASETS.TRAIN", [sets[0]] * 2))


@pytest.mark.parametrize("distance", [0, 4])
def test_an_untrained_fcos_head_starts_from_its_first_distance(blocks, distance):
    cfg = blocks("MODEL.NECK.ARGS.channels", 32, "MODEL.FCOS_HEAD.ARGS.first_distance", distance)
    head = build_model(cfg).head
    assert head([torch.randn(1, 32, 8, 8)])["bbox_regression"].mean().item() == pytest.approx(distance, abs=0.25)


def test_fcos_without_centerness_has_torchvisions_boxes_and_scores_by_class_alone(blocks):
    usual, model = (build_model(blocks("MODEL.FCOS_HEAD.ARGS.centerness", each)) for each in (True, False))
    skipped = model.load_state_dict(usual.state_dict(), strict=False)
    assert not skipped.missing_keys
    assert {key.split(".")[-2] for key in skipped.unexpected_keys} == {"bbox_ctrness"}
    maps = [torch.randn(2, model.channels, 3, 5), torch.randn(2, model.channels, 2, 3)]
    expected, outputs = usual.head(maps), model.head(maps)
    torch.testing.assert_close(outputs["bbox_regression"], expected["bbox_regression"])
    torch.testing.assert_close(model.scores(outputs), expected["cls_logits"].sigmoid())


@pytest.mark.parametrize(("drops_empty_first", "kept"), [(True, False), (False, True)])
def test_a_sliver_of_a_proposal_is_dropped_as_in_torchvision_or_kept_as_in_detectron2(blocks, drops_empty_first, kept):
    model = build_model(blocks("MODEL.NAME", "faster_rcnn", "MODEL.ARGS.drops_empty_first", drops_empty_first))
    sliver = torch.tensor([[-9.0, 0, 3e-4, 20]])
    (found,) = model.rpn._propose([sliver], [torch.zeros(1, 1)], [torch.zeros(1, 1, 4)], [(32, 32)])
    assert bool(found.any()) == kept
