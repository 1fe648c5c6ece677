"""fsdp and synchronised BatchNorm, on real processes."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.reliability.kills import differences, trial
from framework import UserError, train
from framework.eval_only import evaluate
from framework.weights.checksum import size_and_crc
from tests.runs import (
    BLOCKS,
    STACKED,
    assert_equals_one_process,
    config,
    final_weights,
    losses,
    metrics,
    results,
    sabotage,
    train_net,
)

pytestmark = pytest.mark.slow

FSDP = ("--num-procs", 2, "DISTRIBUTED.STRATEGY", "fsdp")
CLIP = {"ENABLED": True, "CLIP_VALUE": 0.2}
FOLDER = Path("output/toy/checkpoints")


def one(*overrides):
    return config(STACKED, *overrides, "OUTPUT_DIR", "one")


@pytest.fixture(scope="module")
def _half_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded") / "toy"
    train_net("--config", STACKED, *FSDP, "SOLVER.MAX_EPOCHS", 2, "OUTPUT_DIR", folder)
    return folder


@pytest.fixture
def half_run(_half_run):
    """Ten of the twenty steps, under fsdp on two processes."""
    shutil.copytree(_half_run, "output/toy")


def test_two_processes_give_the_weights_of_one_and_whole_weight_files():
    # Three test batches for two processes, and a last training batch of one image.
    settings = ("TEST.IMS_PER_BATCH", 8, "TEST.EVALUATORS", "[accuracy, tally]")
    train_net("--config", STACKED, *FSDP, *settings, fresh=True)
    assert_equals_one_process(one(*settings))
    assert (len(losses()), results()["seen"]) == (20, 23)
    best, expected = (torch.load(f"{folder}/model_best.pth")["model"] for folder in ("output/toy", "one"))
    torch.testing.assert_close(best, expected, atol=1e-5, rtol=0)
    assert {type(tensor) for tensor in (*best.values(), *final_weights().values())} == {torch.Tensor}
    assert sorted(os.listdir(FOLDER)) == ["step_00000010", "step_00000015", "step_00000020"]
    assert sorted(file.name for file in FOLDER.glob("step_00000020/*/*")) == [
        ".metadata",
        "__0_0.distcp",
        "__1_0.distcp",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        ("SOLVER.MICRO_BATCH", 1, "MODEL.ACTIVATION_CHECKPOINTING", True, "SOLVER.CLIP_GRADIENTS", CLIP),
        (
            "MODEL.ARGS.branch",
            True,
            "SOLVER.WEIGHT_DECAY",
            0.1,
            "HOOKS",
            "thaw",
            "SOLVER.CLIP_GRADIENTS",
            CLIP | {"NORM_TYPE": "inf"},
        ),
        ("MODEL.NAME", "row_mlp", "SOLVER.BASE_LR", 0.01),
        (
            "SOLVER.OPTIMIZER",
            "lamb",
            "SOLVER.BASE_LR",
            0.01,
            "SOLVER.CLIP_GRADIENTS",
            "{ENABLED: true, CLIP_TYPE: norm}",
        ),
        ("SOLVER.OPTIMIZER", "novograd", "SOLVER.CLIP_GRADIENTS", "{ENABLED: true, CLIP_TYPE: value, CLIP_VALUE: 0.1}"),
    ],
    ids=["accumulated", "unused", "views", "lamb", "novograd"],
)
def test_other_settings_give_the_weights_of_one_process_too(settings):
    train_net("--config", STACKED, *FSDP, *settings)
    assert_equals_one_process(one(*settings, "SOLVER.MICRO_BATCH", 0))


def test_an_overflow_in_one_slice_makes_every_process_skip_the_step():
    settings = ("SOLVER", "{PRECISION: fp16, STEP: overflows_one_bias, OPTIMIZER: adamw, CHECKPOINT_PERIOD: 1}")
    train_net("--config", STACKED, *FSDP, *settings, "SOLVER.MAX_ITER", 6, "SOLVER.LOSS_SCALE", 8)
    sixth, fourth, fifth = (final_of(FOLDER / f"step_0000000{step}") for step in (6, 4, 5))
    torch.testing.assert_close(fifth, fourth, rtol=0, atol=0)
    assert not torch.equal(sixth["head.bias"], fifth["head.bias"])


def final_of(checkpoint):
    """By PyTorch's own converter."""
    dcp_to_torch_save(next(checkpoint.glob("shards_*")), "converted.pth")
    return {name[6:]: value for name, value in torch.load("converted.pth").items() if name.startswith("model.")}


