import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from framework import train
from framework.cli import main
from framework.eval_only import evaluate
from tests.runs import config, final_weights, losses, results
from tests.small_files import write_cifar10, write_mnist


@pytest.mark.real_data
def test_mnist_cnn_reaches_its_accuracy_in_one_epoch(real_data):
    assert train(config("mnist_cnn", "DATASETS.ROOT", real_data / "mnist"))["top1"] >= 97.5


@pytest.mark.parametrize("prefix", ["", "module."])
def test_the_weights_of_a_hand_written_mnist_model_give_its_loss(prefix):
    images, labels = map(torch.tensor, write_mnist("m"))
    layers = {
        **{"conv1": nn.Conv2d(1, 16, 3, padding=1), "relu1": nn.ReLU(), "pool1": nn.MaxPool2d(2)},
        **{"conv2": nn.Conv2d(16, 32, 3, padding=1), "relu2": nn.ReLU(), "pool2": nn.MaxPool2d(2)},
        **{"flatten": nn.Flatten(), "fc1": nn.Linear(1568, 128), "relu3": nn.ReLU(), "fc2": nn.Linear(128, 10)},
    }
    model = nn.Sequential(OrderedDict(layers))
    model.fc2.weight.data *= 100
    torch.save(model.state_dict(prefix=prefix), "theirs.pt")
    loss = nn.functional.cross_entropy(model((images[:, None] / 255 - 0.1307) / 0.3081), labels.long()).item()
    cfg = config("mnist_cnn", "DATASETS.ROOT", "m", "MODEL.WEIGHTS", "theirs.pt", "SOLVER.PRECISION", "fp32")
    assert evaluate(cfg)["loss"] == pytest.approx(loss, rel=1e-5)


def test_cifar10_cnn_takes_the_flags_of_its_script(monkeypatch):
    write_cifar10("my data/cifar-10-batches-py")
    monkeypatch.setenv("PROCESSOR", "cpu")
    flags = ["--workers", "1", "--batch-size", "16", "--learning-rate", "0.01", "--momentum", "0.5"]
    flags += ["--weight-decay", "1e-3", "--print-freq", "2", "--model-file", "m/bare.pth"]
    for epochs in ("1", "2"):
        command = [
            "--config",
            "cifar10_cnn",
            *flags,
            "my data",
            "--epochs",
            epochs,
            "--checkpoint-file",
            "c/run.pth.tar",
        ]
        assert main(["train", *command]) == 0
    cfg, out = config("output/cifar10_cnn/config.yaml"), "output/cifar10_cnn"
    assert (cfg.DATALOADER.NUM_WORKERS, cfg.MODEL.DEVICE, list(losses(out))) == (1, "cpu", [2, 3, 4, 6])
    assert sorted(os.listdir("c/run")) == ["step_00000003.pth", "step_00000006.pth"]
    (group,) = torch.load("c/run/step_00000006.pth")["training"]["optimizer"]["param_groups"]
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (0.01, 0.5, 1e-3)
    torch.testing.assert_close(torch.load("m/bare.pth"), final_weights(out))
    assert "the batch of 16 is per process" in Path(out, "log.txt").read_text()
    assert results(out)["top5"] > 0


@pytest.mark.parametrize(
    ("words", "processor", "message"),
    [
        (["missing"], "", "The data folder"),
        (["c", "solver.base_lr", "1"], "", "solver.base_lr is not a key"),
        (["seed", "1"], "", "Did you mean SEED"),
        (["c", "--model-file", "c"], "", "is a folder"),
        (["c"], "tpu", "Set it to cpu or gpu"),
    ],
)
def test_a_mistake_in_those_flags_is_named(monkeypatch, capsys, words, processor, message):
    write_cifar10("c")
    monkeypatch.setenv("PROCESSOR", processor)
    assert main(["train", "--config", "cifar10_cnn", *words]) == 2
    assert message in capsys.readouterr().err
