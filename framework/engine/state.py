"""A Runner's state, apart from the model's weights."""

import io
import zlib
from collections import Counter
from typing import Any

import torch
from torch import nn

from framework.distributed import group
from framework.engine.runner import Runner
from framework.errors import UserError
from framework.structures import host_copy, map_tensors


def training_state(runner: Runner) -> dict[str, Any]:
    """A copy on the CPU. Every process calls this, and rank 0 gets it.

    No random state is among it: all randomness follows from the seed and the step.
    """
    hooks = {name: _with_places(hook.state_dict()) for name, hook in _stateful_hooks(runner).items()}
    hooks_by_rank = _unlike_rank_0(hooks)
    if runner.rank != 0:
        return {}
    return {
        "iter": runner.steps_done,
        "mid_step": runner.is_mid_step,
        # A run that a hook stopped early is finished, unless it is given more steps than it had.
        "stopped_of": runner.max_iters if runner.finished else 0,
        "optimizer": host_copy(runner.optimizer.state_dict()),
        "scheduler": host_copy(runner.scheduler.state_dict()) if runner.scheduler is not None else {},
        "scaler": runner.scaler.state_dict(),
        "frozen": [name for name, weight in runner.model.named_parameters() if not weight.requires_grad],
        "in_eval_mode": [name for name, module in runner.model.named_modules() if not module.training],
        "hooks": hooks,
        "hooks_by_rank": hooks_by_rank,
    }


def restore_training_state(runner: Runner, state: dict[str, Any]) -> None:
    runner.steps_done, runner.is_mid_step = state["iter"], state.get("mid_step", False)
    if state["stopped_of"] >= runner.max_iters:
        runner.request_stop()
    elif runner.steps_done == runner.max_iters:
        runner.is_mid_step = True  # this step has become the last, which is evaluated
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
    by_rank = state.get("hooks_by_rank", [])
    saved = state["hooks"] | (by_rank[runner.rank] if len(by_rank) == runner.world_size else {})
    for name, hook in _stateful_hooks(runner).items():
        if name in saved:
            hook.load_state_dict(_in_place(saved[name], runner.device))
        else:
            runner.logger.warning(f"The checkpoint has no state for the hook {name}, which starts afresh.")


def restore_freezing(model: nn.Module, frozen: set[str], in_eval_mode: set[str]) -> None:
    """Hooks may have set these at events that a resumed run does not see again."""
    for name, weight in model.named_parameters():
        if weight.requires_grad == (name in frozen):
            weight.requires_grad = name not in frozen
    for name, module in model.named_modules():
        module.training = name not in in_eval_mode


def _unlike_rank_0(hooks: dict[str, Any]) -> list[dict[str, Any]]:
    """For each rank, the states that are its own. One that all share, which may be large, is sent by none."""
    if group.world_size() == 1:
        return [{}]
    checksums = {name: _checksum(state) for name, state in hooks.items()}
    of_rank_0 = group.from_main(lambda: checksums)
    return group.gather({name: state for name, state in hooks.items() if checksums[name] != of_rank_0.get(name)})


def _checksum(state: Any) -> int:
    content = io.BytesIO()
    torch.save(state, content)
    return zlib.crc32(content.getbuffer())


def _with_places(state: Any) -> dict[str, Any]:
    """A checkpoint loads onto the CPU, so this notes which of a hook's tensors were on the device."""
    on_device: list[bool] = []
    map_tensors(lambda tensor: on_device.append(not tensor.is_cpu), state)
    return {"state": host_copy(state), "on_device": on_device}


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
