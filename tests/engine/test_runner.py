import copy
import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from framework import (
    DATASETS,
    HOOKS,
    MODELS,
    Hook,
    Prefetcher,
    Runner,
    UserError,
    build_hooks,
    build_model,
    make_data_loader,
    make_lr_scheduler,
    make_optimizer,
    train,
    train_step,
)
from framework.eval_only import evaluate
from tests.runs import config, final_weights, losses, results


class Recorder(Hook):
    def __init__(self):
        self.losses, self.batches = [], []

    def after_train_iter(self, runner):
        self.losses.append(runner.losses["loss_cls"].item())
        self.batches.append(runner.batch)


def assembled(cfg, *hooks, step=train_step):
    model = build_model(cfg)
    optimizer = make_optimizer(cfg, model)
    runner = Runner(model, step, cfg, cfg.MODEL.DEVICE, optimizer, make_lr_scheduler(cfg, optimizer))
    for hook in hooks:
        runner.register_hook(hook)
    return runner


def run(runner):
    loader = make_data_loader(runner.cfg)
    runner.run(Prefetcher(loader, runner.device), loader.iters_per_epoch)


def plain_loop(model, batches, lr, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    seen = []
    for images, labels in batches:
        loss = model(images, labels)["loss_cls"]
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        seen.append(loss.item())
    return seen


@pytest.mark.parametrize("clip", [None, 0.1])
def test_twenty_steps_give_the_losses_of_a_plain_loop(toy, clip):
    cfg = toy("SOLVER.CLIP_GRADIENTS", {"ENABLED": True, "CLIP_VALUE": clip} if clip else {})
    runner = assembled(cfg, recorder := Recorder(), *build_hooks(cfg))
    reference = copy.deepcopy(runner.model)
    run(runner)
    expected = plain_loop(reference, recorder.batches, 0.05, clip)
    assert len(expected) == 20
    assert recorder.losses == pytest.approx(expected, abs=1e-5, rel=0)
    assert list(losses().values()) == pytest.approx(expected, abs=1e-5, rel=0)
    torch.testing.assert_close(final_weights(), reference.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.real_data
def test_twenty_steps_of_resnet18_on_coco_give_the_losses_of_a_plain_loop(real_data):
    cfg = config(
        *("coco_r18", "DATASETS.ROOT", real_data / "coco", "INPUT.SIZE", 64, "MODEL.DEVICE", "cpu"),
        *("SOLVER", "{IMS_PER_BATCH: 8, MAX_ITER: 20, BASE_LR: 1e-3, PRECISION: fp32}"),
        *("SOLVER.OPTIMIZER", "{NAME: sgd, ARGS: {momentum: 0.9}}"),
    )
    runner = assembled(cfg, recorder := Recorder())
    reference = copy.deepcopy(runner.model)
    run(runner)
    assert recorder.losses == pytest.approx(plain_loop(reference, recorder.batches, 1e-3), abs=1e-5, rel=0)


def test_hooks_see_each_event_with_its_step_and_epoch(toy):
    seen = []

    class Watcher(Hook):
        def __getattribute__(self, event):
            if event.startswith(("before_", "after_")):
                return lambda runner: seen.append((event, runner.iter, runner.epoch))
            return super().__getattribute__(event)

    def step(number, epoch):
        return [(event, number, epoch) for event in ("before_train_iter", "after_backward", "after_train_iter")]

    def end(done, epoch):
        return [("before_iter_end", done, epoch), ("after_iter_end", done, epoch)]

    def end_of_epoch(done, epoch):
        return [
            (event, done, epoch) for event in ("after_train_epoch", "before_iter_end", "after_log", "after_iter_end")
        ]

    run(assembled(toy("SOLVER.IMS_PER_BATCH", 11, "SOLVER.MAX_ITER", 3, "LOG_INTERVAL", 20), Watcher()))
    assert seen == [
        *[("before_restore", 0, 0), ("before_run", 0, 0)],
        *[("before_train_epoch", 0, 0), *step(0, 0), *end(1, 0), *step(1, 0), *end_of_epoch(2, 0)],
        *[("before_train_epoch", 2, 1), *step(2, 1), *end_of_epoch(3, 1)],
        *[("after_run", 3, 1), ("before_exit", 3, 1)],
    ]


def test_lower_priorities_run_first_and_ties_in_order_of_registration(toy):
    order, runner = [], assembled(toy("SOLVER.MAX_ITER", 1))
    for name, priority in (("e", "LOW"), ("c", "NORMAL"), ("a", "highest"), ("d", 50), ("b", 31)):
        hook = Hook()
        hook.before_run = lambda runner, name=name: order.append(name)
        runner.register_hook(hook, priority)
    run(runner)
    assert order == list("abcde")


def test_a_deferred_function_is_called_whenever_it_was_deferred(toy):
    seen = []

    class Defers(Hook):
        def before_restore(self, runner):
            self.defer(runner, 1, 4)

        def defer(self, runner, number, last):
            runner.defer(lambda: (seen.append(number), number < last and self.defer(runner, number + 1, last)))

        def before_run(self, runner):
            seen.append("before_run")

        def before_train_iter(self, runner):
            seen.append("step")
            self.defer(runner, 5, 5)

    run(assembled(toy("SOLVER.MAX_ITER", 1), Defers()))
    assert seen == [1, "before_run", 2, 3, 4, "step", 5]


def test_a_hook_method_for_no_event_is_warned_of(toy, caplog):
    assembled(toy(), type("Mine", (Hook,), {"after_step": lambda self, runner: None})())
    assert "Mine.after_step is never called" in caplog.text


def test_a_model_with_lazy_layers_trains_and_resumes(toy):
    @MODELS.register("lazy_net")
    def lazy_net(num_classes):
        model = MODELS.entries()["toy_net"].target(num_classes)
        model.head = nn.LazyLinear(num_classes)
        return model

    train(toy("MODEL.NAME", "lazy_net", "SOLVER.MAX_ITER", 2))
    train(toy("MODEL.NAME", "lazy_net"))
    train(toy("MODEL.NAME", "lazy_net", "OUTPUT_DIR", "in_one_go"))
    assert losses() == losses("in_one_go")
    assert evaluate(toy("MODEL.NAME", "lazy_net")) == results()


def test_a_runner_under_a_launcher_needs_the_process_group(toy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="each would train alone"):
        assembled(toy())


def test_a_compiled_model_is_saved_under_its_own_names(toy):
    cfg = toy("SOLVER.MAX_ITER", 1)
    model = build_model(cfg)
    runner = Runner(torch.compile(model, backend="eager"), train_step, cfg, "cpu", make_optimizer(cfg, model), None)
    for hook in build_hooks(cfg):
        runner.register_hook(hook)
    run(runner)
    assert final_weights().keys() == model.state_dict().keys()


def test_any_iterable_trains_and_one_of_an_epoch_is_repeated(toy):
    loader = DataLoader(TensorDataset(torch.randn(6, 3, 8, 8), torch.arange(6) % 3), batch_size=3)
    runner = assembled(toy(), recorder := Recorder())
    reference = copy.deepcopy(runner.model)
    runner.run(loader, len(loader))
    assert recorder.losses == pytest.approx(plain_loop(reference, [*loader] * 4, 0.05))
    with pytest.raises(UserError, match="ended after 2 of the run's 8 steps"):
        assembled(toy()).run(iter(loader), 2)


def test_a_hook_can_replace_the_batch_and_stop_the_run(toy):
    class Meddler(Hook):
        def before_train_iter(self, runner):
            runner.batch = runner.batch[0], torch.zeros_like(runner.batch[1])
            if runner.iter == 2:
                runner.request_stop()

    run(assembled(toy(), Meddler(), recorder := Recorder()))
    assert [labels.tolist() for _, labels in recorder.batches] == [[0] * 5] * 3


def test_hooks_are_closed_after_a_failure_but_do_not_see_after_run(toy):
    seen, hook = [], Hook()
    hook.after_run, hook.close = seen.append, lambda: seen.append("closed")
    with pytest.raises(ZeroDivisionError):
        run(assembled(toy(), hook, step=lambda model, batch: 1 / 0))
    assert seen == ["closed"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.zeros(()), "named losses"),
        ({}, "an empty dict"),
        ({"loss": torch.zeros(2)}, "'loss' is not a tensor of one value"),
        ({"a": torch.zeros(()), "total_loss": torch.zeros(())}, "twice"),
    ],
)
def test_a_step_that_returns_something_else_is_told_what_to_return(toy, returned, message):
    with pytest.raises(UserError, match=message):
        run(assembled(toy(), step=lambda model, batch: returned))


