import os
import re
from pathlib import Path

import pytest

import framework
from framework import train
from framework.cli import main
from framework.registry.registry import registries
from tests.runs import REPOSITORY, TOY, config, losses, metrics, python, results, train_net

QUICK = ["MODEL.BACKBONE.WEIGHTS", "", "INPUT.SIZE", "32", "MODEL.DEVICE", "cpu"]


def test_every_exported_name_can_be_imported():
    assert all(getattr(framework, name) is not None for name in framework.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"), [(["--help"], 0), (["train", "--config", "coco_r18", "SOLVER.BASE_RL", "1"], 2)]
)
def test_help_and_a_config_mistake_answer_without_torch(arguments, status):
    result = python("-X", "importtime", "-m", "framework", *arguments, env={"PYTHONPATH": str(REPOSITORY)})
    assert result.returncode == status
    assert re.search(r"\| +yacs$", result.stdout, re.M)
    assert not re.search(r"\| +torch$", result.stdout, re.M)


def test_list_shows_every_name_with_its_arguments_and_help(capsys):
    assert main(["list", "--config", str(TOY)]) == 0
    printed = capsys.readouterr().out
    assert all(f"\n  {name}(" in printed for registry in registries().values() for name in registry.entries())
    assert "  toy(length: int = 21, num_labels: int = 3, seed: int = 0)\n      Noise whose brightness" in printed
    assert "coco_r18" in printed


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--config", "coco_r19"], {}, "Did you mean coco_r18"),
        (["--data", "gone"], {}, "gone does not exist"),
        (["--data", ""], {}, "--data is empty"),
        (["--data", "."], {}, "fits no layout"),
        (["--annotation_path", "gone.json"], {}, "gone.json"),
        (["--coco_image_path", "."], {}, "There is no data folder"),
        (["--eval-only"], {}, "There is no data folder"),
        (["--num-procs", "0"], {}, "at least 1"),
        (["--config", str(TOY), "MODEL.DEVICE", "gpu"], {}, "Give auto, cpu, cuda"),
        (["--config", str(TOY), "OUTPUT_DIR", str(TOY)], {}, "toy.yaml cannot be written to"),
        ([], {"VISIONRIG_DATASETS": "gone"}, "There is no data folder"),
        ([], {"WORLD_SIZE": "1"}, "visionrig download coco"),
        ([], {"SLURM_JOB_ID": "1"}, "visionrig download coco"),
        (["--config", str(TOY), "--data", "."], {}, "no dataset of the config would use it"),
    ],
)
def test_a_mistake_exits_2_with_a_message_and_never_means_the_sample(
    arguments, environment, message, monkeypatch, capsys
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["train", "--config", "coco_r18", *arguments]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "Traceback" not in printed
    assert not list(Path().rglob("*sample*"))


@pytest.mark.slow
def test_several_processes_with_no_data_give_one_error():
    assert train_net("--config", "coco_r18", "--num-procs", 2, status=2).count("error: There is no data folder") == 1


def test_flags_and_overrides_mix_in_any_order():
    assert main(["train", "SEED", "3", "--config", str(TOY), "OUTPUT_DIR=a=b", "--num_epochs", "1", "SEED", "4"]) == 0
    cfg = config("a=b/config.yaml")
    assert (cfg.SEED, cfg.SOLVER.MAX_EPOCHS) == (4, 1)


def test_a_negative_number_is_a_value_and_not_a_flag(capsys):
    assert main(["train", "--config", str(TOY), "SOLVER.BASE_LR", "-1e-3"]) == 2
    assert "must be at least 0, not -0.001" in capsys.readouterr().err


@pytest.mark.slow
def test_a_name_that_the_console_cannot_show_does_not_end_the_run():
    printed = train_net("--config", TOY, "OUTPUT_DIR", "été", env={"PYTHONIOENCODING": "ascii"}, fresh=True)
    assert r"\xe9t\xe9" in printed
    assert "été" in Path("été/log.txt").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_model_dataset_optimizer_schedule_and_hook_in_one_outside_file_train():
    solver = """
from framework import LR_SCHEDULERS, OPTIMIZERS
OPTIMIZERS.register("mine")(torch.optim.RMSprop)
LR_SCHEDULERS.register("mine")(lambda step, length: 1 - step / length)
"""
    Path("mine.py").write_text(TOY.with_name("toy_plugin.py").read_text() + solver)
    Path("mine.yaml").write_text(TOY.read_text().replace("toy_plugin.py", "mine.py"))
    train_net(
        "--config", "mine.yaml", "SOLVER.OPTIMIZER", "mine", "SOLVER.LR_SCHEDULER", "mine", "HOOKS", "step_counter"
    )
    lines = metrics("output/mine")
    assert lines[10]["lr"] == pytest.approx(0.025)
    assert lines[-1]["val/loss"] < lines[0]["total_loss"]
    assert '"steps": 20' in Path("output/mine/counter.json").read_text()


def test_data_is_found_in_the_default_folder(coco, monkeypatch):
    monkeypatch.setenv("VISIONRIG_DATASETS", str(coco.parent))
    assert main(["train", "--config", "coco_r18", "--num_epochs", "1", *QUICK]) == 0
    assert str(coco) == config("output/coco_r18/config.yaml").DATASETS.ROOT


@pytest.mark.parametrize("with_data", [False, True])
def test_the_scripts_flags_give_the_training_data_and_a_batch_per_process(coco, with_data, capsys):
    (coco / "train2017").rename("my images")
    (coco / "annotations/instances_train2017.json").rename("my.json")
    flags = ["--coco_image_path", "my images", "--annotation_path", "my.json", "--num_epochs", "2"]
    assert main(["train", "--config", "coco_r18", *flags, *QUICK, *(["--data", str(coco)] * with_data)]) == 0
    printed = capsys.readouterr().out
    assert "SOLVER.SCALE_WITH_WORLD_SIZE is batch: the batch of 256 is per process" in printed
    assert list(losses("output/coco_r18")) == [1, 2]
    assert Path("output/coco_r18/results.json").exists() == with_data == ("nothing is evaluated" not in printed)


@pytest.mark.slow
def test_with_no_data_the_recipe_learns_the_sample_offline_in_a_folder_of_its_own():
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    printed = train_net("--config", REPOSITORY / "configs/coco_r18.yaml", env=offline, fresh=True, timeout=900)
    assert "NO COCO DATA" in printed.splitlines()[1]
    assert all(key in printed for key in ("INPUT.SIZE", "IMS_PER_BATCH", "BASE_LR", "BACKBONE.WEIGHTS"))
    assert "visionrig download coco" in printed.rpartition("[THROUGHPUT]")[2]
    assert os.listdir("output") == ["coco_r18_sample"]
    assert results("output/coco_r18_sample")["top1"] > 50


def test_the_sample_keeps_the_users_overrides_and_stays_inside_their_folder():
    Path("a.yaml").write_text("_BASE_: coco_r18\nSOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 1}")
    assert main(["train", "--config", "a.yaml", "OUTPUT_DIR", "mine", "SOLVER.BASE_LR", "1e-5"]) == 0
    assert os.listdir("mine") == ["sample"]
    cfg = config("mine/sample/config.yaml")
    assert (cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.BASE_LR, cfg.INPUT.SIZE) == (4, 1e-5, [64, 64])


@pytest.mark.real_data
def test_the_recipe_learns_on_real_coco_from_the_hubs_weights(real_data):
    small = ("INPUT.SIZE", 64, "SOLVER", "{IMS_PER_BATCH: 32, MAX_EPOCHS: 2, BASE_LR: 1e-4}")
    train(config("coco_r18", "DATASETS.ROOT", real_data / "coco", *small))
    logged = losses("output/coco_r18")
    assert logged[24] < logged[12]
    assert "Loaded 120 of the backbone's 120 tensors" in Path("output/coco_r18/log.txt").read_text()
