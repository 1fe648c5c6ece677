"""SOLVER.PARAM_GROUPS, SOLVER.LAYER_DECAY, several optimizers at once, and Muon."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.reliability.kills import differences
from framework import UserError, build_model, make_optimizer, train
from tests.runs import STACKED, assert_equals_one_process, config, metrics, sabotage, train_net


def settings_by_name(optimizer, key):
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def test_each_group_names_its_parameters(toy):
    cfg = toy("SOLVER.WEIGHT_DECAY_BIAS", 0, "SOLVER.BACKBONE_MULTIPLIER", 0.1)
    optimizer = make_optimizer(cfg, model := build_model(cfg))
    pairs = [
        pair for group in optimizer.param_groups for pair in zip(group["param_names"], group["params"], strict=True)
    ]
    assert dict(pairs) == dict(model.named_parameters())
    optimizer.add_param_group({"params": nn.Parameter(torch.zeros(1))})
    assert optimizer.param_groups[-1]["param_names"] == [""]


def test_the_first_match_wins_and_replaces_only_what_it_sets(toy):
    entries = [{"MATCH": "*.bias", "WEIGHT_DECAY": 0}, {"MATCH": ["head", "backbone.0"], "LR_FACTOR": 4}]
    cfg = toy("SOLVER", {"PARAM_GROUPS": entries, "BACKBONE_MULTIPLIER": 0.5, "WEIGHT_DECAY": 0.1, "BASE_LR": 1})
    optimizer = make_optimizer(cfg, build_model(cfg))
    names = ("backbone.0.weight", "backbone.0.bias", "head.weight", "head.bias")
    assert settings_by_name(optimizer, "lr") == dict(zip(names, (4, 0.5, 4, 1), strict=True))
    assert settings_by_name(optimizer, "weight_decay") == dict(zip(names, (0.1, 0, 0.1, 0), strict=True))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"MATCH": "haed"}], "no parameter is named 'haed'.*Did you mean head"),
        ([{"MATCH": "*"}, {"MATCH": "head"}], "PARAM_GROUPS.1.MATCH matches only what earlier entries take"),
        ([{"LR_FACTOR": 2}], "MATCH is empty"),
        ([{"MATCH": "head", "OPTIMIZER": {"ARGS": {"momentum": 0}}}], "needs a NAME"),
    ],
)
def test_an_entry_that_would_do_nothing_is_refused(toy, entries, message):
    with pytest.raises(UserError, match=message):
        make_optimizer(cfg := toy("SOLVER.PARAM_GROUPS", entries), build_model(cfg))


def test_layer_decay_equals_timms_on_a_vit(toy):
    import timm.optim

    arguments = {"name": "vit_tiny_patch16_224", "depth": 3, "img_size": 32}
    model = ("MODEL", {"NAME": "classifier", "BACKBONE": {"NAME": "timm", "ARGS": arguments}})
    cfg = toy(*model, "SOLVER.LAYER_DECAY", 0.5, "SOLVER.BASE_LR", 1)
    ours = settings_by_name(make_optimizer(cfg, build_model(cfg)), "lr")
    reference = timm.create_model(arguments.pop("name"), **arguments)
    groups = timm.optim.param_groups_layer_decay(reference, layer_decay=0.5)
    scales = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    expected = {name: scales[weight] for name, weight in reference.named_parameters()}
    assert {name.removeprefix("backbone."): rate for name, rate in ours.items()} == expected


def test_layer_decay_finds_the_layers_of_a_model_that_declares_none(toy):
    model = nn.Module()
    model.token, model.embed, model.encoder = nn.Parameter(torch.zeros(1)), nn.Linear(1, 1, False), nn.Module()
    model.encoder.blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(1, 1, False), nn.Linear(1, 1, False)) for _ in range(2)
    )
    model.norm, model.head = nn.RMSNorm(1), nn.Linear(1, 1, False)
    rates = settings_by_name(make_optimizer(toy("SOLVER.LAYER_DECAY", 0.5, "SOLVER.BASE_LR", 8), model), "lr")
    assert [rates[name] for name, _ in model.named_parameters()] == [1, 1, 2, 2, 4, 4, 4, 8]


def test_the_log_has_the_main_rate_and_the_metrics_each_distinct_one(toy, capsys):
    entries = [{"MATCH": "head.weight", "LR_FACTOR": 2}, {"MATCH": "head", "OPTIMIZER": "adam"}]
    solver = {"PARAM_GROUPS": entries, "BACKBONE_MULTIPLIER": 0.1, "WEIGHT_DECAY_BIAS": 0, "MAX_ITER": 1}
    train(toy("SOLVER", solver))
    rates = {name: value for name, value in metrics()[-1].items() if name.startswith("lr")}
    assert rates == pytest.approx({"lr": 0.05, "lr/backbone": 0.005, "lr/head.weight": 0.1})
    assert "lr 0.05 " in capsys.readouterr().out


HEAD_BY_ADAM = ("SOLVER.PARAM_GROUPS", [{"MATCH": "head", "OPTIMIZER": "adam", "LR_FACTOR": 0.1}])
MUON = ("SOLVER.OPTIMIZER", "muon", "SOLVER.BASE_LR", 0.01)


def pytorchs_own(settings, model):
    if settings is HEAD_BY_ADAM:
        return [
            torch.optim.SGD(model.backbone.parameters(), 0.05, 0.9),
            torch.optim.Adam(model.head.parameters(), 0.005),
        ]
    others = [weight for weight in model.parameters() if weight is not model.head.weight]
    muon = torch.optim.Muon([model.head.weight], 0.01, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(others, 0.01, weight_decay=0.1)]


@pytest.mark.parametrize("settings", [HEAD_BY_ADAM, MUON], ids=["groups", "muon"])
def test_several_optimizers_take_the_steps_of_pytorchs_own(toy, settings):
    reference = copy.deepcopy(model := build_model(cfg := toy(*settings)))
    sides = {model: [make_optimizer(cfg, model)], reference: pytorchs_own(settings, reference)}
    for images in torch.randn(3, 4, 3, 8, 8):
        for each, optimizers in sides.items():
            each(images, torch.tensor([0, 1, 2, 0]))["loss_cls"].backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_muon_beside_another_optimizer_resumes_exactly(toy, precision):
    entries = [{"MATCH": "backbone.0.bias", "OPTIMIZER": {"NAME": "sgd", "ARGS": {"momentum": 0.9}}, "LR_FACTOR": 3}]
    solver = {"PARAM_GROUPS": entries, "LAYER_DECAY": 0.5, "LR_SCHEDULER": "cosine", "PRECISION": precision}
    settings = (*MUON, "SOLVER", solver, *sabotage("raise", 8, marker="marker"))
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    train(toy(*settings))
    train(toy(*settings, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.slow
def test_several_optimizers_resume_under_fsdp():
    settings = ("SOLVER.PARAM_GROUPS", [{"MATCH": "*.bias", "OPTIMIZER": "adam", "LR_FACTOR": 0.1}])
    sharded = ("--config", STACKED, "--num-procs", 2, "DISTRIBUTED.STRATEGY", "fsdp", *settings)
    train_net(*sharded, "SOLVER.MAX_ITER", 10)
    assert "Resuming at step 10" in train_net(*sharded)
    assert_equals_one_process(config(STACKED, *settings, "OUTPUT_DIR", "one"))


@pytest.mark.slow
def test_muon_learns_the_same_sharded():
    settings = (*MUON, "SOLVER.MAX_ITER", 3)
    train_net("--config", STACKED, "--num-procs", 2, "DISTRIBUTED.STRATEGY", "fsdp", *settings)
    train(config(STACKED, *settings, "OUTPUT_DIR", "one"))
    ours, theirs = (torch.load(f"{folder}/model_final.pth")["model"] for folder in ("output/toy", "one"))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)  # Muon orthogonalises in bf16