def test_a_single_image_trains_through_batchnorm_and_the_log_says_how(toy):
    train(toy("MODEL.ARGS.batch_norm", True, "SOLVER.MAX_ITER", 10, "SOLVER.CHECKPOINT_PERIOD", 1))
    before, after = (torch.load(f"output/toy/checkpoints/step_{step:08d}.pth")["model"] for step in (9, 10))
    assert not torch.equal(before["backbone.0.weight"], after["backbone.0.weight"])
    assert torch.equal(before["norm.running_var"], after["norm.running_var"])
    assert after["norm.num_batches_tracked"] == 8
    assert Path("output/toy/log.txt").read_text().count("too few for BatchNorm") == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_runs_in_its_type_and_shows_hooks_unscaled_gradients(toy, device, precision, dtype):
    def first_gradient(precision):
        gradients, types, hook = [], set(), Hook()
        hook.after_backward = lambda runner: gradients.append(runner.model.head.bias.grad.clone())
        runner = assembled(toy("SOLVER.PRECISION", precision, "SOLVER.MAX_ITER", 1, "MODEL.DEVICE", device), hook)
        runner.model.head.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
        run(runner)
        return gradients[0], types

    gradient, types = first_gradient(precision)
    assert types == {dtype}
    torch.testing.assert_close(gradient, first_gradient("fp32")[0], atol=0.01, rtol=0)


