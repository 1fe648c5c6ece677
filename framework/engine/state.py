"""A Runner's state, apart from the model's weights."""

from collections import Counter
from typing import Any

import torch

from framework.engine.runner import Runner
from framework.errors import UserError
from framework.structures import map_tensors


def training_state(runner: Runner) -> dict[str, Any]:
    """No random state is among it: all randomness follows from the seed and the step."""
    return {
        "iter": runner.steps_done,
        # A run that a hook stopped early is finished, unless it is given more steps than it had.
        "stopped_of": runner.max_iters if runner.finished else 0,
        "optimizer": runner.optimizer.state_dict(),
        "scheduler": runner.scheduler.state_dict() if runner.scheduler is not None else {},
        "scaler": runner.scaler.state_dict(),
        "hooks": {name: _with_places(hook.state_dict()) for name, hook in _stateful_hooks(runner).items()},
    }


def restore_training_state(runner: Runner, state: dict[str, Any]) -> None:
    runner.steps_done = state["iter"]
    if state["stopped_of"] >= runner.max_iters:
        runner.request_stop()
    if len(state["optimizer"]["param_groups"]) != len(runner.optimizer.param_groups):
        raise UserError(
            "The run cannot resume: its optimizer had other parameter groups, as after add_param_group. "
            "Frozen parameters are in the optimizer from the start, so a hook need only set requires_grad."
        )
    runner.optimizer.load_state_dict(state["optimizer"])
    if runner.scheduler is not None:
        runner.scheduler.load_state_dict(state["scheduler"])
    if state["scaler"]:
        runner.scaler.load_state_dict(state["scaler"])
    for name, hook in _stateful_hooks(runner).items():
        if name in state["hooks"]:
            hook.load_state_dict(_in_place(state["hooks"][name], runner.device))
        else:
            runner.logger.warning(f"The checkpoint has no state for the hook {name}, which starts afresh.")


def _with_places(state: Any) -> dict[str, Any]:
    """A checkpoint loads onto the CPU, so this notes which of a hook's tensors were on the device."""
    on_device: list[bool] = []
    map_tensors(lambda tensor: on_device.append(not tensor.is_cpu), state)
    return {"state": state, "on_device": on_device}


def _in_place(saved: dict[str, Any], device: torch.device) -> Any:
    if not any(saved["on_device"]):
        return saved["state"]
    on_device = iter(saved["on_device"])
    return map_tensors(lambda tensor: tensor.to(device) if next(on_device) else tensor, saved["state"])


def _stateful_hooks(runner: Runner) -> dict[str, Any]:
    """By class name, numbered from the second of a class."""
    hooks: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for hook in runner.hooks:
        if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
            name = type(hook).__name__
            seen[name] += 1
            hooks[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
    return hooks
