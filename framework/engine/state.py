"""Saving and restoring a Runner's state: the optimizer, the schedule, the hooks and the metrics not yet logged."""

import io
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed import comm
from framework.distributed.dtensor import is_dtensor, is_sharded, scatter_state
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.errors import UserError
from framework.solver.state import restore_optimizer
from framework.structures import Place, host_copy, map_placed_tensors, map_tensors


def training_state(runner: Runner) -> dict[str, Any]:
    """Returns a copy of the state on the CPU. It is collective: rank 0 gets it or, under fsdp, each rank its shards.

    It has no random state: all randomness follows from the seed and the step.
    """
    hooks = {name: _copy_to_host(hook.state_dict()) for name, hook in _stateful_hooks(runner).items()}
    hooks_by_rank = _gather_differing_states(hooks)
    runner.metric_queue.assign_step(runner.steps_done)
    metrics = runner.metric_queue.state_dict()
    (is_stop_pending,) = comm.all_reduce_max(runner.is_stop_pending)
    if runner.rank != 0 and not is_sharded(runner.model):
        return {}
    return {
        "iter": runner.steps_done,
        "mid_step": runner.is_mid_step,
        # A run that a hook stopped early is finished, unless it is given more steps than it had.
        "stopped_of": runner.max_iters if runner.finished else 0,
        "stop_pending": bool(is_stop_pending),
        "optimizer": host_copy(runner.optimizer.state_dict()),
        "step_parameters": host_copy(runner.step_parameters.state_dict()),
        "scheduler": host_copy(runner.scheduler.state_dict()) if runner.scheduler is not None else {},
        "scaler": runner.scaler.state_dict(),
        "frozen": [name for name, weight in runner.model.named_parameters() if not weight.requires_grad],
        "in_eval_mode": [name for name, module in runner.model.named_modules() if not module.training],
        "metrics": metrics,
        "eval_weights": host_copy(runner.eval_weights),
        "hooks": hooks,
        "hooks_by_rank": hooks_by_rank,
    }


