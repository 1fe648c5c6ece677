"""MODEL.STATIC_SHAPES: the padding, when a run gets it, and what torch.compile makes of it."""

from pathlib import Path

import pytest
import torch
import yaml
from torch._dynamo.testing import CompileCounterWithBackend

from framework import BOX_LOSSES, HEADS, STEPS, Prefetcher, UserError, build_model, make_data_loader, train
from framework.detection import GroundTruth
from framework.detection.data.padding import PaddedSides, pad_targets
from tests.detection.models.test_detectors import options
from tests.runs import BLOCKS, final_weights, losses, train_net

STATIC, COMPILED = ("MODEL.STATIC_SHAPES", True), ("MODEL.COMPILE", True)
POLYGONS = ("MODEL.ROI_STAGE.ARGS.mask_targets", "polygons")
WITHOUT_CODE_GENERATION = """
import torch

compile_ = torch.compile
torch.compile = lambda model, mode, **more: compile_(model, backend="eager", fullgraph=True, **more)
"""
ONE_SHAPE = ("INPUT", {"MIN_SIZE_TRAIN": 64, "MAX_SIZE_TRAIN": 64})  # the images differ, and all fit 64 × 64
SHORT = ("DATASETS.TEST", [], "SOLVER.MAX_ITER", 1)


def first_batch(cfg):
    return next(Prefetcher(make_data_loader(cfg), "cpu"))


def losses_and_gradients(model, images, targets):
    state = {name: values.clone() for name, values in model.state_dict().items()}
    model.zero_grad()
    named = model(images, targets)
    sum(named.values()).backward()
    model.load_state_dict(state)
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return named, {name: each.clone() for name, each in gradients.items() if each is not None and each.any()}


def stored_value(folder="output/blocks"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())["MODEL"]["STATIC_SHAPES"]


@pytest.fixture
def same_samples(monkeypatch):
    """Makes a box's random number depend on its index alone, and not on how many rows pad its image."""

    def by_index(shape, device):
        return (torch.arange(shape[1], device=device) * 0.618034).frac().expand(shape)

    return lambda: monkeypatch.setattr(torch, "rand", by_index)


