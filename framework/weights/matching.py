"""Matches a weight file's tensors to a model's, by name and shape."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.errors import UserError, some_of
from framework.runtime.log import logger
from framework.weights.weight_file import Weights

# What DistributedDataParallel and torch.compile put into the names.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


@dataclass(frozen=True)
class Match:
    """Describes how a weight file fits a model.

    Attributes:
        state: what can be loaded, under the model's names.
        missing: the model's tensors that the file lacks.
        resized: the file's tensors that differ only in their number of outputs, under the model's names.
        unused: the file's tensors that have no place in the model.
        surplus: those of `unused` that belong inside a part of the model, as a deeper ResNet's extra blocks do.
    """

    source: str
    state: dict[str, Any]
    missing: list[str]
    resized: dict[str, Tensor]
    unused: list[str]
    surplus: list[str]

    def require_complete(self, advice: str) -> None:
        """Raises a UserError, ending in `advice`, unless the file has exactly the model's tensors and shapes."""
        if self.resized:
            raise UserError(f"{self.source} is for another number of classes: {self._shapes(2)}. {advice}")
        if self.missing:
            raise UserError(f"{self.source} lacks {len(self.missing)} tensors: {some_of(self.missing)}. {advice}")
        if self.surplus:
            raise UserError(f"{self.source} is for a larger model, with {some_of(self.surplus)}. {advice}")

    def load_into(self, model: nn.Module, what: str) -> None:
        model.load_state_dict(self.state, strict=False)
        unused = f" Not used: {some_of(self.unused)}." if self.unused else ""
        logger.info(
            f"Loaded {len(self.state)} of {what}'s {len(model.state_dict())} tensors from {self.source}.{unused}"
        )
        if self.resized:
            logger.warning(f"The head is reset for another number of classes: {self._shapes()}.")
        if self.missing:
            logger.warning(f"{self.source} lacks these, which keep their first values: {some_of(self.missing)}.")

    def _shapes(self, limit: int = 5) -> str:
        return some_of((f"{name} is {_shape(value)} in the file" for name, value in self.resized.items()), limit)


def match_weights(model: nn.Module, weights: Weights, prefix: str = "") -> Match:
    """Pairs the file's tensors with the model's. An unknown key goes through the model's `rename_weight`, if any.

    If the file has the model's tensors under `prefix`, it is a larger model's, and only that part is used.
    Any layer with a `check_weights` may refuse the file, and the file need not have the model's `optional_tensors`.
    """
    for layer in model.modules():
        if check := getattr(layer, "check_weights", None):
            check(weights)
    own = model.state_dict()
    own_names = {_WRAPPERS.sub("", name): name for name in own}
    rename = getattr(model, "rename_weight", lambda key: key)
    parts = {name.partition(".")[0] for name in own_names}
    in_file = {_WRAPPERS.sub("", str(key)) for key in weights.state}
    prefix = prefix if any(prefix + name in in_file for name in own_names) else ""
    head = getattr(model, "head_name", None)  # a backbone's file usually has the head that the backbone left out
    transposed = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, nn.ConvTranspose2d)}
    stems = {f"{name}.weight": layer for name, layer in model.named_modules() if "adapt_weight" in vars(layer)}

    state, resized, unused, surplus = {}, {}, [], []
    for original, value in weights.state.items():
        key = _WRAPPERS.sub("", str(original))
        if not key.startswith(prefix):
            unused.append(original)
            continue
        key = key.removeprefix(prefix)
        key = key if key in own_names else rename(key)
        if key not in own_names:
            unused.append(original)
            if key.partition(".")[0] in parts and not _is_counter(key) and key.rpartition(".")[0] != head:
                surplus.append(original)
            continue
        name = own_names[key]
        if name in stems and isinstance(value, Tensor):
            value = vars(stems[name])["adapt_weight"](value)
        file_shape = _shape(value)
        model_shape = file_shape if is_lazy(own[name]) else _shape(own[name])
        if file_shape == model_shape:
            state[name] = value
        elif len(file_shape) == len(model_shape) and _input_shape(file_shape, name in transposed) == _input_shape(
            model_shape, name in transposed
        ):
            resized[name] = value
        else:
            raise UserError(
                f"{weights.source} is for another model: {name} is {file_shape} there and {model_shape} here."
            )
    if not state:
        raise UserError(
            f"No tensor of {weights.source} fits the model. The file has {some_of(weights.state, 3)}; "
            f"the model has {some_of(own, 3)}."
        )
    found = {*state, *resized, *getattr(model, "optional_tensors", ())}
    missing = [name for name in own if name not in found and not _is_counter(name)]
    return Match(weights.source, state, missing, resized, unused, surplus)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def _input_shape(shape: tuple[int, ...], is_transposed: bool) -> tuple[int, ...]:
    """Returns a weight's shape without its number of outputs, which a transposed convolution has second."""
    return shape[:1] + shape[2:] if is_transposed else shape[1:]


def _is_counter(name: str) -> bool:
    """Tells whether this is BatchNorm's step counter, which older files and frozen layers lack."""
    return name.endswith("num_batches_tracked")