def test_fused_sgd_survives_an_overflow_on_the_first_step(toy):
    def overflowing_once(model, batch):
        return {"loss_cls": train_step(model, batch)["loss_cls"] * (1e6 if runner.iter == 0 else 1)}

    weights = []
    for fused in (True, False):
        cfg = toy("SOLVER.PRECISION", "fp16", "SOLVER.MAX_ITER", 4, "SOLVER.OPTIMIZER.ARGS.fused", fused)
        run(runner := assembled(cfg, step=overflowing_once))
        assert runner.scaler.get_scale() < 2**16
        weights.append(runner.model.state_dict())
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("hooks", [[], ["moving_average", "validation_loss"]])
def test_the_runner_and_its_model_are_freed_when_train_returns(toy, hooks):
    alive = []

    @HOOKS.register("holds_weakly")
    class Watches(Hook):
        def before_run(self, runner):
            alive.extend(map(weakref.ref, (runner, runner.model, runner.model.head.weight)))

    gc.disable()
    try:
        train(toy("HOOKS", ["holds_weakly", *hooks], "SOLVER.MAX_ITER", 2, "DATALOADER.NUM_WORKERS", 1))
        assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()


def test_train_reads_the_starting_weights_and_the_training_set_once(toy, monkeypatch):
    torch.save(build_model(toy()).state_dict(), "start.pth")
    loaded, built, load = [], [], torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: loaded.append(Path(path).name) or load(path, **options))
    DATASETS.register("counted")(lambda: built.append(1) or DATASETS.get("toy")())
    train(toy("MODEL.WEIGHTS", "start.pth", "DATASETS.TRAIN", "counted", "SOLVER.MAX_ITER", 1))
    assert (loaded, built) == (["start.pth"], [1])


def test_a_model_that_a_hook_builds_has_the_starting_weights_on_resume_too(toy):
    torch.save(start := build_model(toy("SEED", 7)).state_dict(), "start.pth")
    seen = []

    @HOOKS.register("builds_a_model")
    class BuildsAModel(Hook):
        def before_run(self, runner):
            seen.append(build_model(runner.cfg).state_dict())

    for steps in (1, 2):
        train(toy("MODEL.WEIGHTS", "start.pth", "HOOKS", "builds_a_model", "SOLVER.MAX_ITER", steps))
    torch.testing.assert_close(seen, [start, start], atol=0, rtol=0)
