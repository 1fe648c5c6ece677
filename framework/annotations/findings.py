"""What reading a dataset has mended, and what it could not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from framework.errors import UserError
from framework.runtime.log import logger

_MOST_KEPT, _MOST_RAISED = 1000, 20


@dataclass
class Findings:
    """Reading goes on after an error, so that one pass shows them all.

    Attributes:
        repairs: a counted line for each kind, with whether it is worth a warning.
        rereadings: those of them that change labels, and that runs before format 4 went without.
    """

    repairs: list[tuple[str, bool]] = field(default_factory=list)
    rereadings: list[str] = field(default_factory=list)
    error_count: int = 0
    _errors: dict[str, None] = field(default_factory=dict)

    def repair(self, text: str) -> None:
        self.repairs.append((text, True))

    def reread(self, text: str) -> None:
        self.repair(text)
        self.rereadings.append(text)

    def note(self, text: str) -> None:
        self.repairs.append((text, False))

    def error(self, text: str) -> None:
        self.error_count += text not in self._errors
        if len(self._errors) < _MOST_KEPT:
            self._errors[text] = None

    def add(self, other: "Findings") -> None:
        """Without what is here already, as it is where two splits share their files."""
        self.repairs = list(dict.fromkeys([*self.repairs, *other.repairs]))
        for text in other._errors:
            self.error(text)
        self.error_count += other.error_count - len(other._errors)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A UserError ends only the block."""
        try:
            yield
        except UserError as error:
            self.error(str(error))

    def errors(self, most: int = _MOST_KEPT) -> list[str]:
        rest = self.error_count - most
        return list(self._errors)[:most] + [f"There are {rest:,} more errors."] * (rest > 0)

    def announce(self) -> None:
        """Logs the repairs, and raises the errors."""
        for text, is_warning in self.repairs:
            (logger.warning if is_warning else logger.info)(text)
        if self.error_count:
            raise UserError("\n".join(self.errors(_MOST_RAISED)))
