"""Carrying a trained head over to other classes or keypoints, by their names."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.errors import some_of
from framework.runtime.log import logger
from framework.tasks.vocabulary import Vocabulary
from framework.weights.matching import Match

_BACKGROUND = None  # in place of a name


def match_by_name(
    match: Match, model: nn.Module, trained: Vocabulary, own: Vocabulary, construct: Callable[[Vocabulary], nn.Module]
) -> Match:
    """Returns the match with the trained rows of each name that both have, and the model's first values for the rest.

    `construct` builds the model for other names, which shows the tensors that have a row for each.
    """
    for kind in ("classes", "keypoints"):
        theirs, ours = getattr(trained, kind), getattr(own, kind)
        if not (theirs and ours) or theirs == ours:
            continue
        state, resized, first = dict(match.state), dict(match.resized), model.state_dict()
        axes = _axes_that_grow(model, construct(replace(own, **{kind: [*ours, "(one more)"]})))
        is_carried = True
        for name, axis in (axes or _last_layer(model, len(ours))).items():
            if (values := state.get(name, resized.pop(name, None))) is not None:
                layout = getattr(model, "labels_of_rows", None) if kind == "classes" else None
                source = _names_of_rows(values.shape[axis], theirs, layout)
                target = _names_of_rows(first[name].shape[axis], ours, layout)
                state[name] = _carried(values, source, first[name].clone(), target, axis)
                is_carried &= bool(source and target)
        new = [name for name in ours if name not in theirs or not is_carried]
        reset = f" These start untrained: {some_of(map(repr, new))}." if new else ""
        logger.info(f"The head keeps its trained rows for {len(ours) - len(new)} of the {len(ours)} {kind}.{reset}")
        match = replace(match, state=state, resized=resized)
    return match


def _axes_that_grow(model: nn.Module, larger: nn.Module) -> dict[str, int]:
    theirs = larger.state_dict()
    return {
        name: axis
        for name, values in model.state_dict().items()
        if isinstance(values, Tensor) and name in theirs and not is_lazy(values)
        for axis, (size, other) in enumerate(zip(values.shape, theirs[name].shape, strict=False))
        if size != other
    }


def _last_layer(model: nn.Module, count: int) -> dict[str, int]:
    """Returns the tensors of the last layer with `count` outputs, for a model whose size is fixed."""
    names = [name for name, weight in model.named_parameters() if not is_lazy(weight) and weight.shape[:1] == (count,)]
    return {name: 0 for name in names if name.rpartition(".")[0] == names[-1].rpartition(".")[0]}


def _names_of_rows(rows: int, names: Sequence[str], layout: Callable[[int, int], list[int]] | None) -> list[str | None]:
    """Returns the name that each row is for, or nothing if the model does not say how they are laid out."""
    labels = layout(rows, len(names)) if layout else range(rows) if rows == len(names) else ()
    return [names[label] if label >= 0 else _BACKGROUND for label in labels]


def _carried(trained: Tensor, source: list[str | None], first: Tensor, target: list[str | None], axis: int) -> Tensor:
    rows = defaultdict(list)
    for row, name in enumerate(source):
        rows[name].append(row)
    if pairs := [(row, rows[name].pop(0)) for row, name in enumerate(target) if rows[name]]:
        ours, theirs = torch.tensor(pairs).T
        first.index_copy_(axis, ours, trained.index_select(axis, theirs).to(first.dtype))
    return first
