"""The names of a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.errors import some_of


@dataclass(frozen=True)
class ObjectField:
    """Says what a further field of objects holds, and so how a target gives it.

    Attributes:
        kind: `flag` or `text`, which are int64 positions in `values`, with -1 for no value. Or `number`, which is
            float32, with NaN for no value.
        values: the text's categories. A flag's are always False and True, and a number has none.
    """

    kind: str
    values: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.kind not in ("flag", "number", "text") or (self.kind == "text" and not self.values):
            raise ValueError(f"An ObjectField is a `flag`, a `number`, or `text` with its values, not {self!r}.")
        object.__setattr__(self, "values", {"flag": (False, True), "number": ()}.get(self.kind, tuple(self.values)))

    def __str__(self) -> str:
        return f"text ({some_of(map(repr, self.values), 10)})" if self.kind == "text" else f"a {self.kind}"


@dataclass(frozen=True)
class Vocabulary:
    """Names a model's classes, by label, and its keypoints and its objects' further fields.

    Each is empty where there are none, or it is unknown.
    """

    classes: list[str] = field(default_factory=list)
    keypoints: list[str] = field(default_factory=list)
    object_fields: dict[str, ObjectField] = field(default_factory=dict)

    def stored_fields(self) -> dict[str, dict[str, Any]]:
        """Returns `object_fields` as plain values, for a file."""
        return {name: {"kind": each.kind, "values": list(each.values)} for name, each in self.object_fields.items()}
