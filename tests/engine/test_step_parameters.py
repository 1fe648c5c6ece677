"""A step function's own parameters are trained and checkpointed, and a teacher's are not trained."""

import copy
import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import framework as vr
from benchmarks.reliability.kills import differences
from framework.checkpoint.store import CheckpointStore
from framework.weights.checksum import add_checksum
from framework.weights.torch_file import save_plain
from tests.digits import command
from tests.engine.step_plugin import adapted_losses, seeded
from tests.runs import NOISY, REPOSITORY, STACKED, TOY, config, final_weights, sabotage, train_net

PLUGIN = str(Path(__file__).with_name("step_plugin.py"))
CLIP = ("SOLVER.CLIP_GRADIENTS", {"ENABLED": True, "CLIP_TYPE": "full_model", "CLIP_VALUE": 0.3})
STEP = ("SOLVER.STEP", "adapts", "SOLVER.MAX_ITER", 7, "SOLVER.WEIGHT_DECAY", 0.05, *CLIP)


@pytest.fixture
def adapting(toy):
    """The toy config with that step, which importing its file above has registered."""
    return lambda *overrides: toy(*STEP, *overrides)


def saved_values(folder="output/toy"):
    return CheckpointStore(Path(folder, "checkpoints")).load_newest()["training"]["step_parameters"]["values"]


def plain_loop(cfg, make_optimizer, lr_at=lambda step: 1, rho=0):
    """Returns the model's and the step's weights after PyTorch's own loop, with one optimizer for both."""
    model, adapter, teacher = vr.build_model(cfg), seeded(nn.Linear(3, 4)), seeded(nn.Linear(192, 4))
    weights, optimizer = [*model.parameters(), *adapter.parameters()], make_optimizer(model, adapter)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_at)

    def backward(batch):
        optimizer.zero_grad()
        sum(adapted_losses(model, batch, adapter, teacher).values()).backward()
        nn.utils.clip_grad_norm_(weights, 0.3)

    for batch in vr.Prefetcher(vr.make_data_loader(cfg), "cpu"):
        backward(batch)
        if rho:  # SAM, with a radius for the model and one for the adapter
            starts = [weight.data.clone() for weight in weights]
            for part in (model, adapter):
                norm = nn.utils.get_total_norm([weight.grad for weight in part.parameters()])
                for weight in part.parameters():
                    weight.data += rho * weight.grad / norm
            backward(batch)
            for weight, start in zip(weights, starts, strict=True):
                weight.data = start
        optimizer.step()
        schedule.step()
    return model.state_dict(), adapter.state_dict(prefix="step.adapter.") | teacher.state_dict(prefix="step.teacher.")


def sgd(model, adapter, factor=1, decay=0.05):
    own = {"params": adapter.parameters(), "lr": 0.05 * factor, "weight_decay": decay}
    return torch.optim.SGD([{"params": model.parameters()}, own], 0.05, 0.9, weight_decay=0.05)


def assert_run_gave(expected):
    torch.testing.assert_close((final_weights(), saved_values()), expected, atol=1e-5, rtol=0, check_stride=False)
    assert torch.equal(saved_values()["step.teacher.weight"], expected[1]["step.teacher.weight"])
    assert not torch.allclose(saved_values()["step.adapter.weight"], seeded(nn.Linear(3, 4)).weight, atol=1e-3)


@pytest.mark.parametrize("micro_batch", [0, 2])
def test_a_run_takes_the_steps_of_a_plain_loop_with_one_optimizer(adapting, micro_batch):
    cfg = adapting("SOLVER", {"MICRO_BATCH": micro_batch, "WARMUP_ITERS": 4, "WARMUP_FACTOR": 0.2})
    vr.train(cfg)
    assert_run_gave(plain_loop(cfg, sgd, lambda step: min(1, 0.2 + 0.2 * step)))


def test_param_groups_apply_and_a_misspelt_one_is_refused(adapting):
    cfg = adapting("SOLVER.PARAM_GROUPS", [{"MATCH": "step.adapter", "LR_FACTOR": 3, "WEIGHT_DECAY": 0}])
    vr.train(cfg)
    assert_run_gave(plain_loop(cfg, functools.partial(sgd, factor=3, decay=0)))
    with pytest.raises(vr.UserError, match=r"no parameter is named 'step\.adaptor'"):
        vr.train(adapting("SOLVER.PARAM_GROUPS", [{"MATCH": "step.adaptor", "LR_FACTOR": 3}], "OUTPUT_DIR", "other"))


def test_an_optimizer_with_a_closure_moves_them_in_the_same_passes(adapting):
    sam = {"NAME": "sam", "ARGS": {"base": {"NAME": "sgd", "ARGS": {"momentum": 0.9}}}}
    cfg = adapting("PLUGINS", str(REPOSITORY / "projects/sam/sam.py"), "SOLVER.OPTIMIZER", sam)
    vr.train(cfg)
    assert_run_gave(plain_loop(cfg, sgd, rho=0.05))


def test_a_step_that_overflows_in_the_adapter_alone_moves_nothing(toy):
    cfg = toy("SOLVER", {"PRECISION": "fp16", "LOSS_SCALE": 8, "MAX_ITER": 1})
    model, scale = vr.build_model(cfg), nn.Parameter(torch.zeros(()))
    before = copy.deepcopy(model.state_dict())
    by_hand(cfg, model, lambda model, batch: {**model(*batch), "loss_root": scale.sqrt()})
    torch.testing.assert_close((model.state_dict(), scale.item()), (before, 0.0), atol=0, rtol=0)


