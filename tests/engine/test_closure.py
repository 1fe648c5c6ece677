"""Optimizers whose `step` takes a closure."""

from pathlib import Path

import pytest
import torch

from framework import UserError, train
from tests.gpus import train_on_gpus
from tests.runs import TOY, final_weights, losses, metrics, train_net

PLUGIN = Path(__file__).with_name("closure_plugin.py")
# All that a closure has to repeat, or leave alone.
EVERYTHING = (
    *("PLUGINS", PLUGIN, "MODEL.ARGS", "{batch_norm: true, dropout: 0.3}", "HOOKS", "[step_counter, closure_loss]"),
    *("SOLVER.STEP", "{NAME: mixup, ARGS: {step: noisy}}", "SOLVER.MICRO_BATCH", 3, "SOLVER.IMS_PER_BATCH", 9),
    *("SOLVER.CLIP_GRADIENTS", "{ENABLED: true, CLIP_VALUE: 0.3}", "SOLVER.MAX_ITER", 5, "SOLVER.PRECISION", "bf16"),
)
AGAIN = ("SOLVER.OPTIMIZER", "again")
ONCE = ("SOLVER.OPTIMIZER", "once", "OUTPUT_DIR", "once")


def assert_repeated_exactly():
    torch.testing.assert_close(final_weights(), final_weights("once"), atol=0, rtol=0)
    assert losses() == losses("once")
    assert Path("output/toy/counter.json").read_text() == Path("once/counter.json").read_text()
    assert [line["closure_loss"] for line in metrics()] == pytest.approx(list(losses().values()), rel=1e-5)


def test_the_closure_gives_the_steps_own_gradients_and_loss_again(toy):
    train(toy(*EVERYTHING, *AGAIN))
    train(toy(*EVERYTHING, *ONCE))
    assert_repeated_exactly()


def test_it_does_so_where_a_lone_image_is_normalised_by_the_running_statistics(toy):
    for optimizer in (AGAIN, ONCE):
        train(toy(*EVERYTHING, "SOLVER.MICRO_BATCH", 2, *optimizer))
    assert_repeated_exactly()


@pytest.mark.slow
def test_it_does_so_on_two_processes():
    for optimizer in (AGAIN, ONCE):
        train_net("--config", TOY, "--num-procs", 2, *EVERYTHING, *optimizer)
    assert_repeated_exactly()


@pytest.mark.cuda
def test_it_does_so_with_a_gpus_random_numbers():
    for optimizer in (AGAIN, ONCE):
        train_on_gpus(1, "--config", TOY, *EVERYTHING, "DETERMINISTIC", True, *optimizer)
    assert_repeated_exactly()


def test_pytorchs_lbfgs_needs_only_to_be_registered(toy):
    whole_batch = ("SOLVER.IMS_PER_BATCH", 21, "SOLVER.MAX_ITER", 3, "SOLVER.BASE_LR", 1, "MODEL.CHANNELS_LAST", False)
    train(
        toy("PLUGINS", PLUGIN, "SOLVER.OPTIMIZER", "{NAME: lbfgs, ARGS: {line_search_fn: strong_wolfe}}", *whole_batch)
    )
    assert losses()[3] < 0.01 * losses()[1]


def test_fp16_and_a_second_optimizer_are_refused(toy):
    with pytest.raises(UserError, match="cannot train in fp16"):
        train(toy("PLUGINS", PLUGIN, *AGAIN, "SOLVER.PRECISION", "fp16"))
    with pytest.raises(UserError, match="has a closure"):
        train(toy("PLUGINS", PLUGIN, *AGAIN, "SOLVER.PARAM_GROUPS", [{"MATCH": "head", "OPTIMIZER": "adam"}]))
