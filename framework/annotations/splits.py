"""Telling training, validation and test data apart by their names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

_WORDS = {
    "train": ("train", "training", "trainset", "trainval"),
    "val": ("val", "valid", "validation", "validate", "valset", "dev", "eval"),
    "test": ("test", "testing", "testset"),
}
_ROLE_OF_WORD = {word: role for role, words in _WORDS.items() for word in words}


def role_of(name: str) -> str | None:
    """`train`, `val` or `test`, by a word in a name such as `seg_train` or `VOC2012/val`."""
    for part in reversed(name.split("/")):
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower())
        if role := next(filter(None, map(_ROLE_OF_WORD.get, words)), None):
            return role
    return None


def is_plain(name: str) -> bool:
    """Whether it says nothing but the role, and perhaps a year."""
    return re.sub(r"\d{4}$", "", name.lower()) in _ROLE_OF_WORD


def named_splits(sources: Iterable[tuple[str, Path]], root: Path) -> dict[str, Path]:
    """Each source under its own name, or its folder's if only that has a role. Those that clash get their paths."""
    named = []
    for name, path in sources:
        folders = path.relative_to(root).parts if path.is_dir() else path.relative_to(root).parts[:-1]
        named.append((next(filter(role_of, [name, *reversed(folders)]), name), path))
    counts = Counter(name.lower() for name, _ in named)
    return {name if counts[name.lower()] == 1 else path.relative_to(root).as_posix(): path for name, path in named}


def candidates(names: Collection[str], wanted: str) -> list[str]:
    """The splits that `wanted` may mean. It may leave out the year, to mean the latest."""
    if wanted in names:
        return [wanted]
    if dated := [name for name in names if re.fullmatch(rf"{re.escape(wanted)}(\d{{4}})?", name, re.IGNORECASE)]:
        return [max(dated, key=str.lower)]
    role = _ROLE_OF_WORD.get(wanted.lower()) if wanted.lower() != "trainval" else None
    found = [name for name in names if role and role_of(name) == role]
    found = [name for name in found if "trainval" not in name.lower()] or found
    return list(filter(is_plain, found)) or found
