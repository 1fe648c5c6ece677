"""Parses the files that declare a YOLO dataset's classes and splits: a YAML file, or Darknet's .data and .names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from framework.annotations import limits
from framework.annotations.folder import DataFolder
from framework.annotations.readers.coco.fields import class_name, whole
from framework.annotations.splits import is_role_name
from framework.config.yaml_text import MAX_BYTES, parse_yaml
from framework.errors import UserError

_YAML = (".yaml", ".yml")
_TOOLS_LISTS = ("classes.txt", "obj.names", "labels.txt", "_darknet.labels")
_NAMES_FILES = (".names", ".labels", "classes.txt")


@dataclass(frozen=True)
class Project:
    """What a project file declares.

    `names` has the class names by id, and `entries` each split's folders and image lists as written. `path`,
    `keypoint_shape` and `flips` are the YAML keys `path`, `kpt_shape` and `flip_idx`.
    """

    file: Path
    names: dict[int, str]
    entries: dict[str, list[str]] = field(default_factory=dict)
    path: str = ""
    keypoint_shape: tuple[int, int] = (0, 3)
    flips: list[int] = field(default_factory=list)

    @property
    def blank_ids(self) -> list[int]:
        """The class ids whose lines in a list of names are blank."""
        is_list = self.file.suffix.lower() not in _YAML
        return sorted(set(range(max(self.names))) - self.names.keys()) if is_list else []


def project_files(data: DataFolder) -> list[Path]:
    """Returns the project files of the most informative kind present: YAML, then .data, then lists of names."""
    for suffixes, key in ((_YAML, rb"names[\"']?\s*:"), ((".data",), rb"names\s*=")):
        pattern = re.compile(rb"(^|[\s{,\"'\xbf\xfe\xff])" + key, re.IGNORECASE)
        if files := [file for file in data.files(*suffixes) if pattern.search(data.sample(file))]:
            return files
    return data.files(*_NAMES_FILES) or [file for file in data.files(".txt") if file.name.lower() == "labels.txt"]


def read_project(data: DataFolder, file: Path) -> Project:
    try:
        if file.suffix.lower() in _YAML:
            return _check_class_order(data, _from_yaml(data, file))
        if file.suffix.lower() == ".data":
            return _from_darknet(data, file)
        return _check_class_order(data, Project(file, listed_names(data, file)))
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
    entries = {key: _texts(value, key) for key, value in keys.items() if is_role_name(key) and value}
    shape = [whole(each, "kpt_shape", 10_000) for each in _texts(keys.get("kpt_shape") or ["0", "3"], "kpt_shape")]
    if len(shape) != 2 or shape[1] not in (2, 3):
        raise ValueError("needs `kpt_shape` as the number of points and 2 or 3, such as [17, 3].")
    flips = [whole(each, "flip_idx", shape[0] or 10_000) for each in _texts(keys.get("flip_idx") or [], "flip_idx")]
    return Project(file, declared, entries, str(keys.get("path") or ""), (shape[0], shape[1]), flips)


def _check_class_order(data: DataFolder, project: Project, own_list: Path | None = None) -> Project:
    """Returns `project` after checking it against a labelling tool's class list, by which the labels were numbered."""
    ids = {name.casefold(): key for key, name in project.names.items()}
    for file in (each for each in data.files(*_TOOLS_LISTS) if each.name.lower() in _TOOLS_LISTS and each != own_list):
        for key, theirs in (listed_names(data, file) if data.sample(file).strip() else {}).items():
            ours = project.names.get(key)
            if ours and theirs.casefold() in ids and ours.casefold() != theirs.casefold():
                raise ValueError(
                    f"has {ours!r} as class {key}, but {file} has {theirs!r}. Name as --data the one that the labels "
                    "were made with, or correct the other."
                )
    return project


def _from_darknet(data: DataFolder, file: Path) -> Project:
    pairs = (line.partition("=") for line in data.read_lines(file, limits.LABEL_FILE_BYTES) if not line.startswith("#"))
    keys = {key.strip().lower(): value.strip() for key, _, value in pairs}
    wanted = PureWindowsPath(keys.get("names", "")).name
    found = [folder / wanted for folder, listing in data.walk(file.parent) if wanted in listing.others]
    if not found:
        raise ValueError(f"names the file {wanted!r} for its classes, which is not in {file.parent}.")
    names = listed_names(data, found[0])
    if keys.get("classes") == str(len(names)):  # so its blank lines do not count
        names = dict(enumerate(names.values()))
    _check_count(keys.get("classes"), "classes", dict.fromkeys(range(max(names) + 1), ""))
    entries = {key: [value] for key, value in keys.items() if is_role_name(key) and key != "eval" and value}
    return _check_class_order(data, Project(file, names, entries), found[0])


def listed_names(data: DataFolder, file: Path) -> dict[int, str]:
    """Returns class names by line number, from 0. A blank line keeps its id, unless the file is double-spaced."""
    lines = list(map(class_name, re.split(r"\r*\n|\r", data.read_text(file, limits.LABEL_FILE_BYTES).strip())))
    if not any(lines):
        raise UserError(f"{file} is empty. It lists the classes, one a line.")
    is_double_spaced = len(lines) > 3 and not any(lines[1::2])
    return {key: name for key, name in enumerate(filter(None, lines) if is_double_spaced else lines) if name}


def _check_count(count: Any, key: str, names: dict[int, str]) -> None:
    if count is not None and whole(count, key) != len(names):
        raise ValueError(f"has {key} {count}, but {len(names)} names. One may be missing, which would shift the rest.")


def _texts(value: Any, key: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"needs `{key}` as one value or a plain list.")
    return [each.strip() for each in values]
