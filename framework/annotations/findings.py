"""Collects the repairs made, and the errors found, while a dataset is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from framework.errors import UserError
from framework.runtime.log import logger

_MAX_KEPT, _MAX_RAISED = 1000, 20


@dataclass
class Findings:
    """The repairs and errors of a dataset. Errors are collected, not raised, so that one pass shows them all.

    Attributes:
        repairs: a message for each kind of repair, and whether it is logged as a warning.
        rereadings: the repairs that change labels, each with the first checkpoint format whose runs made it.
    """

    repairs: list[tuple[str, bool]] = field(default_factory=list)
    rereadings: dict[str, int] = field(default_factory=dict)
    error_count: int = 0
    _errors: dict[str, None] = field(default_factory=dict)

    def repair(self, text: str) -> None:
        self.repairs.append((text, True))

    def reread(self, text: str, since: int = 7) -> None:
        """Records, once, a repair of labels that runs saved before the checkpoint format `since` did not make."""
        if text not in self.rereadings:
            self.repair(text)
        self.rereadings[text] = since

    def note(self, text: str) -> None:
        """Records a message that is logged as information, not as a warning."""
        self.repairs.append((text, False))

    def error(self, text: str) -> None:
        self.error_count += text not in self._errors
        if len(self._errors) < _MAX_KEPT:
            self._errors[text] = None

    def add(self, other: "Findings") -> None:
        """Merges in another split's findings. Splits may share files, so repeated messages are dropped."""
        self.repairs = list(dict.fromkeys([*self.repairs, *other.repairs]))
        for text in other._errors:
            self.error(text)
        self.error_count += other.error_count - len(other._errors)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Records a UserError that the block raises, and carries on after the block."""
        try:
            yield
        except UserError as error:
            self.error(str(error))

    def errors(self, most: int = _MAX_KEPT) -> list[str]:
        rest = self.error_count - most
        return list(self._errors)[:most] + ([f"There are {rest:,} more errors."] if rest > 0 else [])

    def announce(self) -> None:
        """Logs the repairs, and raises the errors."""
        for text, is_warning in self.repairs:
            (logger.warning if is_warning else logger.info)(text)
        if self.error_count:
            raise UserError("\n".join(self.errors(_MAX_RAISED)))
