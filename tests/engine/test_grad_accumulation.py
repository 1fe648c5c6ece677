import json
from pathlib import Path

import pytest
import torch

from framework import STEPS, ImageBatch, UserError, train
from framework.engine.grad_accumulation import micro_batches
from framework.structures import Batch
from framework.tasks.build import build_task
from tests.runs import STACKED, assert_equals_one_process, config, losses, results, train_net


@pytest.mark.parametrize("limit", [1, 2, 4])
def test_accumulation_gives_the_weights_of_one_pass(limit):
    train(config(STACKED, "SOLVER.MICRO_BATCH", limit))
    assert len(losses()) == 20
    assert_equals_one_process(config(STACKED, "OUTPUT_DIR", "one"))


@pytest.mark.slow
def test_two_processes_accumulate_with_one_all_reduce_a_step():
    train_net("--config", STACKED, "--num-procs", 2, "SOLVER.MICRO_BATCH", 1, "HOOKS", "counts_reductions")
    assert_equals_one_process(config(STACKED, "OUTPUT_DIR", "one"))
    assert json.loads(Path("passes_0").read_text()) == {"reductions": 1, "sizes": [1, 1, 1]}


@pytest.mark.slow
def test_a_weight_that_the_last_pass_leaves_out_is_refused_and_then_trains_through_the_key():
    branch = ("MODEL.ARGS.branch", "true")
    command = ("--config", STACKED, "--num-procs", 2, "SOLVER.MICRO_BATCH", 1, *branch)
    assert "extra.weight" in train_net(*command, status=2)
    train_net(*command, "DISTRIBUTED.FIND_UNUSED_PARAMETERS", "true")
    assert_equals_one_process(config(STACKED, *branch, "OUTPUT_DIR", "one"))


def test_a_detectors_parts_keep_their_targets_and_lose_their_padding(blocks):
    task = build_task(blocks("INPUT.PAD_MULTIPLE", 1))
    images = ImageBatch(torch.arange(3.0).view(3, 1, 1, 1).expand(3, 1, 8, 9), [(4, 9), (6, 5), (8, 2)])
    (first, share), (second, _) = micro_batches(Batch(images, [{"id": 0}, {"id": 1}, {"id": 2}], 3, 1.5), 2, task.split)
    assert (first.images.tensors.shape, first.targets) == ((2, 1, 6, 9), [{"id": 0}, {"id": 1}])
    assert torch.equal(second.images.tensors, torch.full((1, 1, 8, 2), 2.0))
    assert (share, first.weight, second.weight, second.images.sizes) == (2 / 3, 1, 0.5, [(8, 2)])


def test_a_hooks_own_targets_are_split_where_they_have_an_entry_an_image():
    targets = (torch.tensor([1, 2, 3]), {"other": torch.tensor([4, 5, 6])}, 0.3)
    assert micro_batches(Batch(torch.zeros(3, 1), targets, 3), 1)[2][0].targets == (3, {"other": 6}, 0.3)


def test_a_detector_trains_in_parts(blocks):
    train(blocks("SOLVER.MICRO_BATCH", 1))
    assert "bbox/AP" in results("output/blocks")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_running_out_of_memory_names_the_key_and_a_value_that_helps(toy, device):
    @STEPS.register("greedy")
    def greedy(model, batch):
        torch.empty(2**60 if batch.size > 2 else 1, dtype=torch.uint8, device=device)
        return model(*batch)

    with pytest.raises(UserError, match=r"Out of memory.* Set SOLVER.MICRO_BATCH 2,"):
        train(toy("SOLVER.STEP", "greedy", "MODEL.DEVICE", device))
    train(toy("SOLVER.STEP", "greedy", "MODEL.DEVICE", device, "SOLVER.MICRO_BATCH", 2))
    assert len(losses()) == 20
