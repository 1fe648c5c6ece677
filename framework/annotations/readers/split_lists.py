"""Reads the lists that divide class folders into splits: train.txt and test.txt, or CUB's train_test_split.txt."""

import os
import re
from collections import Counter
from pathlib import Path

from framework.annotations import limits
from framework.annotations.folder import IMAGE_SUFFIXES, DataFolder
from framework.annotations.splits import name_splits, role_of
from framework.errors import UserError

_UP_TO_SUFFIX = re.compile(rf"(.*?({'|'.join(map(re.escape, IMAGE_SUFFIXES))}))[ ,\t].*", re.IGNORECASE)


def find_split_lists(data: DataFolder, classes: list[str]) -> dict[str, Path]:
    """Returns each split's list, or nothing if none is for training. `classes` are the class folders' names."""
    files = [each for each in data.files(".txt") if each.parent.name not in classes and role_of(each.stem)]
    for file in files:
        if file.name == "train_test_split.txt" and file.with_name("images.txt").is_file():
            return {"train": file, "test": file}
    names = set(data.image_names()) if files else set()

    def names_an_image(line: str) -> bool:
        return not set(classes).isdisjoint(_key(line).split("/")[:-1]) or _path(line) in names

    samples = {file: data.sample(file, 4096).decode("utf-8-sig", "replace").strip().splitlines() for file in files}
    lists = [file for file, lines in samples.items() if any(map(names_an_image, lines[:2]))]
    splits = name_splits(((file.stem, file) for file in lists), data.root)
    return splits if "train" in map(role_of, splits) else {}


def listed_in(data: DataFolder, file: Path, split: str, images: list[str]) -> tuple[list[str], list[str]]:
    """Returns the `images` that a split's list names, and the list's lines that match no image.

    `images` are paths that start with the class folder.
    """
    lines = data.read_lines(file, limits.TABLE_BYTES)
    if file.name == "train_test_split.txt":
        paths = dict(line.partition(" ")[::2] for line in data.read_lines(file.with_name("images.txt")))
        rows = [line.split() for line in lines]
        if wrong := [row for row in rows if row[0] not in paths or row[1:] not in (["0"], ["1"])]:
            raise UserError(f"{file}: {' '.join(wrong[0])[:40]!r} is not an id of images.txt, and then 0 or 1.")
        lines = [paths[number] for number, flag in rows if (flag == "1") == (split == "train")]
    stems = Counter(_key(image).rpartition("/")[2] for image in images)
    by_key = {_key(image): image for image in images}
    by_key |= {stem: image for key, image in by_key.items() if stems[stem := key.rpartition("/")[2]] == 1}

    def found(line: str) -> str | None:
        parts = _key(line).split("/")
        return next(filter(None, (by_key.get("/".join(parts[start:])) for start in range(len(parts)))), None)

    has_heading = bool(lines) and not found(lines[0]) and not re.search(r"[/.]", lines[0])
    matches = {line: found(line) for line in lines[has_heading:]}
    return sorted(set(filter(None, matches.values()))), [line for line, image in matches.items() if image is None]


def _path(line: str) -> str:
    """Returns the line without the label that may follow its file's suffix."""
    return _UP_TO_SUFFIX.sub(r"\1", line.strip(), 1).replace("\\", "/") if len(line) < 4096 else line


def _key(line: str) -> str:
    path = _path(line)
    return os.path.splitext(path)[0] if path.lower().endswith(IMAGE_SUFFIXES) else path