@pytest.fixture
def backend(monkeypatch):
    """Has torch.compile refuse graph breaks, count its graphs, and generate no code."""
    counter, compile_ = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, mode, **more: compile_(model, backend=counter, fullgraph=True, **more)
    )
    with torch._dynamo.config.patch(recompile_limit=1):  # which a run with static shapes has to raise
        yield counter
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("fcos", ()),
        ("retinanet", ("MODEL.ARGS.loss_momentum", 0.9)),
        ("mask_rcnn", ("MODEL.ROI_BOX_LOSS", "giou", "INPUT.TRAIN_TRANSFORMS", ["resize_short_side", "copy_paste"])),
        ("mask_rcnn", POLYGONS),
        ("keypoint_rcnn", ()),
        ("cascade", ()),
    ],
)
def test_padding_changes_no_loss_and_no_gradient(blocks, same_samples, family, keys):
    settings = (*options(family), *keys, "SOLVER.IMS_PER_BATCH", 10)  # two of the images have no objects
    model, (_, plain) = build_model(blocks(*settings)).train(), first_batch(blocks(*settings))
    images, padded = first_batch(blocks(*settings, *STATIC))
    assert {len(target["boxes"]) for target in padded} == {128}
    same_samples()
    empty = [number for number, target in enumerate(plain) if not len(target["boxes"])][:1]
    for rows in (list(range(10)), empty * 2):
        own = images._replace(tensors=images.tensors[rows], sizes=[images.sizes[row] for row in rows])
        expected, found = (losses_and_gradients(model, own, [each[row] for row in rows]) for each in (plain, padded))
        assert all(expected[0].values()) == (len(rows) == 10)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_crowded_image_takes_the_next_size_and_keeps_every_object():
    def target(count):
        masks = torch.arange(count)[:, None, None] % 23 == torch.arange(20).view(4, 5)
        fields = {"depth": [0.5] * count, "names": ["a"] * count, "masks": masks.byte()}
        return {"boxes": torch.rand(count, 4), "labels": torch.arange(count), **fields}

    targets = [target(129), target(0)]
    padded = pad_targets(targets, [(4, 5), (4, 5)], (8, 8), ["depth", "names"])
    truth = GroundTruth(padded)
    assert truth.is_static
    assert truth.boxes.shape == (2, 256, 4)
    assert truth.is_real.sum(1).tolist() == [129, 0]
    assert torch.equal(truth.boxes[truth.is_real], targets[0]["boxes"])
    assert truth.padded("depth").sum(1).tolist() == [64.5, 0]
    assert padded[0]["names"] == targets[0]["names"]
    unpacked = torch.stack([padded[0]["packed_masks"][row // 8, :4, :5] >> row % 8 & 1 for row in range(129)])
    assert torch.equal(unpacked, targets[0]["masks"])
    assert padded[0]["has_mask"].tolist() == [row < 129 and row % 23 < 20 for row in range(256)]


@pytest.mark.parametrize(
    ("last", "sides"),
    [
        ("resize_short_side", {32: 64, 333: 416, 640: 800, 800: 800, 801: 1088, 1089: 1344, 1333: 1344, 1400: 1792}),
        ("resize", {640: 640, 650: 672}),
        ("crop", {512: 512, 513: 640, 1000: 1024, 1025: 1280}),
    ],
)
def test_images_are_padded_to_the_few_sides_that_suit_their_transforms(last, sides):
    transforms = [{"NAME": name, "ARGS": {}} for name in ("resize", last, "flip")]
    padded_size = PaddedSides.for_transforms(transforms, [640, 800], 1333, 32)
    assert {side: padded_size([(side, 1), (1, side)]) for side in sides} == {k: (v, v) for k, v in sides.items()}


def test_a_micro_batch_has_the_shapes_and_strides_of_a_batch_of_its_images(blocks):
    cfg = blocks(*options("mask_rcnn"), *STATIC, "SOLVER.IMS_PER_BATCH", 10)
    loader = make_data_loader(cfg)
    whole, task = next(Prefetcher(loader, "cpu")), loader.dataset.task
    images, (target,) = task.split(*whole, slice(1))
    assert images.tensors.shape[2:] == target["packed_masks"].shape[1:] == task.padded_size(images.sizes)
    assert images.tensors.shape[2:] != whole.images.tensors.shape[2:]
    assert images.tensors.is_contiguous(memory_format=torch.channels_last)


def test_anchors_are_made_once_for_a_size(blocks):
    model = build_model(blocks()).train()
    images = first_batch(blocks()).images
    first, again = (model.anchors(*model.features(images)) for _ in range(2))
    with torch.no_grad():
        fresh = model.anchors(*model.features(images))
    assert all(a is b is not c and torch.equal(a, c) for a, b, c in zip(first, again, fresh, strict=True))


@pytest.fixture
def released_parts():
    """Parts as a program for an earlier release could have written them."""

    @BOX_LOSSES.register("summed")
    def summed(predicted, target):
        return (predicted.deltas - target.deltas).abs().sum()

    @BOX_LOSSES.register("relative")
    def relative(predicted, target):
        errors = (predicted.deltas - target.deltas).abs()
        return errors / errors.mean().detach()

    @HEADS.register("own_losses")
    def own_losses(in_channels, num_outputs):
        head = HEADS.get("fcos_towers")(in_channels, num_outputs, convs=1)
        head.compute_loss = lambda targets, outputs, anchors, matches: {"loss": outputs["cls_logits"].mean()}
        return head

    @STEPS.register("own_step")
    def own_step(model, batch):
        return model(*batch)


@pytest.mark.parametrize(
    ("keys", "reason", "is_refused"),
    [
        (("MODEL.FCOS_HEAD", "own_losses"), "compute_loss", True),
        (("MODEL.FCOS_BOX_LOSS", "summed"), "a box loss", True),
        ((*options("faster_rcnn"), "MODEL.RPN_BOX_LOSS", "relative"), "a box loss", True),
        ((*options("mask_rcnn"), "MODEL.ROI_MASK_HEAD.ARGS.norm", "batch"), "BatchNorm", True),
        (("MODEL.NAME", "hf_detector"), "'hf_detector' does not take padded targets", True),
        (options("cascade"), "CascadeStage", False),
        (options("keypoint_rcnn"), "keypoint head", False),
        (("SOLVER.STEP", "own_step"), "'own_step'", False),
    ],
)
def test_null_is_false_where_a_part_needs_that_and_the_log_says_why(
    blocks, released_parts, caplog, keys, reason, is_refused
):
    cfg = blocks(*keys, *COMPILED, "MODEL.PIXEL_STD", [50, 50, 50])
    with caplog.at_level("INFO"):
        _, targets = first_batch(cfg)
    assert (cfg.MODEL.STATIC_SHAPES, "is_padding" in targets[0]) == (False, False)
    assert reason in next(line for line in caplog.messages if line.startswith("MODEL.STATIC_SHAPES is false"))
    if is_refused:
        with pytest.raises(UserError, match=f"cannot be true, since .*{reason}"):
            make_data_loader(blocks(*keys, *STATIC, "MODEL.PIXEL_STD", [50, 50, 50]))


@pytest.mark.parametrize("at_first", [True, False])
def test_it_follows_compile_at_the_first_start_and_stays(blocks, monkeypatch, at_first):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    train(blocks(*SHORT, "MODEL.COMPILE", at_first))
    assert stored_value() is at_first
    later = (*SHORT, "SOLVER.MAX_ITER", 2, "MODEL.COMPILE", not at_first)
    assert ("is_padding" in first_batch(blocks(*later)).targets[0]) is at_first
    with pytest.raises(UserError, match=f"MODEL.STATIC_SHAPES was {at_first}"):
        train(blocks(*later, "MODEL.STATIC_SHAPES", not at_first))
    train(blocks(*later))
    assert stored_value() is at_first


def test_a_run_from_before_the_key_resumes_without_static_shapes(blocks, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    train(blocks(*SHORT, *COMPILED, "MODEL.STATIC_SHAPES", False))
    (file,) = Path("output/blocks/checkpoints").glob("*.pth")
    checkpoint = torch.load(file)
    del checkpoint["config"]["MODEL"]["STATIC_SHAPES"]
    torch.save(checkpoint, file)
    train(blocks(*SHORT, *COMPILED, "SOLVER.MAX_ITER", 2))
    assert stored_value() is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"), [("retinanet", ("MODEL.ARGS.loss_momentum", 0.9)), ("mask_rcnn", POLYGONS)]
)
def test_a_detector_compiles_as_one_graph_whatever_its_images_hold(blocks, backend, family, keys):
    settings = (*options(family), *keys, "DATASETS.TEST", [], *ONE_SHAPE)
    train(blocks(*settings, *COMPILED))
    train(blocks(*settings, *STATIC, "OUTPUT_DIR", "eager"))
    assert backend.frame_count == 1
    assert losses("output/blocks") == pytest.approx(losses("eager"), rel=1e-4)


@pytest.mark.slow
def test_reduce_overhead_has_a_graph_for_each_shape_and_resumes_exactly_with_accumulation_and_hooks(blocks, backend):
    sizes = {"MIN_SIZE_TRAIN": 64, "MAX_SIZE_TRAIN": 96}
    settings = ("MODEL.COMPILE", "reduce-overhead", "DATASETS.TEST", [], "HOOKS", "moving_average", "INPUT", sizes)
    settings += ("SOLVER", {"IMS_PER_BATCH": 2, "MICRO_BATCH": 1, "LR_SCHEDULER": "constant"})
    train(blocks(*settings, "OUTPUT_DIR", "whole"))
    assert backend.frame_count == 2  # upright and wide
    train(blocks(*settings, "SOLVER.MAX_ITER", 2))
    train(blocks(*settings))
    torch.testing.assert_close(final_weights("output/blocks"), final_weights("whole"), atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_that_accumulate_learn_the_same_compiled_as_uncompiled(blocks):
    Path("backend.py").write_text(WITHOUT_CODE_GENERATION)
    solver = {"IMS_PER_BATCH": 8, "MICRO_BATCH": 2, "OPTIMIZER": "sgd", "BASE_LR": 0.01, "MAX_ITER": 1}
    command = ("--config", BLOCKS, "--num-procs", 2, *options("mask_rcnn"), *SHORT, *ONE_SHAPE, "SOLVER", solver)
    plugins = [str(BLOCKS.with_name("blocks_plugin.py")), "backend.py"]
    printed = train_net(*command, "PLUGINS", plugins, "MODEL.COMPILE", "reduce-overhead")
    train_net(*command, *STATIC, "OUTPUT_DIR", "eager")
    assert "MODEL.STATIC_SHAPES is true" in printed
    torch.testing.assert_close(final_weights("output/blocks"), final_weights("eager"), atol=1e-6, rtol=0)
