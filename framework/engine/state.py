"""A Runner's state, apart from the model's weights."""

from collections import Counter
from typing import Any

from framework.engine.runner import Runner


def training_state(runner: Runner) -> dict[str, Any]:
    """No random state is among it: all randomness follows from the seed and the step."""
    return {
        "iter": runner.steps_done,
        "optimizer": runner.optimizer.state_dict(),
        "scheduler": runner.scheduler.state_dict() if runner.scheduler is not None else {},
        "scaler": runner.scaler.state_dict(),
        "hooks": {name: hook.state_dict() for name, hook in _stateful_hooks(runner).items()},
    }


def restore_training_state(runner: Runner, state: dict[str, Any]) -> None:
    runner.steps_done = state["iter"]
    runner.optimizer.load_state_dict(state["optimizer"])
    if runner.scheduler is not None:
        runner.scheduler.load_state_dict(state["scheduler"])
    if state["scaler"]:
        runner.scaler.load_state_dict(state["scaler"])
    for name, hook in _stateful_hooks(runner).items():
        if name in state["hooks"]:
            hook.load_state_dict(state["hooks"][name])
        else:
            runner.logger.warning(f"The checkpoint has no state for the hook {name}, which starts afresh.")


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
