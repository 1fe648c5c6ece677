import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from framework import LR_SCHEDULERS, OPTIMIZERS, UserError, build_model, make_lr_scheduler, make_optimizer, train
from framework.solver.build import make_clipping
from framework.solver.precision import choose_precision
from tests.runs import metrics

OPTIMIZERS.register("stock_rmsprop")(torch.optim.RMSprop)
OPTIMIZERS.register("stock_rprop")(torch.optim.Rprop)
LR_SCHEDULERS.register("stock_step_lr")(lr_scheduler.StepLR)


@pytest.mark.parametrize(
    ("name", "arguments", "stock"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}, torch.optim.SGD),
        ("adam", {"betas": (0.8, 0.9)}, torch.optim.Adam),
        ("adamw", {"eps": 1e-3}, torch.optim.AdamW),
        ("stock_rmsprop", {"alpha": 0.5}, torch.optim.RMSprop),
    ],
)
def test_an_optimizer_steps_as_pytorchs_unfused_one(toy, name, arguments, stock):
    cfg = toy("SOLVER.OPTIMIZER", {"NAME": name, "ARGS": arguments}, "SOLVER.WEIGHT_DECAY", 0.1)
    ours, theirs = build_model(cfg), build_model(cfg)
    optimizers = make_optimizer(cfg, ours), stock(theirs.parameters(), 0.05, weight_decay=0.1, **arguments)
    assert optimizers[0].defaults.get("fused", True)
    images, labels = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 0])
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            model(images, labels)["loss_cls"].backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)


def test_the_backbone_norms_and_biases_get_their_own_settings(toy):
    cfg = toy(
        *("MODEL.ARGS.batch_norm", True, "SOLVER.BACKBONE_MULTIPLIER", 0.5, "SOLVER.WEIGHT_DECAY", 0.3),
        *("SOLVER.WEIGHT_DECAY_NORM", 0, "SOLVER.WEIGHT_DECAY_BIAS", 0.1),
    )
    model = build_model(cfg)
    groups = make_optimizer(cfg, model).param_groups
    settings = {weight: (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    assert {name: settings[weight] for name, weight in model.named_parameters()} == {
        "backbone.0.weight": (0.025, 0.3),
        "backbone.0.bias": (0.025, 0.1),
        "norm.weight": (0.05, 0),
        "norm.bias": (0.05, 0),
        "head.weight": (0.05, 0.3),
        "head.bias": (0.05, 0.1),
    }
    assert groups[0]["lr"] == 0.05


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("SOLVER.BACKBONE_MULTIPLIER", 0.1), "no submodule called `backbone`"),
        (("SOLVER.WEIGHT_DECAY", 0.1, "SOLVER.OPTIMIZER.ARGS.weight_decay", 0.2), "both set"),
        (("SOLVER.WEIGHT_DECAY", 0.1, "SOLVER.OPTIMIZER", "stock_rprop"), "no `weight_decay` parameter"),
        (("SOLVER.OPTIMIZER.ARGS", {"momentum": 0, "nesterov": True}), "momentum"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(toy, overrides, message):
    with pytest.raises(UserError, match=message):
        make_optimizer(toy(*overrides), nn.Linear(1, 1))


def rates(optimizer, scheduler, steps=20):
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def warmed_multistep(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=6), lr_scheduler.MultiStepLR(optimizer, [4, 15], 0.5)]
    return lr_scheduler.ChainedScheduler(parts)


@pytest.mark.parametrize(
    ("schedule", "overrides", "stock"),
    [
        ("constant", (), lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1)),
        ("cosine", (), lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20)),
        ("one_cycle", (), lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 20)),
        (
            "{NAME: multistep, ARGS: {milestones: [4, 15], gamma: 0.5}}",
            ("SOLVER.WARMUP_ITERS", 6, "SOLVER.WARMUP_FACTOR", 0.1),
            warmed_multistep,
        ),
        ("{NAME: stock_step_lr, ARGS: {step_size: 3}}", (), lambda optimizer: lr_scheduler.StepLR(optimizer, 3)),
    ],
)
def test_a_run_uses_and_logs_the_rates_of_pytorchs_scheduler(toy, schedule, overrides, stock):
    cfg = toy("SOLVER.LR_SCHEDULER", schedule, *overrides)
    reference = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.05)
    expected = pytest.approx(rates(reference, stock(reference)))
    train(cfg)
    assert [line["lr"] for line in metrics()] == expected
    optimizer = make_optimizer(cfg, nn.Linear(1, 1))
    assert rates(optimizer, make_lr_scheduler(cfg, optimizer, iters_per_epoch=5)) == expected


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_one_cycle_has_a_rate_for_the_shortest_runs(toy, length):
    cfg = toy("SOLVER.LR_SCHEDULER", "one_cycle", "SOLVER.MAX_ITER", length)
    optimizer = make_optimizer(cfg, nn.Linear(1, 1))
    assert all(0 < rate <= 0.05 for rate in rates(optimizer, make_lr_scheduler(cfg, optimizer), length))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("full_model", [3 / 13, 4 / 13, 12 / 13]), ("norm", [0.6, 0.8, 1.0]), ("value", [1.0, 1.0, 1.0])],
)
def test_clipping(toy, kind, expected):
    layer = nn.Linear(2, 1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[3.0, 4.0]]), torch.tensor([12.0])
    make_clipping(toy("SOLVER.CLIP_GRADIENTS", {"ENABLED": True, "CLIP_TYPE": kind})).apply([*layer.parameters()])
    assert [*layer.weight.grad[0].tolist(), layer.bias.grad.item()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("features", "expected"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16")]
)
def test_auto_takes_bf16_on_a_cpu_only_where_the_hardware_has_it(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choose_precision("auto", torch.device("cpu")).name == expected


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((9, 0), "bf16")])
def test_auto_follows_a_gpus_generation(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", torch.device("cuda")).name == expected


def test_a_schedule_that_could_not_be_called_rightly_is_refused(toy):
    LR_SCHEDULERS.register("no_length")(lambda step, gamma=0.9: gamma**step)
    LR_SCHEDULERS.register("plateau")(lr_scheduler.ReduceLROnPlateau)
    with pytest.raises(UserError, match=r"has to start with \(step, length\)"):
        train(toy("SOLVER.LR_SCHEDULER", "no_length"))
    with pytest.raises(UserError, match="from a hook's after_eval"):
        train(toy("SOLVER.LR_SCHEDULER", "plateau"))
