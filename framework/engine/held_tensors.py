"""Finding the layers and parameters that a step function holds beside the model."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

_DEPTH = 5  # of attributes and items, down to a module
_MOST_ITEMS = 256  # a longer list or dict is data, such as a memory bank, and is not searched
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Held:
    """Holds what the search found, by names such as `step.adapter.weight`. None of it is the model's.

    Attributes:
        parameters: those that no optimizer of the step's own has. A lazy layer's count once it has been called.
        buffers: those of the modules of which some parameter requires a gradient.
        self_trained: the parameters of the step's own optimizers.
    """

    modules: list[nn.Module] = field(default_factory=list)
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    self_trained: set[Tensor] = field(default_factory=set)


def find_held(steps: Sequence[Any], model: nn.Module, optimizer: Optimizer | None = None) -> Held:
    """Searches the steps' attributes, arguments, closures and globals. It does not look into a library's objects."""
    seen = {id(model), id(optimizer)}
    found = [pair for number, step in enumerate(steps) for pair in _search(f"step{number or ''}", step, _DEPTH, seen)]
    if not found:
        return Held()
    modules = {name: value for name, value in found if isinstance(value, nn.Module)}
    self_trained = {weight for _, value in found if isinstance(value, Optimizer) for weight in weights_of(value)}
    parameters = [
        *(pair for name, module in modules.items() for pair in module.named_parameters(name)),
        *((name, value) for name, value in found if isinstance(value, nn.Parameter)),
    ]
    own = _first_names(parameters, {*model.parameters(), *self_trained})
    learning = {weight for weight in own.values() if weight.requires_grad}
    buffers = [
        pair
        for name, module in modules.items()
        if not learning.isdisjoint(module.parameters())
        for pair in module.named_buffers(name)
    ]
    own_buffers = _first_names(buffers, set(model.buffers())) if buffers else {}
    return Held(list(modules.values()), own, own_buffers, self_trained)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _first_names(named: Iterable[tuple[str, Any]], excluded: set[Tensor]) -> dict[str, Any]:
    names: dict[Tensor, str] = {}
    for name, tensor in named:
        if tensor not in excluded and not is_lazy(tensor):
            names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _search(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module | nn.Parameter | Optimizer):
        yield name, value
    for key, member in list(_members(value, is_step=depth == _DEPTH)) if depth else ():
        yield from _search(f"{name}.{key}" if key != "" else name, member, depth - 1, seen)


def _members(value: Any, is_step: bool) -> Iterable[tuple[Any, Any]]:
    """Returns what a value refers to, by name. A member that stands for the value itself has the empty name."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return items if len(value) <= _MOST_ITEMS else ()
    if isinstance(value, functools.partial):
        return [*value.keywords.items(), *enumerate(value.args), ("", value.func)]
    if inspect.ismethod(value):
        return [("", value.__self__)]
    if inspect.isfunction(value):
        return _variables(value).items() if is_step or not _is_library(value.__module__) else ()
    if is_step or isinstance(value, SimpleNamespace) or not _is_library(type(value).__module__):
        internals = _MODULE_INTERNALS if isinstance(value, nn.Module) else ()
        return [(key, member) for key, member in getattr(value, "__dict__", {}).items() if key not in internals]
    return ()


def _variables(function: Any) -> Mapping[str, Any]:
    """Returns the globals and the outer variables that a function names."""
    code, scope = function.__code__, function.__globals__
    variables = {name: scope[name] for name in code.co_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables


@functools.cache
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "framework" or package in sys.stdlib_module_names or "-packages" in file
