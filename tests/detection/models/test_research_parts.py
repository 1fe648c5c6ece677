"""The parts that papers change, used through framework.detection's public names."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision import ops

import framework as vr
from framework import detection as vd
from framework.eval_only import evaluate
from tests.block_files import CLASSES
from tests.detection.models.test_detector_parts import gradients, model_and_batch
from tests.detection.models.test_detectors import options
from tests.runs import REPOSITORY, config, final_weights, metrics

PAGE = (REPOSITORY / "docs/extending/detectors.md").read_text(encoding="utf-8")
EXAMPLES = {file: code for code, file in re.findall(r"^```\w+\n(# (\S+)\n.*?)^```$", PAGE, re.M | re.S)}
FURTHER_LOSSES = {"tightness": "loss_tightness", "sparse": "loss_maps"}


@pytest.mark.parametrize("name", [Path(file).stem for file in EXAMPLES if file.endswith(".yaml")])
def test_an_example_of_the_manual_trains_and_predicts(blocks, name):
    Path("projects", name).mkdir(parents=True)
    for file in (each for each in EXAMPLES if Path(each).parent.name == name):
        Path(file).write_text(EXAMPLES[file])
    plugin = REPOSITORY / "tests/blocks_plugin.py"
    small = {"BACKBONE": {"NAME": "tiny_stages", "WEIGHTS": "", "FREEZE_AT": 0}, "DEVICE": "cpu"}
    brief = ("DATASETS.ROOT", "blocks", "DATALOADER.NUM_WORKERS", 0, "DATASETS.TEST", [], "SOLVER.MAX_ITER", 1)
    sizes = {"MIN_SIZE_TRAIN": 64, "MIN_SIZE_TEST": 64}
    cfg = config(f"projects/{name}/{name}.yaml", "PLUGINS", plugin, "MODEL", small, "INPUT", sizes, *brief)
    vr.train(cfg)
    assert 0 < metrics(f"output/{name}")[0][FURTHER_LOSSES.get(name, "total_loss")] < 100
    model = vr.Predictor(f"output/{name}/model_final.pth", cfg.PLUGINS).model
    (found,) = model(vr.ImageBatch(torch.randn(1, 3, 64, 64), [(64, 64)]))
    assert found.keys() - {"boxes", "scores", "labels"} == {name} & {"tightness"}


def test_the_manual_has_every_public_name():
    assert set(vd.__all__) - {"NECKS", "HEADS"} <= set(re.findall(r"`(\w+)[`(]", PAGE))
    assert all(getattr(vd, name) is not None for name in vd.__all__)


@pytest.mark.parametrize(
    "change", [lambda maps: maps[::-1], lambda maps: [functional.interpolate(each, scale_factor=2) for each in maps]]
)
@pytest.mark.parametrize("family", ["fcos", "faster_rcnn"])
def test_a_neck_with_other_strides_is_refused_at_the_first_step(blocks, family, change):
    @vd.NECKS.register("misplaced")
    class Misplaced(vd.NECKS.get("fpn")):
        def forward(self, maps):
            return change(super().forward(maps))

    with pytest.raises(vr.UserError, match=r"Misplaced gives maps .* map 0 does not have the stride"):
        vr.train(blocks(*options(family), "MODEL.NECK.NAME", "misplaced"))


@pytest.mark.parametrize(("family", "key"), [("fcos", "FCOS"), ("retinanet", "RETINANET"), ("cascade", "ROI")])
def test_a_classification_loss_gets_the_classes_counts_and_resumes_with_its_state(blocks, family, key):
    seen = []

    @vd.CLASS_LOSSES.register("counting")
    class Counting(nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.register_buffer("met", torch.ones(num_classes))

        def forward(self, logits, targets, class_counts):
            seen.append(class_counts.tolist())
            self.met += targets[:, -len(self.met) :].sum(0)
            return (logits - targets).square().sum(1) / self.met.sum()

    keys = (*options(family), f"MODEL.{key}_CLASS_LOSS", "counting", "DATASETS.TEST", [])
    for folder, steps in (("whole", 3), ("parts", 2), ("parts", 3)):
        vr.train(blocks(*keys, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", steps))
    model, images, targets = model_and_batch(blocks(*keys))
    model(images, targets)
    records = json.loads(Path("blocks/annotations/instances_train.json").read_text())["annotations"]
    counts = Counter(record["category_id"] for record in records)
    assert set(map(tuple, seen)) == {tuple(counts[number] for number in CLASSES.values())}
    torch.testing.assert_close(final_weights("parts"), final_weights("whole"), rtol=0, atol=0)
    assert any(name.endswith(".met") and values.sum() > 3 for name, values in final_weights("whole").items())


def test_an_rcnn_with_the_focal_loss_scores_by_a_sigmoid(blocks):
    model, images, _ = model_and_batch(blocks(*options("faster_rcnn"), "MODEL.ROI_CLASS_LOSS", "focal"))
    last = model.roi_heads.box.head.predictor.cls_score
    nn.init.zeros_(last.weight)
    nn.init.ones_(last.bias)
    assert model.eval()(images)[0]["scores"].unique().tolist() == [pytest.approx(1 / (1 + torch.e**-1))]


def test_a_classification_loss_that_reduces_or_needs_a_background_is_refused(blocks):
    vd.CLASS_LOSSES.register("reduced")(lambda logits, targets: logits.sum())
    with pytest.raises(vr.UserError, match=r"a value for each of its .* rows"):
        vr.train(blocks("MODEL.FCOS_CLASS_LOSS", "reduced"))
    with pytest.raises(vr.UserError, match=r"is for MODEL.ROI_CLASS_LOSS"):
        vr.build_model(blocks("MODEL.FCOS_CLASS_LOSS", "cross_entropy"))


def test_a_matcher_sees_the_predictions_and_its_soft_targets_give_the_formulas_losses(blocks, monkeypatch):
    calls = []

    @vd.MATCHERS.register("aligned")
    def aligned(boxes, objects, level_sizes, context):
        matches = vd.MATCHERS.get("iou")(boxes, objects, level_sizes, 0.4, 0.3)
        calls.append((matches, context))
        return vd.Assignment(matches, torch.full(matches.shape, 0.7), boxes[..., 0].abs() / 10)

    monkeypatch.setattr("framework.detection.models.parts.ground_truth._PAIRS_ON_CPU", 1)  # a call for each image
    model, images, targets = model_and_batch(blocks("MODEL.NAME", "retinanet", "MODEL.RETINANET_MATCHER", "aligned"))
    losses, maps = model(images, targets, return_maps=True)
    outputs, anchors = model.head(maps), torch.cat(model.anchors(model.features(images)[0], maps))
    classes = boxes = total = 0
    for image, (((matches,), context), target) in enumerate(zip(calls, targets, strict=True)):
        logits, deltas = outputs["cls_logits"][image], outputs["bbox_regression"][image]
        torch.testing.assert_close(context.predicted_scores[0], logits.sigmoid())
        torch.testing.assert_close(context.predicted_boxes[0], model.coder.decode(deltas, anchors))
        assert context.labels[context.is_real].tolist() == target["labels"].tolist()
        assert not context.predicted_boxes.requires_grad
        rows, wanted = torch.where(matches >= 0)[0], torch.zeros_like(logits)
        wanted[rows, target["labels"][matches[rows]]] = 0.7
        classes += ops.sigmoid_focal_loss(logits, wanted)[matches != -2].sum()
        errors = (deltas[rows] - model.coder.encode(target["boxes"][matches[rows]], anchors[rows])).abs().sum(1)
        weights = anchors[rows, 0].abs() / 10
        boxes, total = boxes + errors @ weights, total + weights.sum()
    assert total > 1
    torch.testing.assert_close(losses, {"classification": classes / total, "bbox_regression": boxes / total})


def test_an_rpns_matcher_sees_its_objectness_and_the_second_stages_cannot(blocks):
    shapes = []

    @vd.MATCHERS.register("looking")
    def looking(boxes, objects, level_sizes, context):
        shapes.append((context.predicted_scores.shape == (*boxes.shape[:2], 1), int(context.labels.max())))
        return vd.MATCHERS.get("iou")(boxes, objects, level_sizes, 0.7, 0.3, True)

    plain = gradients(*model_and_batch(blocks(*options("faster_rcnn"))))
    own = gradients(*model_and_batch(blocks(*options("faster_rcnn"), "MODEL.RPN_MATCHER", "looking")))
    torch.testing.assert_close(own, plain)
    assert shapes == [(True, 0)]
    with pytest.raises(vr.UserError, match="ROI_MATCHER cannot take a `context`"):
        vr.build_model(blocks(*options("faster_rcnn"), "MODEL.ROI_MATCHER", "looking"))


@pytest.mark.parametrize("family", ["fcos", "mask_rcnn"])
def test_the_maps_are_the_necks_and_take_a_gradient(blocks, family):
    (model, images, targets), seen = model_and_batch(blocks(*options(family))), []
    model.neck.register_forward_hook(lambda *given: seen.append(given[2]))
    losses, maps = model(images, targets, return_maps=True)
    assert all(ours is theirs and ours.requires_grad for ours, theirs in zip(maps, seen[0], strict=True))
    assert [each.shape[1] for each in maps] == [model.channels] * len(model.strides)
    assert losses.keys() == model(images, targets).keys()
    detections, _ = model.eval()(images, return_maps=True)
    torch.testing.assert_close(detections, model(images))


def register_widths():
    @vd.ROI_BRANCHES.register("widths")
    class Widths(vd.RoiBranch):
        pooled_size = 3

        def __init__(self, in_channels, field="boxes"):
            super().__init__()
            self.field, self.scale = field, nn.Parameter(torch.ones(in_channels))

        def losses(self, features, regions):
            assert features.shape[1:] == (len(self.scale), 3, 3)
            self.regions = regions
            return {"loss_widths": regions.matched(self.field) * self.scale[0]}

        def predict(self, features, detections):
            return {"widths": detections["boxes"][:, 2] - detections["boxes"][:, 0]}


def test_a_branch_gets_its_regions_fields_and_adds_a_row_to_each_detection(blocks):
    register_widths()
    listed = [{"NAME": "widths", "ARGS": {"field": "width"}}]
    model, images, targets = model_and_batch(blocks(*options("mask_rcnn"), "MODEL.ROI_BRANCHES", listed))
    with pytest.raises(vr.UserError, match="needs `width` in each target"):
        model(images, targets)
    targets = [each | {"width": (each["boxes"][:, 2] - each["boxes"][:, 0]).tolist()} for each in targets]
    loss, regions = model(images, targets)["loss_widths"], model.roi_heads.branches[0].regions
    widths = [targets[image]["width"][match] for image, match in zip(regions.images, regions.matches, strict=True)]
    assert regions.is_foreground.all()
    assert loss.item() == pytest.approx(sum(widths) / len(widths))
    assert model(images, [{key: each[:0] for key, each in target.items()} for target in targets])["loss_widths"] == 0
    for found in model.eval()(images):
        assert len(found["masks"]) == len(found["boxes"]) > 0
        torch.testing.assert_close(found["widths"], found["boxes"][:, 2] - found["boxes"][:, 0])


def test_a_runs_weights_bring_their_branches_to_an_evaluation(blocks):
    register_widths()
    scores = vr.train(blocks(*options("faster_rcnn"), "MODEL.ROI_BRANCHES", ["widths"], "SOLVER.MAX_ITER", 1))
    assert final_weights("output/blocks")["roi_heads.branches.0.scale"][0] < 1
    assert evaluate(blocks("MODEL.WEIGHTS", "output/blocks/model_final.pth", "OUTPUT_DIR", "again")) == scores


def test_a_subclass_of_the_mask_branch_takes_its_place(blocks):
    @vd.ROI_BRANCHES.register("doubled")
    class Doubled(vd.ROI_BRANCHES.get("mask")):
        def losses(self, features, regions):
            return {name: 2 * loss for name, loss in super().losses(features, regions).items()}

    plain, images, targets = model_and_batch(blocks(*options("mask_rcnn")))
    own = vr.build_model(blocks(*options("mask_rcnn"), "MODEL.ROI_BRANCHES", ["doubled"])).train()
    own.load_state_dict(plain.state_dict())
    name = "roi_heads.mask.head.predictor.mask_fcn_logits.bias"
    torch.testing.assert_close(gradients(own, images, targets)[name], 2 * gradients(plain, images, targets)[name])
    with pytest.raises(vr.UserError, match=r"needs MODEL.MASK_ON true"):
        vr.build_model(blocks(*options("faster_rcnn"), "MODEL.ROI_BRANCHES", ["doubled"]))


def test_padding_among_the_regions_changes_no_loss(blocks, monkeypatch):
    register_widths()
    more = ("MODEL.ARGS.regions_per_image", 64, "MODEL.ROI_BRANCHES", ["widths"])
    model, images, targets = model_and_batch(blocks(*options("faster_rcnn"), *more))
    dropped = gradients(model, images, targets)
    monkeypatch.setattr(
        vd.Regions,
        "select",
        lambda self, kept: vd.Regions(self.boxes, self.images, self.matches.where(kept, vd.IGNORED), self.truth),
    )
    torch.testing.assert_close(gradients(model, images, targets), dropped)
    assert len(model.roi_heads.branches[0].regions.boxes) == 2 * 64


def test_boxes_of_five_numbers_pass_through_a_one_stage_detector(blocks):
    class Shifts:
        num_deltas = 5

        def encode(self, boxes, references):
            return boxes - functional.pad(references, (0, 1))

        def decode(self, deltas, references):
            return deltas + functional.pad(references, (0, 1))

    class Head(nn.Linear):
        def forward(self, maps):
            outputs = super().forward(torch.cat([each.flatten(2).mT for each in maps], 1))
            return {"cls_logits": outputs[..., 5:], "bbox_regression": outputs[..., :5]}

    @vr.MODELS.register("turned", task="detection")
    class Turned(vd.OneStage):
        def __init__(self, backbone, num_classes, make_neck, make_anchors):
            pyramid = vd.Pyramid(backbone, make_neck, [16])
            super().__init__(
                pyramid,
                num_classes=num_classes,
                head=Head(pyramid.channels, 5 + num_classes),
                anchors=make_anchors(strides=[16], sizes=[[16]], aspect_ratios=[1]),
                matcher=lambda boxes, objects, sizes: vd.MATCHERS.get("center")(boxes, objects[..., :4], sizes),
                coder=Shifts(),
                box_loss=lambda predicted, target: (predicted.boxes - target.boxes)[:, 4].abs(),
                detection_filter=vd.DetectionFilter(0, 0.5, 5),
            )

        def ground_truth(self, targets):
            return vd.GroundTruth(
                [{**each, "boxes": functional.pad(each["boxes"], (0, 1), value=7)} for each in targets]
            )

        def select(self, boxes, scores, labels, size):
            return {"boxes": boxes[:, :4], "angles": boxes[:, 4], "scores": scores, "labels": labels}

    model, images, targets = model_and_batch(blocks("MODEL.NAME", "turned"))
    nn.init.zeros_(model.head.weight)
    nn.init.constant_(model.head.bias, 2)
    assert model(images, targets)["bbox_regression"] == 7 - 2
    assert model.eval()(images)[0]["angles"].unique().tolist() == [2]
