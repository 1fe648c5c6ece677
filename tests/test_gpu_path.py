"""What keeps a GPU busy. Where a CPU can show the same, it does."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.backends import cuda, cudnn
from torch.overrides import TorchFunctionMode

from framework import HOOKS, Hook, Prefetcher, make_data_loader, train
from framework.hooks.finite_guard import FiniteGuard
from framework.solver.kernels import chosen_kernels
from tests.data.test_batch_transforms import ALL
from tests.runs import config, final_weights, losses

ON_GPU = ("MODEL.DEVICE", "cuda", "DATALOADER.NUM_WORKERS", 1)
NO_LINE = ("LOG_INTERVAL", 100, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 10)


def kernels():
    return cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("coco_r18", (), (True, True, True)),
        ("coco_r18", ("DETERMINISTIC", True, "TF32", False), (False, False, False)),
        ("fcos_r50_fpn_1x", (), (True, True, True)),
        ("fcos_r50_fpn_1x", ("INPUT.PAD_MULTIPLE", 1), (False, True, True)),
        ("mask_rcnn_r50_fpn_1x", (), (False, True, True)),
        ("mask_rcnn_r50_fpn_1x", ("CUDNN_BENCHMARK", True), (True, True, True)),
    ],
)
def test_autotuning_and_tf32_are_on_for_a_gpus_run_alone(recipe, overrides, expected):
    before, cfg = kernels(), config(recipe, *overrides)
    with chosen_kernels(cfg, torch.device("cuda")):
        assert kernels() == expected
    with chosen_kernels(cfg, torch.device("cpu")):
        assert kernels() == before


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_a_classifiers_step_never_waits_for_the_gpu(toy, precision):
    @HOOKS.register("forbids_syncs")
    class ForbidsSyncs(Hook):
        """From the end of step 3 to that of step 9, on the Prefetcher's thread too."""

        def after_train_iter(self, runner):
            torch.cuda.set_sync_debug_mode("error" if 3 <= runner.steps_done < 9 else "default")

        def close(self):
            torch.cuda.set_sync_debug_mode("default")

    train(toy(*ON_GPU, *ALL, *NO_LINE, "SOLVER.PRECISION", precision, "HOOKS", "forbids_syncs"))
    assert list(losses()) == [10]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_loop_reads_no_tensor_between_lines(toy, precision):
    """The finite guard alone differs on a CPU, where it reads each loss at once."""
    reads, steps = [], []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"):
                reads.append(len(steps))
            return function(*arguments, **keywords or {})

    @HOOKS.register("as_on_a_gpu")
    class AsOnAGpu(Hook):
        def before_run(self, runner):
            next(hook for hook in runner.hooks if isinstance(hook, FiniteGuard))._reads_at_once = False

        def after_train_iter(self, runner):
            steps.append(runner.steps_done)

    with Reads():
        train(toy(*ALL, *NO_LINE, "DATALOADER.NUM_WORKERS", 1, "SOLVER.PRECISION", precision, "HOOKS", "as_on_a_gpu"))
    assert 10 in reads
    assert [step for step in reads if 0 < step < 9] == []


@pytest.mark.cuda
def test_detection_batches_equal_those_of_a_synchronous_copy_while_the_gpu_lags(blocks):
    cfg, seen = blocks(*ON_GPU, "SOLVER.MAX_ITER", 30), []
    for images, targets in Prefetcher(make_data_loader(cfg), "cuda"):
        torch.cuda._sleep(20_000_000)
        assert len({tensor.untyped_storage().data_ptr() for target in targets for tensor in target.values()}) == 1
        seen.append((images.tensors.clone(), [{k: v.clone() for k, v in target.items()} for target in targets]))
    expected = [(images.tensors, targets) for images, targets in Prefetcher(make_data_loader(cfg), "cpu")]
    torch.testing.assert_close(seen, expected, check_device=False)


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
