"""Tells a split's role (training, validation or test) from its name."""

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
    """Returns "train", "val", "test" or None, from a word in a name such as `seg_train` or `VOC2012/val`."""
    for part in reversed(name.split("/")):
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower())
        if role := next(filter(None, map(_ROLE_OF_WORD.get, words)), None):
            return role
    return None


def is_role_name(name: str) -> bool:
    """Returns whether a name is only a role's word and perhaps a year, as `valid` and `train2017` are."""
    return re.sub(r"\d{4}$", "", name.lower()) in _ROLE_OF_WORD


def split_of_folder(folder: Path, root: Path) -> str:
    """Returns the innermost name between `root` and `folder` that has a role, or "all" if none has."""
    return next(filter(role_of, reversed(folder.relative_to(root).parts)), "all")


def name_splits(sources: Iterable[tuple[str, Path]], root: Path) -> dict[str, Path]:
    """Returns each source's path by split name.

    A source keeps its own name, unless only a folder above it has a role. Sources whose names clash are named by their
    paths from `root`.
    """
    named = []
    for name, path in sources:
        folders = path.relative_to(root).parts if path.is_dir() else path.relative_to(root).parts[:-1]
        named.append((next(filter(role_of, [name, *reversed(folders)]), name), path))
    counts = Counter(name.lower() for name, _ in named)
    return {name if counts[name.lower()] == 1 else path.relative_to(root).as_posix(): path for name, path in named}


def matching_splits(names: Collection[str], wanted: str) -> list[str]:
    """Returns the split names that `wanted` could mean. Without a year, it means the latest year."""
    if wanted in names:
        return [wanted]
    if dated := [name for name in names if re.fullmatch(rf"{re.escape(wanted)}(\d{{4}})?", name, re.IGNORECASE)]:
        return [max(dated, key=str.lower)]
    role = _ROLE_OF_WORD.get(wanted.lower()) if wanted.lower() != "trainval" else None
    found = [name for name in names if role and role_of(name) == role]
    found = [name for name in found if "trainval" not in name.lower()] or found
    return list(filter(is_role_name, found)) or found