def test_a_sharded_checkpoint_resumes_on_one_process(half_run, capsys):
    train(config(STACKED))
    assert "Resuming at step 10" in capsys.readouterr().out
    assert_equals_one_process(one())
    assert sorted(os.listdir(FOLDER)) == ["step_00000010", "step_00000015.pth", "step_00000020.pth"]


def test_a_run_moves_between_strategies_and_numbers_of_processes():
    # AdamW's fused kernel would pair the wrong values if its state kept another memory format than the weights.
    adam = ("SOLVER.OPTIMIZER", "{NAME: adamw, ARGS: {eps: 1e-3}}", "SOLVER.BASE_LR", 0.01)
    train(config(STACKED, *adam, "SOLVER.MAX_ITER", 4))
    train_net("--config", STACKED, *adam, *FSDP, "SOLVER.MAX_ITER", 8)
    train_net("--config", STACKED, *adam, *FSDP, "--num-procs", 3, "SOLVER.MAX_ITER", 13)
    train_net("--config", STACKED, *adam, "--num-procs", 2)
    train(one(*adam))
    torch.testing.assert_close(final_weights(), final_weights("one"), atol=1e-5, rtol=0)


def test_a_hooks_sharded_state_resumes():
    train(config(STACKED, "HOOKS", "average", "SOLVER.MAX_ITER", 3))
    for steps in (7, 14):
        train_net("--config", STACKED, *FSDP, "HOOKS", "average", "SOLVER.MAX_ITER", steps)
    train(config(STACKED, "HOOKS", "average"))
    train(one("HOOKS", "average"))
    assert metrics()[-1]["summed"] == pytest.approx(metrics("one")[-1]["summed"], rel=1e-5)


def test_a_hook_that_assigns_to_a_weights_data_is_told_that_this_does_nothing():
    assert "`.data` has no effect" in train_net("--config", STACKED, *FSDP, "HOOKS", "swaps_weights", status=2)


def test_a_killed_run_ends_bit_for_bit_as_an_undisturbed_one():
    noisy = ("MODEL.ARGS", "{norm: true, dropout: 0.3}", "SOLVER.OPTIMIZER", "adamw", "SOLVER.CHECKPOINT_PERIOD", 2)
    counts, different = trial(["--config", STACKED, *FSDP, *noisy], 60, kills=2)
    assert (counts["kills"], different) == (2, [])


def test_a_detector_trains_and_is_evaluated(blocks):
    settings = ("MODEL.NAME", "mask_rcnn", "MODEL.ARGS", "{proposals: [20, 10], regions_per_image: 16}")
    settings += ("TEST.IMS_PER_BATCH", 3, "MODEL.ARGS.score_threshold", 0)
    train_net("--config", BLOCKS, *FSDP, *settings)
    detections = Path("output/blocks/detections_segm.json").read_text()
    assert len(losses("output/blocks")) == 5
    assert "counts" in detections
    assert evaluate(blocks(*settings)) == pytest.approx(results("output/blocks"), abs=1e-4)
    train_net("--config", BLOCKS, *FSDP, *settings, "--eval-only")
    assert Path("output/blocks/eval/detections_segm.json").read_text() == detections


