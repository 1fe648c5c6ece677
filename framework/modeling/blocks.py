"""Finds a model's blocks: the units that FSDP gathers, and activation checkpointing recomputes, one at a time."""

from collections import Counter
from collections.abc import Callable, Sequence

from torch import nn

from framework.errors import UserError, suggest

_CONTAINERS = (nn.Sequential, nn.ModuleList)


def find_blocks(model: nn.Module, class_names: Sequence[str]) -> list[nn.Module]:
    """Returns the modules of the named classes or, with no names, those repeated in lists, as in a ResNet or a ViT."""
    if class_names:
        present = {type(module).__name__ for module in model.modules() if module is not model}
        if unknown := [name for name in class_names if name not in present]:
            raise UserError(f"MODEL.BLOCKS: the model has no {unknown[0]}. {suggest(unknown[0], present)}")
        return _outermost(model, lambda module: type(module).__name__ in class_names)

    listed = [
        child
        for module in model.modules()
        if isinstance(module, _CONTAINERS)
        for child in module.children()
        if type(child).forward is not nn.Module.forward and any(True for _ in child.parameters())
    ]
    counts = Counter(map(type, listed))
    repeated = {module for module in listed if counts[type(module)] > 1}
    # A stage is repeated too, but may hold most of the weights. A single layer is too little to be worth it.
    composite = {module for module in repeated if module._modules and not isinstance(module, _CONTAINERS)}
    innermost = {module for module in composite if sum(inner in composite for inner in module.modules()) == 1}
    return _outermost(model, (innermost or repeated).__contains__)


def _outermost(model: nn.Module, is_block: Callable[[nn.Module], bool]) -> list[nn.Module]:
    found = (
        each for child in model.children() for each in ([child] if is_block(child) else _outermost(child, is_block))
    )
    return list(dict.fromkeys(found))