def load_from_rank0(runner: Runner, load: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
    """Calls `load` on rank 0, and returns its checkpoint on every rank, sharded wherever this run's tensors are."""
    if not is_sharded(runner.model):
        return comm.run_on_rank0(load)
    loaded: list[Any] = []
    comm.run_on_rank0(lambda: loaded.append(load()))
    checkpoint = loaded[0] if loaded else None
    were_sharded = checkpoint.pop("sharded", None) if checkpoint else None
    weights = runner.model.state_dict()
    trained = dict(enumerate(weight for each in runner.optimizer.param_groups for weight in each["params"]))
    by_shape = {weight.shape: weight for weight in runner.model.parameters() if is_dtensor(weight)}
    of_hooks: dict[Place, Tensor] = {}
    for name, hook in _stateful_hooks(runner).items() if checkpoint and were_sharded is None else ():
        map_placed_tensors(of_hooks.setdefault, hook.state_dict(), ("training", "hooks", name, "state"))

    def pattern(place: Place, tensor: Tensor) -> Any:
        """Returns the tensor of this run that a saved one is to be sharded like, or None."""
        own: Any = None
        if place[0] == "model" or place[1] == "eval_weights":
            own = weights.get(place[1] if place[0] == "model" else place[2])
        elif place[1:3] == ("optimizer", "state") and getattr(trained.get(place[3]), "shape", None) == tensor.shape:
            own = trained[place[3]]
        elif tensor.ndim and (tensor.is_meta or place in (were_sharded or ())):
            own = next(iter(by_shape.values()))
        elif were_sharded is None and place[1] == "hooks":
            # It was saved unsharded. Only the hook's present state, a name or a shape can mark it as a weight's copy.
            own = of_hooks.get(place, weights.get(place[-1], by_shape.get(tensor.shape)))
            own = own if own is not None and own.shape == tensor.shape else None
        return own if is_dtensor(own) else None

    return scatter_state(checkpoint, pattern)


def restore_training_state(runner: Runner, state: dict[str, Any]) -> None:
    """Loads what `training_state` returned. The model's own weights have to be loaded first."""
    runner.steps_done, runner.is_mid_step = state["iter"], state["mid_step"]
    if state["stopped_of"] >= runner.max_iters:
        runner.request_stop()
    elif runner.steps_done == runner.max_iters:
        runner.is_mid_step = True  # this step has become the last, which is evaluated
    if len(state["optimizer"]["param_groups"]) != len(runner.optimizer.param_groups):
        raise UserError(
            "The run cannot resume: its optimizer had other parameter groups, as after add_param_group. "
            "Frozen parameters are in the optimizer from the start, so a hook need only set requires_grad."
        )
    restore_optimizer(runner.optimizer, state["optimizer"])
    runner.step_parameters.load_state_dict(state.get("step_parameters"))
    if runner.scheduler is not None:
        runner.scheduler.load_state_dict(state["scheduler"])
    if state["scaler"]:
        runner.scaler.load_state_dict(state["scaler"])
    runner.metric_queue.load_state_dict(state["metrics"])
    own = runner.model.state_dict() if state["eval_weights"] else {}
    # The copies take the device, memory format and sharding of the model's tensors.
    runner.eval_weights = {name: own[name].to(v.dtype, copy=True).copy_(v) for name, v in state["eval_weights"].items()}
    runner.defer(partial(_restore_freezing, runner.model, set(state["frozen"]), set(state["in_eval_mode"])))
    if state["stop_pending"]:
        runner.defer(runner.request_stop)  # any sooner, it would act before the step at which it was due
    by_rank = state["hooks_by_rank"]
    saved = state["hooks"] | (by_rank[runner.rank] if len(by_rank) == runner.world_size else {})
    for name, hook in _stateful_hooks(runner).items():
        if name in saved:
            hook.load_state_dict(_copy_to_device(saved[name], runner.device))
        elif getattr(hook, "affects_training", True):
            runner.logger.warning(f"The checkpoint has no state for the hook {name}, which starts afresh.")


def _restore_freezing(model: nn.Module, frozen: set[str], in_eval_mode: set[str]) -> None:
    """Restores what hooks froze or unfroze at events that a resumed run does not see again."""
    for name, weight in model.named_parameters():
        if weight.requires_grad == (name in frozen):
            weight.requires_grad = name not in frozen
    for name, module in model.named_modules():
        module.training = name not in in_eval_mode


def _gather_differing_states(hooks: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns, for each rank, the hook states that differ from rank 0's. The others may be large, and are not sent."""
    if comm.world_size() == 1:
        return [{}]
    hooks = {name: state for name, state in hooks.items() if not _has_shards(state)}  # these make one state together
    checksums = {name: _checksum(state) for name, state in hooks.items()}
    of_rank_0 = comm.run_on_rank0(lambda: checksums)
    return comm.gather_object({name: state for name, state in hooks.items() if checksums[name] != of_rank_0.get(name)})


def _has_shards(state: Any) -> bool:
    found: list[bool] = []
    map_tensors(lambda tensor: found.append(is_dtensor(tensor)), state)
    return any(found)


def _checksum(state: Any) -> int:
    content = io.BytesIO()
    torch.save(state, content)
    return zlib.crc32(content.getbuffer())


def _copy_to_host(state: Any) -> dict[str, Any]:
    """Copies a hook's state to the CPU, and notes which of its tensors were on the device."""
    on_device: list[bool] = []
    map_tensors(lambda tensor: on_device.append(not tensor.is_cpu), state)
    return {"state": host_copy(state), "on_device": on_device}


def _copy_to_device(saved: dict[str, Any], device: torch.device) -> Any:
    if not any(saved["on_device"]):
        return saved["state"]
    on_device = iter(saved["on_device"])
    return map_tensors(lambda tensor: tensor.to(device) if next(on_device) else tensor, saved["state"])


def _stateful_hooks(runner: Runner) -> dict[str, Any]:
    """Returns the hooks and the step object that have a state, by class name. A name that repeats is numbered."""
    hooks: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for hook in [*runner.hooks, *(step for step in runner.steps if not isinstance(step, Hook))]:
        if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
            name = type(hook).__name__
            seen[name] += 1
            hooks[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
    return hooks
