"""LAMB and NovoGrad against their formulas in NumPy, and the adapter for apex."""

import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from framework import UserError, make_optimizer, train
from framework.solver import apex
from tests.runs import NOISY, final_weights, sabotage

LR, STEPS = 0.02, 6
NATIVE = {"FusedAdam": "adamw", "FusedSGD": "sgd", "FusedLAMB": "lamb", "FusedNovoGrad": "novograd"}


def stepped(toy, name, arguments, device="cpu"):
    """The first weights, each step's gradients, and the last weights. One weight starts at zero."""
    random = np.random.default_rng(0)
    first = [random.normal(size=(4, 3)), random.normal(size=5), np.zeros(2)]
    gradients = [[random.normal(size=each.shape) * 3.0 ** (1 - step) for each in first] for step in range(STEPS)]
    model = nn.ParameterList(torch.tensor(each, dtype=torch.float32) for each in first).to(device)
    optimizer = make_optimizer(toy("SOLVER.OPTIMIZER", {"NAME": name, "ARGS": arguments}, "SOLVER.BASE_LR", LR), model)
    for of_step in gradients:
        optimizer.zero_grad()
        for weight, gradient in zip(model, of_step, strict=True):
            weight.grad = torch.tensor(gradient, dtype=torch.float32, device=device)
        optimizer.step()
    return first, gradients, [weight.detach().cpu().numpy() for weight in model]


@pytest.mark.parametrize(("decay", "limit"), [(0.01, 1.0), (0.0, 1.0), (0.1, 100.0)])
def test_lamb_follows_its_formula(toy, decay, limit):
    first, gradients, last = stepped(toy, "lamb", {"weight_decay": decay, "max_grad_norm": limit, "betas": [0.8, 0.9]})
    for number, p in enumerate(first):
        m = v = 0
        for t, of_step in enumerate(gradients, 1):
            g = of_step[number] / max(1, np.sqrt(sum((each**2).sum() for each in of_step)) / limit)
            m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
            u = m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-6) + decay * p
            p = p - LR * u * (np.linalg.norm(p) / np.linalg.norm(u) if decay and p.any() else 1)
        np.testing.assert_allclose(last[number], p, atol=1e-6)


@pytest.mark.parametrize("averaging", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_novograd_follows_its_formula(toy, inside, averaging):
    options = {"reg_inside_moment": inside, "grad_averaging": averaging, "weight_decay": 0.1}
    first, gradients, last = stepped(toy, "novograd", {"betas": [0.9, 0.3], "eps": 1e-7, **options})
    beta3 = 0.1 if averaging else 1
    for number, p in enumerate(first):
        m, n = 0, np.linalg.norm(gradients[0][number])
        for t, of_step in enumerate(gradients, 1):
            g = of_step[number]
            n = np.sqrt(0.3 * n**2 + 0.7 * (g**2).sum())
            d = n / np.sqrt(1 - 0.3**t) + 1e-7
            m = 0.9 * m + beta3 * (g / d + 0.1 * p if inside else g)
            p = p - LR * (m / (1 - 0.9**t) if inside else m / (1 - 0.9**t) / d + 0.1 * p)
        np.testing.assert_allclose(last[number], p, atol=2e-6)


@pytest.mark.parametrize("name", ["lamb", "novograd"])
def test_they_resume_exactly(toy, name):
    settings = (*NOISY, "SOLVER.OPTIMIZER", name, *sabotage("raise", step=8, marker="failed"))
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    train(toy(*settings))
    train(toy(*settings, "OUTPUT_DIR", "undisturbed"))
    torch.testing.assert_close(final_weights(), final_weights("undisturbed"), rtol=0, atol=0)


@pytest.mark.parametrize("installed", [None, "", "raise SyntaxError('of Python 2')"], ids=["none", "pypi", "broken"])
@pytest.mark.parametrize("name", NATIVE)
def test_without_nvidias_apex_the_message_has_the_steps_and_the_native_name(
    toy, tmp_path, monkeypatch, name, installed
):
    monkeypatch.delitem(sys.modules, "apex.optimizers", raising=False)
    monkeypatch.setitem(sys.modules, "apex", None)
    if installed is not None:
        del sys.modules["apex"]
        (tmp_path / "apex").mkdir()
        (tmp_path / "apex" / "__init__.py").write_text(installed)
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=rf"(?s)unrelated.*github.com/NVIDIA/apex.*NAME {NATIVE[name]} "):
        train(toy("SOLVER.OPTIMIZER", name))


def test_the_adapter_passes_the_settings_on_and_calls_zero_grad_as_apex_has_it(toy, monkeypatch):
    class FusedSGD(torch.optim.SGD):
        def __init__(self, params, lr, momentum, dampening, weight_decay, nesterov):
            super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)

        def zero_grad(self):
            super().zero_grad()

    for name in ("apex", "apex.optimizers", "amp_C"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(FusedSGD=FusedSGD))
    fused = ("SOLVER.OPTIMIZER", "{NAME: FusedSGD, ARGS: {momentum: 0.9}}", "SOLVER.WEIGHT_DECAY", 0.1)
    with pytest.raises(UserError, match=r"only on NVIDIA GPUs.*NAME sgd"):
        train(toy(*fused))
    monkeypatch.setattr(apex, "_is_supported", lambda weight: True)
    train(toy(*fused))
    train(toy("SOLVER.WEIGHT_DECAY", 0.1, "OUTPUT_DIR", "native"))
    torch.testing.assert_close(final_weights(), final_weights("native"))


@pytest.fixture
def stand_in(monkeypatch):
    """Stands in for each of apex's optimizers with SGD, and returns the arguments that the last one got."""
    given = {}

    def make(params, lr, **arguments):
        given.update(arguments)
        return torch.optim.SGD(params, lr)

    for name in ("apex", "apex.optimizers", "amp_C"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**dict.fromkeys(NATIVE, make)))
    monkeypatch.setattr(apex, "_is_supported", lambda weight: True)
    return given


@pytest.mark.parametrize(("ours", "theirs"), [(0, float("inf")), (2, 2)])
def test_no_clipping_reaches_apex_as_an_endless_limit(toy, stand_in, ours, theirs):
    train(toy("SOLVER.OPTIMIZER", {"NAME": "FusedLAMB", "ARGS": {"max_grad_norm": ours}}, "SOLVER.MAX_ITER", 1))
    assert stand_in["max_grad_norm"] == theirs


@pytest.mark.usefixtures("stand_in")
def test_apexs_novograd_refuses_a_step_with_other_gradients_even_after_a_resume(toy):
    settings = ("SOLVER.OPTIMIZER", "FusedNovoGrad", "HOOKS", "thaw")
    train(toy(*settings, "SOLVER.MAX_ITER", 3))
    with pytest.raises(UserError, match=r"same parameters to have gradients.*NAME novograd"):
        train(toy(*settings))


@pytest.mark.cuda
@pytest.mark.apex
@pytest.mark.parametrize("name", NATIVE)
def test_apex_takes_the_steps_of_the_native_optimizer(toy, name):
    theirs, ours = (stepped(toy, each, {"weight_decay": 0.01}, "cuda")[2] for each in (name, NATIVE[name]))
    for pair in zip(theirs, ours, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