@pytest.mark.parametrize("made", ["constructor", "before_restore", "before_run", "call"])
def test_a_run_resumes_exactly_whenever_the_adapter_is_made(adapting, made):
    settings = (*NOISY, "SOLVER.STEP.ARGS.made", made)
    with pytest.raises(ZeroDivisionError):
        vr.train(adapting(*settings, *sabotage("raise", 4, marker="spent")))
    vr.train(adapting(*settings, *sabotage("raise", 4, marker="spent")))
    vr.train(adapting(*settings, "OUTPUT_DIR", "whole"))
    assert differences(Path("output/toy"), Path("whole")) == []
    torch.testing.assert_close(saved_values(), saved_values("whole"), atol=0, rtol=0)


def test_a_run_of_format_6_resumes_and_logs_that_they_now_train(adapting):
    vr.train(adapting("SOLVER.MAX_ITER", 3))
    checkpoint = torch.load(file := Path("output/toy/checkpoints/step_00000003.pth"))
    del checkpoint["training"]["step_parameters"]
    save_plain(checkpoint | {"format": 6}, file, add_checksum)
    vr.train(adapting())
    assert "earlier Visionrig. The step function's own parameters now" in Path("output/toy/log.txt").read_text()
    assert not torch.allclose(saved_values()["step.adapter.weight"], seeded(nn.Linear(3, 4)).weight, atol=1e-3)


def by_hand(cfg, model, step, optimizer=None):
    runner = vr.Runner(model, step, cfg, "cpu", optimizer or vr.make_optimizer(cfg, model), None)
    runner.run(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"), 5)


def with_penalty(model, batch, layer):
    return {**model(*batch), "loss_own": layer.bias.sum()}


class AsModule(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, model, batch):
        return with_penalty(model, batch, self.layer)


class Holder:
    def __init__(self, layer, **others):
        self.parts, self.others = SimpleNamespace(by_level={"p3": [layer]}), others

    def __call__(self, model, batch):
        return with_penalty(model, batch, self.parts.by_level["p3"][0])


HOLDERS = {
    "closure": lambda layer: lambda model, batch: with_penalty(model, batch, layer),
    "argument": lambda layer: functools.partial(with_penalty, layer=layer),
    "module": AsModule,
    "containers": Holder,
    "method": lambda layer: Holder(layer).__call__,
}


@pytest.mark.parametrize("is_in_optimizer", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_layer_is_updated_once_however_the_step_holds_it(toy, holder, is_in_optimizer):
    cfg, layer = toy("SOLVER.MAX_ITER", 1), nn.Linear(1, 1)
    model, before = vr.build_model(cfg), layer.bias.item()
    optimizer = torch.optim.SGD([*model.parameters(), layer.bias], 0.05) if is_in_optimizer else None
    by_hand(cfg, model, HOLDERS[holder](layer), optimizer)
    assert layer.bias.item() == pytest.approx(before - 0.05, abs=1e-6)


def test_a_layer_with_an_optimizer_of_the_steps_own_is_left_to_that(toy):
    cfg, layer = toy("SOLVER.MAX_ITER", 1), nn.Linear(1, 1)
    before = layer.bias.item()
    by_hand(cfg, vr.build_model(cfg), Holder(layer, optimizer=torch.optim.SGD(layer.parameters(), 0.1)))
    assert (layer.bias.item(), layer.bias.grad.item()) == (before, 1)


def test_a_teacher_with_gradients_from_before_the_run_stays_as_it_is(toy):
    cfg, teacher = toy("SOLVER", {"MAX_ITER": 2, "WEIGHT_DECAY": 0.5}), nn.Linear(1, 1)
    teacher.bias.grad, before = torch.ones(1), teacher.bias.item()
    by_hand(cfg, vr.build_model(cfg), lambda model, batch: {**model(*batch), "loss": teacher.bias.detach()})
    assert teacher.bias.item() == before


def test_a_parameter_that_cannot_be_found_is_warned_of(toy):
    hidden = frozenset([nn.Linear(1, 7)])
    vr.STEPS.register("hides")(lambda model, batch: with_penalty(model, batch, *hidden))
    vr.train(toy("SOLVER", {"MAX_ITER": 1, "STEP": "hides"}))
    assert "step function's, of the shapes (7,)" in Path("output/toy/log.txt").read_text()


def test_check_model_accepts_them():
    assert command("check-model", "--config", TOY, "SOLVER.STEP", "adapts") == 0


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_several_processes_train_and_resume_them_as_one_does(strategy):
    settings = (*STEP, "SOLVER.MICRO_BATCH", 2, "SOLVER.STEP.ARGS.made", "call")
    vr.train(config(STACKED, *settings, "SOLVER.MAX_ITER", 9, "OUTPUT_DIR", "one"))
    launch = ("--config", STACKED, "--num-procs", 2, "PLUGINS", PLUGIN, "DISTRIBUTED.STRATEGY", strategy)
    for length in (4, 9):
        train_net(*launch, *settings, "SOLVER.MAX_ITER", length)
    ours, theirs = ((final_weights(each), saved_values(each)) for each in ("output/toy", "one"))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
