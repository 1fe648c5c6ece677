"""What a YOLO dataset's YAML file, or Darknet's .data and .names files, declare."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from framework.annotations import limits
from framework.annotations.coco_fields import class_name, whole
from framework.annotations.folder import DataFolder
from framework.annotations.splits import is_plain
from framework.config.yaml_text import MAX_BYTES, parse_yaml
from framework.errors import UserError

_NAMES_FILES = (".names", ".labels", "classes.txt")


@dataclass(frozen=True)
class Project:
    """`entries` has each split's folders and lists of images, as they are written."""

    file: Path
    names: dict[int, str]
    entries: dict[str, list[str]] = field(default_factory=dict)
    path: str = ""
    keypoint_shape: tuple[int, int] = (0, 3)
    flips: list[int] = field(default_factory=list)


def project_files(data: DataFolder) -> list[Path]:
    """Of the kind that says most."""
    for suffixes, key in (((".yaml", ".yml"), rb"names[\"']?\s*:"), ((".data",), rb"names\s*=")):
        pattern = re.compile(rb"(^|[\s{,\"'\xbf\xfe\xff])" + key, re.IGNORECASE)
        if files := [file for file in data.files(*suffixes) if pattern.search(data.sample(file))]:
            return files
    return data.files(*_NAMES_FILES)


def read_project(data: DataFolder, file: Path) -> Project:
    try:
        if file.suffix.lower() in (".yaml", ".yml"):
            return _from_yaml(data, file)
        return _from_darknet(data, file) if file.suffix.lower() == ".data" else Project(file, _listed(data, file))
    except ValueError as error:
        raise UserError(f"{file} {error}") from None


def _from_yaml(data: DataFolder, file: Path) -> Project:
    content = parse_yaml(data.read_bytes(file, MAX_BYTES), str(file))
    keys = {str(key).lower(): value for key, value in content.items()} if isinstance(content, Mapping) else {}
    names = keys.get("names")
    by_id = dict(enumerate(names)) if isinstance(names, list) else names
    if not by_id or not isinstance(by_id, Mapping) or not all(isinstance(name, str) for name in by_id.values()):
        raise ValueError("needs `names` as a list, such as [cat, dog], or as a map, such as {0: cat, 1: dog}.")
    declared = {whole(key, "the class", limits.CLASS_ID): class_name(name) for key, name in by_id.items()}
    _check_count(keys.get("nc"), "nc", declared)
    entries = {key: _texts(value, key) for key, value in keys.items() if is_plain(key) and value}
    shape = [whole(each, "kpt_shape", 10_000) for each in _texts(keys.get("kpt_shape") or ["0", "3"], "kpt_shape")]
    if len(shape) != 2 or shape[1] not in (2, 3):
        raise ValueError("needs `kpt_shape` as the number of points and 2 or 3, such as [17, 3].")
    flips = [whole(each, "flip_idx", shape[0] or 10_000) for each in _texts(keys.get("flip_idx") or [], "flip_idx")]
    return Project(file, declared, entries, str(keys.get("path") or ""), (shape[0], shape[1]), flips)


def _from_darknet(data: DataFolder, file: Path) -> Project:
    pairs = (line.partition("=") for line in data.read_lines(file, limits.PAGE_BYTES) if not line.startswith("#"))
    keys = {key.strip().lower(): value.strip() for key, _, value in pairs}
    wanted = PureWindowsPath(keys.get("names", "")).name
    found = [folder / wanted for folder, listing in data.walk(file.parent) if wanted in listing.others]
    if not found:
        raise ValueError(f"names the file {wanted!r} for its classes, which is not in {file.parent}.")
    names = _listed(data, found[0])
    _check_count(keys.get("classes"), "classes", names)
    return Project(
        file, names, {key: [value] for key, value in keys.items() if is_plain(key) and key != "eval" and value}
    )


def _listed(data: DataFolder, file: Path) -> dict[int, str]:
    names = data.read_lines(file, limits.PAGE_BYTES)
    if not names:
        raise UserError(f"{file} is empty. It lists the classes, one a line.")
    return dict(enumerate(map(class_name, names)))


def _check_count(count: Any, key: str, names: dict[int, str]) -> None:
    if count is not None and whole(count, key) != len(names):
        raise ValueError(f"has {key} {count}, but {len(names)} names. One may be missing, which would shift the rest.")


def _texts(value: Any, key: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"needs `{key}` as one value or a plain list.")
    return [each.strip() for each in values]
