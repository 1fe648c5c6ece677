"""SageMaker jobs: under its real training toolkit, and with its variables set by hand."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from framework import get_cfg, train
from framework.cli import main
from tests.block_files import write_blocks
from tests.processes import free_port
from tests.runs import (
    BLOCKS,
    REPOSITORY,
    STACKED,
    TOY,
    TRAIN_NET,
    config,
    final_weights,
    losses,
    python,
    results,
    train_on_hosts,
)


def archived_channel(folder, form="gztar"):
    write_blocks(Path("staging/blocks"))
    folder.mkdir(parents=True)
    shutil.make_archive(folder / "blocks", form, "staging")


def toolkit_job(base, hyperparameters, with_torchrun=False):
    for name in ("code", "model", "output/data", "input/config"):
        (base / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(TRAIN_NET, base / "code")
    own = {"sagemaker_program": "train_net.py", "sagemaker_submit_directory": str(base / "code")}
    env = {"SAGEMAKER_BASE_DIR": str(base), "AWS_EC2_METADATA_DISABLED": "true", "PYTHONPATH": str(REPOSITORY)}
    env |= {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none", "AWS_DEFAULT_REGION": "us-east-1"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if with_torchrun:
        own |= {"sagemaker_torch_distributed_enabled": True, "sagemaker_instance_type": "ml.c5.xlarge"}
        env["SAGEMAKER_TRAINING_MODULE"] = "sagemaker_pytorch_container.training:main"
    files = {
        "hyperparameters": {name: json.dumps(value) for name, value in (own | hyperparameters).items()},
        "inputdataconfig": {"train": {"TrainingInputMode": "File"}},
        "resourceconfig": {"current_host": "127.0.0.1", "hosts": ["127.0.0.1"], "network_interface_name": "lo"},
    }
    for name, content in files.items():
        (base / "input" / "config" / f"{name}.json").write_text(json.dumps(content))
    return python("-m", "sagemaker_training.cli.train", env=env)


@pytest.mark.compiler
@pytest.mark.parametrize("with_torchrun", [False, True])
def test_the_real_toolkit_trains_from_an_archived_channel(tmp_path, blocks, with_torchrun):
    pytest.importorskip(
        "sagemaker_training", reason="needs the extra `sagemaker-tests`, whose install needs a compiler"
    )
    base = tmp_path / "ml"
    archived_channel(base / "input" / "data" / "train")
    settings = {"SOLVER.BASE_LR": 1e-5, "INPUT.MIN_SIZE_TRAIN": [48, 64], "DETERMINISTIC": True, "SOLVER.MAX_ITER": 3}
    result = toolkit_job(base, {"config": str(BLOCKS), "unarchive": "train", **settings}, with_torchrun)
    assert result.returncode == 0, result.stdout
    assert ("torchrun" in result.stdout) == with_torchrun
    train(blocks(*(word for pair in settings.items() for word in pair)))
    torch.testing.assert_close(final_weights(base / "model"), final_weights("output/blocks"), rtol=0, atol=0)
    assert sorted(os.listdir(base / "model")) == ["config.yaml", "model_best.pth", "model_final.pth"]
    assert results(base / "output" / "data") == results("output/blocks")
    assert (base / "checkpoints" / "checkpoints" / "step_00000003.pth").exists()


def variables(base, hyperparameters, channels=(), hosts=("127.0.0.1",), host=0):
    base = Path(base).absolute()
    return {
        "SM_HOSTS": json.dumps(hosts),
        "SM_CURRENT_HOST": hosts[host],
        "SM_NUM_GPUS": "0",
        "SM_NETWORK_INTERFACE_NAME": "lo",
        "SM_HPS": json.dumps({name: str(v) if isinstance(v, Path) else v for name, v in hyperparameters.items()}),
        "SM_CHANNELS": json.dumps(channels),
        **{f"SM_CHANNEL_{name.upper()}": str(base / "input" / name) for name in channels},
        **{f"SM_{name.upper()}_DIR": str(base / name) for name in ("model", "output")},
    }


@pytest.fixture
def job(monkeypatch):
    def run(hyperparameters, channels=(), argv=()):
        with monkeypatch.context() as patch:
            for name, value in variables("ml", hyperparameters, channels).items():
                patch.setenv(name, value)
            return main(["train", *argv])

    return run


def run_on_two_hosts(hyperparameters, channels=(), **extra):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **extra}
    hosts = [variables(f"{name}_ml", hyperparameters, channels, ["a", "b"], n) for n, name in enumerate("ab")]
    return train_on_hosts(*(((), host | meeting) for host in hosts))


@pytest.mark.slow
def test_two_hosts_form_one_group_and_resume_from_what_spot_training_restores():
    settings = {"config": STACKED, "DISTRIBUTED.STRATEGY": "fsdp"}
    run_on_two_hosts(settings | {"SOLVER.MAX_ITER": 10})
    assert not Path("b_ml/model").exists()
    for host in ("a_ml", "b_ml"):
        shutil.copytree(f"{host}/checkpoints", "bucket", dirs_exist_ok=True)
        shutil.rmtree(host)
    for host in ("a_ml", "b_ml"):
        shutil.copytree("bucket", f"{host}/checkpoints")
    assert "Resuming at step 10" in run_on_two_hosts(settings)[0]
    train(config(STACKED))
    torch.testing.assert_close(final_weights("a_ml/model"), final_weights(), atol=1e-5, rtol=0)
    assert losses("a_ml/output/data") == pytest.approx(losses(), abs=1e-5)


@pytest.mark.slow
def test_each_host_starts_a_process_a_gpu_and_unpacks_once():
    for host in "ab":
        archived_channel(Path(f"{host}_ml/input/data"), "zip")
        shutil.rmtree("staging")
    settings = {"config": BLOCKS, "unarchive": True, "MODEL.DEVICE": "auto", "SOLVER.MAX_ITER": 2}
    printed = run_on_two_hosts(settings, ["data"], SM_NUM_GPUS="2", CUDA_VISIBLE_DEVICES="")
    assert "(global, 4 proc)" in printed[0]
    assert [each.count("Unpacking") for each in printed] == [1, 1]


def test_a_restart_unpacks_nothing_again(job, capsys):
    archived_channel(Path("ml/input/train"))
    for steps in (1, 2):
        settings = {"config": BLOCKS, "unarchive": Path("ml/input/train").absolute(), "SOLVER.MAX_ITER": steps}
        assert job(settings, ["train"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("Unpacking"), printed.count("Resuming at step 1")) == (1, 1)


def saved_config():
    cfg = get_cfg()
    cfg.merge_from_file("ml/model/config.yaml")
    return cfg


def test_hyperparameters_keep_their_types_however_they_reach_the_command_line(job):
    settings = {"config": TOY, "SOLVER.WEIGHT_DECAY": None, "SOLVER.BASE_LR": "1e-05", "MODEL.ARGS": {"dropout": 0.5}}
    settings |= {"INPUT.SIZE": [8, 9], "DETERMINISTIC": "True", "epochs": 1, "_tuning_objective_metric": "top1"}
    argv = ["--INPUT.SIZE", "[8,", "9]", "--MODEL.ARGS", "dropout=0.5", "--config", str(TOY), "--epochs", "1"]
    assert job(settings, argv=argv) == 0
    cfg = saved_config()
    assert (cfg.INPUT.SIZE, cfg.MODEL.ARGS.dropout, cfg.DETERMINISTIC) == ([8, 9], 0.5, True)
    assert (cfg.SOLVER.WEIGHT_DECAY, cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_EPOCHS) == (None, 1e-5, 1)


def test_a_validation_channel_is_the_test_data_and_a_weights_channel_is_no_data(job):
    for name in ("training", "validation"):
        write_blocks(Path("ml/input", name))
    assert job({"config": BLOCKS, "SOLVER.MAX_ITER": 1}, ["code", "training", "validation", "weights"]) == 0
    roots = [Path(saved_config().DATASETS[split][0].ARGS.root).name for split in ("TRAIN", "TEST")]
    assert roots == ["training", "validation"]


def test_of_channels_that_could_each_be_the_data_one_has_to_be_named(job):
    for name in ("cats", "dogs"):
        write_blocks(Path("ml/input", name))
    settings = {"config": BLOCKS, "SOLVER.MAX_ITER": 1}
    assert job(settings, ["cats", "dogs"]) == 2
    assert "hyperparameter `data`" in Path("ml/output/failure").read_text()
    assert job(settings | {"data": "dogs"}, ["cats", "dogs"]) == 0
    assert Path(saved_config().DATASETS.ROOT).name == "dogs"


@pytest.mark.parametrize(
    ("hyperparameters", "status", "reason"),
    [
        ({}, 2, "The job needs the hyperparameter `config`"),
        ({"config": TOY, "SOLVER.BASE_RL": 1}, 2, "SOLVER.BASE_RL is not a key"),
        ({"config": TOY, "lr": 1}, 2, "lr is not a key"),
        ({"config": TOY, "unarchive": "tain"}, 2, "The hyperparameter unarchive is 'tain'"),
        (
            {"config": TOY, "HOOKS": {"NAME": "sabotage", "ARGS": {"how": "raise", "step": 1}}},
            1,
            "ZeroDivisionError: pl",
        ),
    ],
)
def test_the_failure_file_starts_with_the_cause(job, hyperparameters, status, reason):
    assert job(hyperparameters) == status
    assert Path("ml/output/failure").read_text().startswith(reason)
    assert not Path("ml/model").exists()
