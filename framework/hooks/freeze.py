"""The hooks that freeze and unfreeze parts of the model by name."""

from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from framework import HOOKS, Hook, Runner, UserError, suggest

Unit = Literal["step", "epoch"]


class _ByName(Hook):
    """Changes the named weights at `start`, and back at `end`. In between, a checkpoint records what is frozen."""

    _trains: bool

    def __init__(
        self, names: list[str], start: int = 0, end: int | None = None, unit: Unit = "step", batch_norm: bool = True
    ) -> None:
        self._hook = "unfreeze" if self._trains else "freeze"
        if not names or start < 0 or (end is not None and end <= start):
            raise UserError(
                f"{self._hook} takes some names, a start from 0 and an end after it, not {start} and {end}."
            )
        self._names, self._start, self._end, self._unit = names, start, end, unit
        self._batch_norm = batch_norm
        self._changed: dict[str, list[str]] = {"weights": [], "layers": []}

    def before_run(self, runner: Runner) -> None:
        weights = [name for name, _ in runner.model.named_parameters(remove_duplicate=False)]
        for pattern in self._names:
            if not any(_matches(name, pattern) for name in weights):
                modules = [name for name, _ in runner.model.named_modules() if name]
                raise UserError(
                    f"{self._hook}: no weight is named {pattern!r}, or is in it. {suggest(pattern, modules)}"
                )
        if self._start * self._steps_in_unit(runner) >= runner.max_iters:
            runner.logger.warning(f"{self._hook} starts at {self._unit} {self._start}, which this run does not reach.")

    def before_train_iter(self, runner: Runner) -> None:
        done, rest = divmod(runner.iter, self._steps_in_unit(runner))
        if rest or done not in (self._start, self._end):
            return
        model, trains = runner.model, self._trains == (done == self._start)
        if done == self._start:
            self._changed = self._to_change(model)
        for name in self._changed["weights"]:
            model.get_parameter(name).requires_grad_(trains)
        for name in self._changed["layers"]:
            model.get_submodule(name).training = trains
        count = sum(model.get_parameter(name).numel() for name in self._changed["weights"])
        state = "unfrozen" if trains else "frozen"
        runner.logger.info(f"After {runner.iter} steps, {count:,} parameters of {', '.join(self._names)} are {state}.")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise UserError(f"{self._hook} leaves no weight to train. Name fewer.")

    def state_dict(self) -> dict[str, Any]:
        return self._changed

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._changed = state

    def _steps_in_unit(self, runner: Runner) -> int:
        return runner.iters_per_epoch if self._unit == "epoch" else 1

    def _to_change(self, model: nn.Module) -> dict[str, list[str]]:
        def is_named(name: str) -> bool:
            return any(_matches(name, pattern) for pattern in self._names)

        weights = {weight: name for name, weight in model.named_parameters(remove_duplicate=False) if is_named(name)}
        norms = {name: each for name, each in model.named_modules() if isinstance(each, _NormBase)}
        if not self._batch_norm:
            of_norms, norms = {weight for layer in norms.values() for weight in layer.parameters()}, {}
            weights = {weight: name for weight, name in weights.items() if weight not in of_norms}
        return {
            "weights": [name for weight, name in weights.items() if weight.requires_grad != self._trains],
            "layers": [name for name, layer in norms.items() if is_named(name) and layer.training != self._trains],
        }


@HOOKS.register("freeze")
class Freeze(_ByName):
    """Stops training the modules or weights of `names`, and their BatchNorm statistics, from `start` until `end`."""

    _trains = False


@HOOKS.register("unfreeze")
class Unfreeze(_ByName):
    """Trains the frozen modules or weights of `names`, and their BatchNorm statistics, from `start` until `end`."""

    _trains = True


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
