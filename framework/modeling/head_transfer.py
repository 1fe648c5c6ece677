"""Transfers a trained head's rows to a model with other classes, keypoints or values of a field, by their names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.errors import some_of
from framework.modeling.class_names import describe_renamed, pair_names
from framework.runtime.log import logger
from framework.tasks.vocabulary import ObjectField, Vocabulary
from framework.weights.matching import Match

_BACKGROUND = None  # in place of a name
_ONE_MORE = "(one more)"


def match_by_name(
    match: Match, model: nn.Module, trained: Vocabulary, own: Vocabulary, construct: Callable[[Vocabulary], nn.Module]
) -> Match:
    """Returns `match` with the trained rows for each name in both vocabularies, and initial values for the others.

    `construct` builds the model for another vocabulary. Adding one name shows which tensors have a row for each.
    """
    for kind, trained_names, own_names, larger in _named_outputs(trained, own):
        if not (trained_names and own_names) or trained_names == own_names:
            continue
        renamed = describe_renamed(own_names, trained_names) if kind == "classes" else []
        if renamed:
            own_name_of = dict(zip(pair_names(own_names, trained_names), own_names, strict=True))
            trained_names = [own_name_of.get(row, name) for row, name in enumerate(trained_names)]
        state, resized, initial = dict(match.state), dict(match.resized), model.state_dict()
        axes = _per_class_axes(model, construct(larger))
        if not axes and kind not in ("classes", "keypoints"):  # the model does not predict that field
            continue
        is_copied = True
        for name, axis in (axes or _last_layer(model, len(own_names))).items():
            if (values := state.get(name, resized.pop(name, None))) is not None:
                layout = getattr(model, "labels_of_rows", None) if kind == "classes" else None
                source = _names_of_rows(values.shape[axis], trained_names, layout)
                target = _names_of_rows(initial[name].shape[axis], own_names, layout)
                state[name] = _copy_rows(values, source, initial[name].clone(), target, axis)
                is_copied &= bool(source and target)
        new = [name for name in own_names if name not in trained_names or not is_copied]
        reset = f" These start untrained: {some_of(map(repr, new))}." if new else ""
        taken = f" It takes {some_of(renamed)}." if renamed and is_copied else ""
        kept = f"{len(own_names) - len(new)} of the {len(own_names)} {kind}"
        logger.info(f"The head keeps its trained rows for {kept}.{taken}{reset}")
        match = replace(match, state=state, resized=resized)
    return match


def _named_outputs(trained: Vocabulary, own: Vocabulary) -> Iterator[tuple[str, list[str], list[str], Vocabulary]]:
    """Yields each kind of output, with its trained and its own names, and `own` with one more name of that kind."""
    yield "classes", trained.classes, own.classes, replace(own, classes=[*own.classes, _ONE_MORE])
    yield "keypoints", trained.keypoints, own.keypoints, replace(own, keypoints=[*own.keypoints, _ONE_MORE])
    for name, field in own.object_fields.items():
        if field.kind == "text" and (known := trained.object_fields.get(name)):
            larger = replace(
                own, object_fields=own.object_fields | {name: ObjectField("text", [*field.values, _ONE_MORE])}
            )
            yield f"values of `{name}`", list(known.values), list(field.values), larger


def _per_class_axes(model: nn.Module, larger: nn.Module) -> dict[str, int]:
    """Returns the axis of each tensor that is longer in `larger`, the same model with one more name."""
    larger_state = larger.state_dict()
    return {
        name: axis
        for name, values in model.state_dict().items()
        if isinstance(values, Tensor) and name in larger_state and not is_lazy(values)
        for axis, (size, other) in enumerate(zip(values.shape, larger_state[name].shape, strict=False))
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


def _copy_rows(
    trained: Tensor, source: list[str | None], initial: Tensor, target: list[str | None], axis: int
) -> Tensor:
    rows = defaultdict(list)
    for row, name in enumerate(source):
        rows[name].append(row)
    if pairs := [(row, rows[name].pop(0)) for row, name in enumerate(target) if rows[name]]:
        to_rows, from_rows = torch.tensor(pairs).T
        initial.index_copy_(axis, to_rows, trained.index_select(axis, from_rows).to(initial.dtype))
    return initial
