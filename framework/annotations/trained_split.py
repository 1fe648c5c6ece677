"""The record of which images a model has been trained on, and which were held out from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framework.annotations.content import Hashes


def _no_hashes() -> Hashes:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Split:
    """The images that weights have been trained on and validated on, of data that has no validation split.

    Attributes:
        trained, held_out: the hashes of their content.
        by_name: in their place for formats 1 and 2, the fraction and the seed by which the run drew its hold-out.
        is_before_format_7: the run began before format 7, and keeps the rules that its split was drawn by.
        is_evaluated: the weights are only being scored, so data that they have not seen is scored whole.
        draws: the hold-outs drawn under it so far, as bits in hexadecimal, by a digest of the data. Checkpoints keep
            them, since another version of a decoder may find other near copies.
    """

    trained: Hashes = field(default_factory=_no_hashes)
    held_out: Hashes = field(default_factory=_no_hashes)
    by_name: tuple[float, int] | None = None
    is_before_format_7: bool = False
    is_evaluated: bool = False
    draws: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Split":
        trained, held = (np.frombuffer(bytes.fromhex(stored.get(side, "")), "<i8") for side in ("trained", "held_out"))
        is_before_format_7, draws = stored.get("is_before_format_7", False), dict(stored.get("draws", {}))
        return cls(trained, held, stored.get("by_name"), is_before_format_7, draws=draws)

    def stored(self) -> dict[str, Any]:
        """Returns it as plain values, without those that are empty."""
        sides = {side: getattr(self, side).astype("<i8").tobytes().hex() for side in ("trained", "held_out")}
        rules = {"by_name": self.by_name, "is_before_format_7": self.is_before_format_7, "draws": dict(self.draws)}
        return {key: value for key, value in (sides | rules).items() if value}

    def __or__(self, other: "Split") -> "Split":
        trained = np.union1d(self.trained, other.trained)
        held = np.setdiff1d(np.union1d(self.held_out, other.held_out), trained)
        return Split(trained, held, is_before_format_7=self.is_before_format_7 or other.is_before_format_7)

    def has_seen(self, hashes: Hashes) -> bool:
        return self.by_name is not None or bool(np.isin(hashes, self.trained).any())
