"""Several optimizers behind the interface of one."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from framework.errors import UserError


class CombinedOptimizer(Optimizer):
    """Steps optimizers that have different parameters. Its groups and its state are theirs, one after another."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = parts
        self.__setstate__({"defaults": {}})  # sets PyTorch's hooks up, which `__init__` would do only with groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {weight: state for part in self.parts for weight, state in part.state.items()}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UserError("A group cannot be added to several optimizers. Name its parameters in SOLVER.PARAM_GROUPS.")

    def state_dict(self) -> dict[str, Any]:
        """Returns PyTorch's layout, with the parameters numbered on through the parts. `parts` has all else of each."""
        merged: dict[str, Any] = {"state": {}, "param_groups": [], "parts": []}
        for part, first in zip(self.parts, self._firsts(), strict=True):
            own = _renumber(part.state_dict(), first)
            merged["state"] |= own.pop("state")
            merged["param_groups"] += own.pop("param_groups")
            merged["parts"].append(own)
        return merged

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for part, first, rest in zip(self.parts, self._firsts(), state_dict["parts"], strict=True):
            own = [next(groups) for _ in part.param_groups]
            numbers = {number for group in own for number in group["params"]}
            state = {number: each for number, each in state_dict["state"].items() if number in numbers}
            part.load_state_dict(_renumber({**rest, "state": state, "param_groups": own}, -first))

    def _firsts(self) -> list[int]:
        """Returns the number of each part's first parameter."""
        counts = [sum(len(group["params"]) for group in part.param_groups) for part in self.parts]
        return [sum(counts[:place]) for place in range(len(counts))]


def _renumber(state_dict: dict[str, Any], offset: int) -> dict[str, Any]:
    groups = [group | {"params": [n + offset for n in group["params"]]} for group in state_dict["param_groups"]]
    state = {number + offset: each for number, each in state_dict["state"].items()}
    return state_dict | {"state": state, "param_groups": groups}
