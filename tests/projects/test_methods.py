"""The projects' methods, and a detector with mosaic, under kills, on several processes and on GPUs."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.reliability.kills import differences
from tests.block_files import write_blocks
from tests.gpus import EXACT, train_on_gpus
from tests.runs import BLOCKS, REPOSITORY, TOY, final_weights, losses, sabotage, train_net

pytestmark = pytest.mark.slow

STEPS = 10
SHAPES = {"NAME": "shapes", "ARGS": {"size": [28, 28]}}
SMALL = ("MODEL.BACKBONE", {"NAME": "two_layers", "WEIGHTS": ""}, "INPUT.SIZE", 16, "DATASETS.TEST", [SHAPES])
MOSAIC = ["resize_short_side", "flip", {"NAME": "mosaic", "UNTIL": 0.9}]
METHODS = {
    "fixmatch": (
        *("DATASETS", {"TRAIN.0.ARGS.dataset": SHAPES, "TEST": [SHAPES], "STREAMS.unlabelled.DATASETS": [SHAPES]}),
        *(
            "DATASETS.STREAMS.unlabelled.IMS_PER_BATCH",
            14,
            "SOLVER.STEP.ARGS.threshold",
            0.2,
            "SOLVER.OPTIMIZER",
            "sgd",
        ),
    ),
    "simclr": (*SMALL, "DATASETS.TRAIN", [SHAPES], "SOLVER.OPTIMIZER", "sgd"),
    "sam": ("DATASETS", {"TRAIN": [SHAPES], "TEST": [SHAPES]}, "INPUT.TRAIN_TRANSFORMS", "shift"),
    "sample_weights": (*SMALL, "DATASETS.TRAIN.0.ARGS.dataset", SHAPES, "SOLVER.OPTIMIZER", "sgd"),
    "mosaic": ("INPUT.TRAIN_TRANSFORMS", MOSAIC),
}


@pytest.fixture(params=METHODS)
def method(request):
    if request.param == "mosaic":
        write_blocks(Path("blocks"))
    return request.param


def command(method, folder, *hooks):
    file = BLOCKS if method == "mosaic" else REPOSITORY / "projects" / method / "config.yaml"
    plugins = [str(TOY.with_name("toy_plugin.py")), str(Path(__file__).with_name("methods_plugin.py"))]
    solver = {"MAX_ITER": STEPS, "IMS_PER_BATCH": 7, "CHECKPOINT_PERIOD": 3, "PRECISION": "fp32", "WARMUP_ITERS": 0}
    run = ("PLUGINS", plugins, "HOOKS", ["records_batches", *hooks], "OUTPUT_DIR", folder, "LOG_INTERVAL", 1)
    words = (*METHODS[method], "SOLVER", solver, "TEST.EVAL_PERIOD", 5, *run)
    return "--config", file, *(word if isinstance(word, str) else json.dumps(word) for word in words)


def on_cpu(workers=0):
    return "MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", workers


def global_batches(folder):
    steps = [[json.loads(f.read_text()) for f in sorted(Path(folder).glob(f"seen_{step}_*"))] for step in range(STEPS)]
    return [{name: [image for rank in ranks for image in rank[name]] for name in ranks[0]} for ranks in steps]


def test_a_killed_run_resumes_bit_for_bit_with_other_workers(method):
    kill = sabotage("kill", 8, marker="killed")[1]
    train_net(*command(method, "resumed", kill), *on_cpu(2), status=-9)
    assert "Resuming at step" in train_net(*command(method, "resumed", kill), *on_cpu(1))
    train_net(*command(method, "undisturbed"), *on_cpu())
    assert differences(Path("resumed"), Path("undisturbed")) == []


def test_one_two_and_three_processes_get_the_same_global_batches(method):
    for count in (1, 2, 3):
        train_net(*command(method, f"on_{count}"), *on_cpu(), "--num-procs", count)
        assert global_batches(f"on_{count}") == global_batches("on_1")
        if method != "mosaic":  # a detector's loss is normalised within a rank
            torch.testing.assert_close(final_weights(f"on_{count}"), final_weights("on_1"), atol=1e-5, rtol=0)
            assert losses(f"on_{count}") == pytest.approx(losses("on_1"), abs=1e-5)


def test_mosaic_ends_at_exactly_its_step():
    write_blocks(Path("blocks"))
    train_net(*command("mosaic", "with"), *on_cpu(2))
    train_net(*command("mosaic", "without"), *on_cpu(), "INPUT.TRAIN_TRANSFORMS", "[resize_short_side, flip]")
    pairs = zip(global_batches("with"), global_batches("without"), strict=True)
    assert [len({*ours["main 0"]} & {*plain["main 0"]}) for ours, plain in pairs] == [0] * 9 + [3]


@pytest.mark.cuda
def test_gpus_get_the_losses_of_the_cpu(method):
    count = 1 if method == "mosaic" else 2
    train_on_gpus(count, *command(method, "gpu"), *EXACT)
    train_net(*command(method, "cpu"), *on_cpu())
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=0.02)
