"""Whole runs on GPUs. The kinds of model, the numbers of devices and the features meet in pairs."""

import math
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.reliability.kills import differences
from framework import train
from framework.eval_only import evaluate
from tests.detection.models.test_detectors import options
from tests.gpus import EXACT, ON_GPU, train_on_gpus
from tests.runs import (
    BLOCKS,
    STACKED,
    assert_equals_one_process,
    config,
    final_weights,
    losses,
    results,
    sabotage,
)

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("quick_pooling")]

FSDP, NCCL = ("DISTRIBUTED.STRATEGY", "fsdp"), ("DISTRIBUTED.BACKEND", "nccl")
SYNC_BN = ("MODEL.ARGS.norm", True, "MODEL.SYNC_BN", True)
EMA = ("HOOKS", "moving_average")


@pytest.mark.parametrize(
    ("count", "settings"),
    [(1, EMA), (2, (*NCCL, "SOLVER.MICRO_BATCH", 1)), (3, ()), (3, (*SYNC_BN, *EMA))],
    ids=["1-ema", "2-nccl-accumulated", "3", "3-sync_bn-ema"],
)
def test_a_classifier_gets_the_weights_that_it_gets_on_the_cpu(count, settings):
    train_on_gpus(count, "--config", STACKED, *EXACT, *settings)
    assert_equals_one_process(config(STACKED, *settings, "OUTPUT_DIR", "one"))


@pytest.mark.parametrize("backend", ["auto", "nccl"])
def test_a_sharded_run_resumes_on_more_gpus_and_gets_those_weights_too(backend):
    command = ("--config", STACKED, *EXACT, *FSDP, *SYNC_BN, *EMA, "DISTRIBUTED.BACKEND", backend)
    train_on_gpus(2, *command, "SOLVER.MAX_ITER", 10)
    assert "Resuming at step 10" in train_on_gpus(3, *command)
    assert_equals_one_process(config(STACKED, *SYNC_BN, *EMA, "OUTPUT_DIR", "one"))


def test_three_gpus_resume_bit_for_bit_after_a_signal_to_one():
    noisy = ("MODEL.ARGS", "{norm: true, dropout: 0.3}", "SOLVER", "{IMS_PER_BATCH: 7, MAX_ITER: 8, PRECISION: auto}")
    hooks = ("HOOKS", ["moving_average", sabotage("terminate", step=4, rank=2, marker="sent")[1]])
    command = ("--config", STACKED, "DETERMINISTIC", True, *noisy, *hooks)
    train_on_gpus(3, *command, status=143)
    assert "Resuming at step 5" in train_on_gpus(3, *command)
    train_on_gpus(3, *command, "OUTPUT_DIR", "undisturbed")
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("faster_rcnn", "fp16"),
        ("mask_rcnn", "bf16"),
        ("keypoint_rcnn", "fp32"),
        ("retinanet", "bf16"),
        ("fcos", "fp16"),
    ],
)
def test_a_detector_trains_and_its_weights_score_the_same_again(blocks, family, precision):
    cfg = blocks(*options(family), *ON_GPU, "SOLVER.PRECISION", precision)
    scores = train(cfg)
    assert all(map(math.isfinite, losses("output/blocks").values()))
    assert evaluate(cfg) == pytest.approx(scores, abs=0.01)


@pytest.mark.parametrize("family", ["retinanet", "fcos"])
def test_a_one_stage_detectors_first_loss_is_that_of_the_cpu(blocks, family):
    for device in ("cpu", "cuda"):
        train(blocks(*options(family), *EXACT, "MODEL.DEVICE", device, "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", device))
    assert losses("cuda") == pytest.approx(losses("cpu"), rel=1e-4)


@pytest.mark.parametrize(
    ("count", "family", "settings"),
    [(2, "mask_rcnn", (*FSDP, *EMA)), (3, "fcos", ("MODEL.SYNC_BN", True)), (3, "keypoint_rcnn", NCCL)],
    ids=["2-mask_rcnn-fsdp-ema", "3-fcos-sync_bn", "3-keypoint_rcnn-nccl"],
)
def test_a_detector_trains_on_several_gpus_and_one_scores_it_the_same(blocks, count, family, settings):
    common = (*options(family), *EXACT, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 3)
    train_on_gpus(count, "--config", BLOCKS, *common, *settings)
    assert all(map(math.isfinite, losses("output/blocks").values()))
    assert evaluate(blocks(*common, *ON_GPU)) == pytest.approx(results("output/blocks"), abs=0.01)


def test_three_gpus_evaluate_what_the_cpu_trained():
    settings = ("TEST.EVALUATORS", "[accuracy, tally]", "TEST.IMS_PER_BATCH", 12)
    scores = train(config(STACKED, *settings))
    train_on_gpus(3, "--config", STACKED, "--eval-only", *EXACT, *settings)
    assert results("output/toy/eval") == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("family", ["mask_rcnn", "keypoint_rcnn"])
def test_a_deterministic_rcnn_resumes_bit_for_bit_without_torchvisions_python_roi_align(blocks, monkeypatch, family):
    monkeypatch.delattr(sys.modules["torchvision.ops.roi_align"], "_roi_align")
    settings = (*options(family), *ON_GPU, "DETERMINISTIC", True, "SOLVER.PRECISION", "auto")
    for folder, steps in (("resumed", 2), ("resumed", 4), ("whole", 4)):
        train(blocks(*settings, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", steps))
    torch.testing.assert_close(final_weights("resumed"), final_weights("whole"), rtol=0, atol=0)
