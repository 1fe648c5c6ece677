"""Names classes whose ids share a name, and finds the classes that only a test split has."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from framework.errors import some_of

if TYPE_CHECKING:
    from framework.annotations.findings import Findings

Key = TypeVar("Key", int, str)

_WITH_ID = re.compile(r"(.+) \((?:\d+|/\w+/\w+)\)")  # the second kind of id is Open Images'


def distinct_names(
    names: Mapping[Key, str], source: Path, findings: Findings, used: Collection[Key] | None = None
) -> dict[Key, str]:
    """Returns the names by id, with its id after each name that several ids have: `crane (134)` and `crane (517)`.

    That is reported as a repair, for all ids or for those that are `used`.
    """
    counts = Counter(names.values())
    renamed = {key: f"{name} ({key})" for key, name in names.items() if counts[name] > 1}
    if told := [repr(name) for key, name in renamed.items() if used is None or key in used]:
        findings.reread(
            f"{source}: {len(told)} classes share their name with another, and are kept apart by their ids: "
            f"{some_of(told)}. If they are one class, give its labels one id."
        )
    # A new name may be one that a third class has already.
    return distinct_names({**names, **renamed}, source, findings, used) if renamed else dict(names)


def merged_names(own: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Maps each of `distinct_names`' names in `own` to the shared name, if a model's `known` classes have only that."""
    lacking = set(own).difference(known)
    shared = {name: match[1] for name in own if name in lacking and (match := _WITH_ID.fullmatch(name))}
    counts = Counter(shared.values())
    return {name: plain for name, plain in shared.items() if counts[plain] > 1 and plain in known and plain not in own}


def plain_spelling(name: str) -> str:
    """Returns the name without the differences of letter case and punctuation that typing it twice may give."""
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", unicodedata.normalize("NFKC", name).casefold()).rstrip(".,\0")


def untrained_classes(trained: Collection[str], tested: Collection[str]) -> list[str]:
    """Returns the `tested` classes that training lacks, for a format that declares no classes.

    It leaves out another spelling of a trained class, and returns none if no class is shared. Both are mistakes.
    """
    if set(trained).isdisjoint(tested):
        return []
    spellings = set(map(plain_spelling, trained))
    return sorted(name for name in set(tested) if plain_spelling(name) not in spellings)


def describe_untrained(source: object, names: Collection[str]) -> str:
    return (
        f"{source} has {len(names)} classes that no training image has: {some_of(map(repr, names), 20)}. The model "
        "cannot learn to find them, and they count in its scores."
    )