@pytest.mark.parametrize("damage", ["__1_0.distcp", ".metadata", "../state.pth"])
@pytest.mark.parametrize("how", ["changed", "missing"])
def test_a_checkpoint_with_a_damaged_file_is_passed_over(half_run, capsys, damage, how):
    file = next(FOLDER.glob("step_00000010/shards_*")) / damage
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content) if how == "changed" else file.unlink()
    train(config(STACKED))
    assert "Resuming at step 5" in capsys.readouterr().out
    assert_equals_one_process(one())


def test_a_sharded_checkpoint_serves_as_weights_and_pytorchs_converter_reads_it(half_run):
    for name in ("step_00000010", "step_00000010/state.pth"):
        assert evaluate(config(STACKED, "MODEL.WEIGHTS", FOLDER / name)) == pytest.approx(results(), abs=1e-5)
    torch.testing.assert_close(final_of(FOLDER / "step_00000010"), final_weights(), rtol=0, atol=0)


class _MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("message", ["could run any code", "other than tensors", "outside its folder"])
def test_metadata_is_read_through_an_allow_list(half_run, message):
    file = next(FOLDER.glob("step_00000010/*/.metadata"))
    metadata = pickle.loads(file.read_bytes())
    if "code" in message:
        metadata.planner_data = _MakesFolder()
    elif "tensors" in message:
        metadata.state_dict_metadata["model.head.bias"] = None
    else:
        next(iter(metadata.storage_data.values())).relative_path = "../state.pth"
    file.write_bytes(pickle.dumps(metadata))
    # Whoever crafts such a folder gives it checksums that fit.
    state = torch.load(state_file := file.parents[1] / "state.pth", weights_only=False)
    state["shards"][f"{file.parent.name}/{file.name}"] = size_and_crc(file)
    torch.save(state, state_file)
    with pytest.raises(UserError, match=message):
        evaluate(config(STACKED, "MODEL.WEIGHTS", FOLDER / "step_00000010"))
    assert not Path("ran").exists()


def test_a_full_disk_on_one_process_is_named_and_the_run_resumes():
    hook = (*sabotage("fill_disk", step=12, rank=1, marker="filled"), "LOG_INTERVAL", 50, "TEST.EVAL_PERIOD", 50)
    printed = train_net("--config", STACKED, *FSDP, *hook, status=2, timeout=100)
    assert "The disk is full" in printed.splitlines()[-1]
    train(config(STACKED, *hook))
    train(one())
    torch.testing.assert_close(final_weights(), final_weights("one"), atol=1e-5, rtol=0)


def test_a_signal_to_one_process_saves_the_shards_of_all():
    hook = sabotage("terminate", step=7, rank=1, marker="signalled")
    train_net("--config", STACKED, *FSDP, *hook, status=143)
    assert (FOLDER / "step_00000008" / "state.pth").exists()
    train_net("--config", STACKED, *FSDP, *hook)
    train_net("--config", STACKED, *FSDP, "OUTPUT_DIR", "undisturbed")
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_synchronised_batchnorm_gives_the_weights_and_statistics_of_one_process(strategy):
    norm = ("MODEL.ARGS.norm", True, "MODEL.SYNC_BN", True, "MODEL.ACTIVATION_CHECKPOINTING", strategy == "fsdp")
    train_net("--config", STACKED, "--num-procs", 2, "DISTRIBUTED.STRATEGY", strategy, *norm)
    assert_equals_one_process(one(*norm))


def test_synchronised_batchnorm_keeps_timms_activations_and_frozen_layers():
    backbone = {"NAME": "timm", "ARGS": {"name": "test_efficientnet"}, "FREEZE_AT": 1}
    settings = ("MODEL", {"NAME": "classifier", "BACKBONE": backbone, "SYNC_BN": True}, "INPUT.SIZE", 64)
    settings += (
        "INPUT",
        "{TRAIN_TRANSFORMS: resize, TEST_TRANSFORMS: resize}",
        "SOLVER",
        "{MAX_ITER: 3, BASE_LR: 1e-3}",
    )
    train_net("--config", STACKED, "--num-procs", 2, *settings)
    assert_equals_one_process(one(*settings))
    assert final_weights()["backbone.bn1.num_batches_tracked"] == 0
