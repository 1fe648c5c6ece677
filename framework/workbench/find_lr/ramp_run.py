"""Trains a config while its learning rate rises, and records the losses."""

import math
import tempfile

import torch

from framework.checkpoint.lock import lock_run_folders
from framework.config.derived import scaled
from framework.config.node import Config
from framework.data.loader.prefetcher import Prefetcher
from framework.distributed import comm
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.engine.train_step import build_step
from framework.registry import HOOK_LISTS
from framework.registry.component import Component
from framework.run import Run
from framework.runtime import log
from framework.solver.build import make_optimizer
from framework.solver.lr_scheduler import Scheduler
from framework.training import make_hooks, make_loader, make_model, start_process
from framework.workbench.find_lr.curve import Curve, has_diverged
from framework.workbench.find_lr.ramp import Ramp


def run_ramp(cfg: Config, ramp: Ramp) -> Curve | None:
    """Returns the curve on rank 0, and None on the others. Its learning rates are values of SOLVER.BASE_LR.

    The run is set up as `train` would a new one, with the hooks that affect training. It evaluates and saves nothing.
    """
    with start_process(cfg) as (cfg, device), tempfile.TemporaryDirectory(prefix="visionrig-") as folder:
        cfg = cfg.thawed()
        for key, registry in HOOK_LISTS.items():
            cfg[key] = [choice.to_dict() for choice in cfg[key] if _changes_steps(Component(registry, choice))]
        cfg.OUTPUT_DIR, cfg.SOLVER.MAX_ITER = folder, ramp.steps
        cfg.CHECKPOINT.update(DIR="", REMOTE="", MODEL_FILE="")
        base = cfg.SOLVER.BASE_LR = cfg.SOLVER.BASE_LR or ramp.low
        with lock_run_folders(cfg):
            curve = _train(Run(scaled(cfg, comm.world_size()), None, comm.world_size()), device, ramp, base)
        return curve if comm.rank() == 0 else None


def _train(run: Run, device: torch.device, ramp: Ramp, base_lr: float) -> Curve:
    cfg, loader = run.cfg, make_loader(run)
    hooks = make_hooks(run, loader.dataset) if cfg.HOOKS or cfg.DEFAULT_HOOKS else []
    model = make_model(run)
    optimizer = make_optimizer(cfg, model)
    # A factor, so that the parameter groups keep their proportions.
    scheduler = Scheduler(optimizer, lambda step, _: ramp.learning_rate(step) / base_lr, 0, 1)
    runner = Runner(model, build_step(cfg, loader.classes, device), cfg, device, optimizer, scheduler)
    recorder = _Recorder(ramp)
    for hook in (*hooks, recorder):
        runner.register_hook(hook, hook.priority)
    try:
        runner.train(Prefetcher(loader, device), loader.iters_per_epoch)
    except (ArithmeticError, ValueError) as error:
        # A model may refuse its own outputs once they are not finite, as a matcher of boxes does.
        if comm.world_size() > 1 or not recorder.curve().has_fallen:
            raise
        log.logger.info(f"The ramp ended with {type(error).__name__}: {error}")
    return recorder.curve()


def _changes_steps(hook: Component) -> bool:
    return hook.entry.options["affects_training"] and not (hook.takes("checkpointer") or hook.takes("validator"))


class _Recorder(Hook):
    """Notes each step's loss, and stops the run when that has diverged."""

    def __init__(self, ramp: Ramp) -> None:
        self._ramp, self._bar = ramp, log.progress_bar("Ramping the learning rate", ramp.steps)
        self._learning_rates: list[float] = []
        self._losses: list[float] = []

    def curve(self) -> Curve:
        return Curve(self._ramp, self._learning_rates, self._losses)

    def after_train_iter(self, runner: Runner) -> None:
        self._bar.update()
        (step,) = runner.read_losses(after=runner.iter)
        loss = sum(step.values.values())
        if math.isfinite(loss):
            self._learning_rates.append(self._ramp.learning_rate(runner.iter))
            self._losses.append(loss)
        if not (math.isfinite(loss) or step.was_skipped) or has_diverged(self._losses, self._ramp.window):
            runner.request_stop()

    def close(self) -> None:
        self._bar.close()
