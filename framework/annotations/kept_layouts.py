"""Lets a resumed run read its data as it did at its first start, whatever has been put into the folder since."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from framework.errors import UserError
from framework.runtime.log import logger

if TYPE_CHECKING:
    from framework.annotations.layout import Layout

T = TypeVar("T")

_MOST_TRIED = 24


@dataclass
class _Attempt(Generic[T]):
    """One attempt at building datasets.

    Attributes:
        kept: the layouts that `recognise` has to return, by the data's absolute path.
        others: for any other data that it is asked about, a function that lists the ways to read it.
        lines: what was logged meanwhile. Only the attempt that is used shows it.
    """

    kept: Mapping[str, Layout]
    others: dict[str, Callable[[], list[Layout]]] = field(default_factory=dict)
    lines: list[logging.LogRecord] = field(default_factory=list)
    outcome: T | UserError = field(init=False)


# Datasets call `recognise` from their constructors, which a plugin may wrap, so no argument reaches it.
_current: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def kept_layout(path: Path, list_others: Callable[[], list[Layout]]) -> Layout | None:
    """Returns the layout that a resuming run wants for `path`. If it has none, tells the run what it could try."""
    if (attempt := _current.get()) is None:
        return None
    if (key := os.path.abspath(path)) not in attempt.kept:
        attempt.others[key] = list_others
    return attempt.kept.get(key)


class KeptLayouts:
    """The layouts that a resumed run reads in place of those that a new run would. They are found by trial."""

    def __init__(self) -> None:
        self._kept: Mapping[str, Layout] = {}

    def build(self, build: Callable[[], T], is_same: Callable[[T], bool]) -> T:
        """Returns what `build` gives with the layouts for which `is_same` holds, or else with a new run's."""
        used = _try(build, self._kept)
        options = [[(path, each) for each in (None, *others())] for path, others in used.others.items()]
        has_choice = isinstance(used.outcome, UserError) or any(len(each) > 2 for each in options)
        if has_choice and not _is_right(used, is_same):
            for choice in itertools.islice(itertools.product(*options), 1, _MOST_TRIED):
                kept = {path: replace(each, notes=((_describe(each), True),)) for path, each in choice if each}
                if _is_right(attempt := _try(build, {**self._kept, **kept}), is_same):
                    used = attempt
                    break
        self._kept = used.kept
        for line in used.lines:
            logger.handle(line)
        if isinstance(used.outcome, UserError):
            raise used.outcome
        return used.outcome


def _try(build: Callable[[], T], kept: Mapping[str, Layout]) -> _Attempt[T]:
    attempt = _Attempt[T](kept)

    def hold_back(line: logging.LogRecord) -> bool:
        if len(logger.filters) == depth:  # else a block within has muted the log
            attempt.lines.append(line)
        return False

    token = _current.set(attempt)
    logger.addFilter(hold_back)
    depth = len(logger.filters)
    try:
        attempt.outcome = build()
    except UserError as error:
        attempt.outcome = error
    finally:
        logger.removeFilter(hold_back)
        _current.reset(token)
    return attempt


def _is_right(attempt: _Attempt[T], is_same: Callable[[T], bool]) -> bool:
    return not isinstance(attempt.outcome, UserError) and is_same(attempt.outcome)


def _describe(layout: Layout) -> str:
    return (
        f"This run keeps reading {layout}, as at its first start, and passes over any other labels in "
        f"{layout.data.root}. To train on those, start a new run, with another OUTPUT_DIR."
    )
