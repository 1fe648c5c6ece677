"""The choice of kernels for a GPU, which can be seen without one."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.backends import cuda, cudnn

from framework import train
from framework.solver.cudnn import configure_kernels
from tests.runs import config, final_weights, losses

GPU = torch.device("cuda")


def precisions():
    return cudnn.conv.fp32_precision, cuda.matmul.fp32_precision


@pytest.mark.parametrize(
    ("recipe", "overrides", "autotunes"),
    [
        ("coco_r18", (), True),
        ("coco_r18", ("DETERMINISTIC", True), False),
        ("fcos_r50_fpn_1x", (), False),
        ("fcos_r18_small", (), False),  # one short side, but any long one
        ("fcos_r50_fpn_1x", ("INPUT.TRAIN_TRANSFORMS", "[large_scale_jitter, flip, color_jitter]"), True),
        ("fcos_r50_fpn_1x", ("INPUT.TRAIN_TRANSFORMS", "[resize, crop]"), False),
        ("mask_rcnn_r50_fpn_1x", ("INPUT.TRAIN_TRANSFORMS", "resize"), False),
        ("mask_rcnn_r50_fpn_1x", ("CUDNN_BENCHMARK", True), True),
    ],
)
def test_cudnn_autotunes_only_where_shapes_repeat(recipe, overrides, autotunes):
    with configure_kernels(config(recipe, *overrides), GPU):
        assert cudnn.benchmark == autotunes
    assert not cudnn.benchmark


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_holds_for_a_gpus_run_alone_and_can_be_read_either_way(tf32):
    before, cfg = precisions(), config("coco_r18", "TF32", tf32)
    with configure_kernels(cfg, GPU):
        assert precisions() == ("tf32" if tf32 else "ieee",) * 2
        assert (cudnn.allow_tf32, cuda.matmul.allow_tf32) == (tf32, tf32)
    with configure_kernels(cfg, torch.device("cpu")):
        assert precisions() == before
    assert (cudnn.allow_tf32, cuda.matmul.allow_tf32) == (True, False)


@pytest.mark.parametrize(("chosen", "tf32", "expected"), [("ieee", True, "ieee"), ("tf32", False, "ieee")])
def test_a_plugins_fp32_precision_stays_unless_tf32_is_forbidden(chosen, tf32, expected):
    before = precisions()
    cudnn.conv.fp32_precision = cuda.matmul.fp32_precision = chosen
    try:
        with configure_kernels(config("coco_r18", "TF32", tf32), GPU):
            assert precisions() == (expected, expected)
        assert precisions() == (chosen, chosen)
    finally:
        cuda.matmul.allow_tf32 = False
        cudnn.conv.fp32_precision, cuda.matmul.fp32_precision = before


@pytest.mark.compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cuda_graphs_keep_each_steps_losses_and_accumulate_gradients(toy, device):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    settings = ("MODEL.DEVICE", device, "TF32", False, "LOG_INTERVAL", 4, "SOLVER.MAX_ITER", 8)
    settings += ("SOLVER", {"IMS_PER_BATCH": 6, "MICRO_BATCH": 2}, "DATASETS.TRAIN", "{NAME: toy, ARGS: {length: 48}}")
    train(toy(*settings, "MODEL.COMPILE", "reduce-overhead"))
    train(toy(*settings, "OUTPUT_DIR", "eager"))
    assert losses() == pytest.approx(losses("eager"), abs=1e-4)
    torch.testing.assert_close(final_weights(), final_weights(Path("eager")), atol=1e-4, rtol=0)
