"""Finds the annotation files that no reader would recognise, because they are empty, cut short or overwritten.

A reader takes them for its own, so that reading their split is an error. Otherwise the split would seem absent.
"""

import json
import re
from collections.abc import Container
from pathlib import Path

from framework.annotations.folder import DataFolder
from framework.annotations.readers.xml_file import read_xml
from framework.annotations.splits import is_role_name, role_of
from framework.errors import UserError

_PARSED_BYTES = 1 << 20  # of a larger file, only the ends are looked at
_LAST_BYTE = {".json": (b"}", b"]"), ".jsonl": (b"}",), ".xml": (b">",)}
_NO_TABLE = re.compile(rb"\s*(version https://git-lfs|<)")  # what a failed download leaves: a pointer, or a web page


def with_damaged(data: DataFolder, files: list[Path], image_stems: Container[str] = ()) -> list[Path]:
    """Returns a reader's `files`, followed by the damaged ones of each kind of split that has none of them.

    Such a file has their suffix. It is named as they are, but for a split's word and numbers, or after an image.
    """

    def role(file: Path) -> str | None:
        return role_of(file.relative_to(data.root).as_posix())

    def belongs(file: Path) -> bool:
        return _name_without_split(file) in names or is_role_name(file.stem) or file.stem in image_stems

    # An empty text file is an image with no objects.
    if not (suffixes := {file.suffix.lower() for file in files} - {".txt"}):
        return files
    known, names = set(files), set(map(_name_without_split, files))
    if not (others := [file for file in data.files(*suffixes) if file not in known and role(file) and belongs(file)]):
        return files
    roles = set(map(role, files))
    return [*files, *(file for file in others if role(file) not in roles and _is_damaged(data, file))]


def _is_damaged(data: DataFolder, file: Path) -> bool:
    """Returns whether a JSON, XML or table file holds no record, or is not whole."""
    suffix, sample = file.suffix.lower(), data.sample(file)
    if suffix not in _LAST_BYTE:
        whole_lines = [line for line in re.split(rb"[\r\n]", sample)[:-1] if line.strip()]
        return len(whole_lines) < 2 or bool(_NO_TABLE.match(sample))
    if data.watch(file) > _PARSED_BYTES:
        return not sample.rstrip().endswith(_LAST_BYTE[suffix])
    try:
        if suffix == ".xml":
            return read_xml(data, file, _PARSED_BYTES) is None
        return not json.loads(data.read_bytes(file))
    except json.JSONDecodeError as error:
        return error.msg != "Extra data"  # which means a record on each line
    except (UserError, ValueError, RecursionError):
        return True


def _name_without_split(file: Path) -> tuple[str, ...]:
    return tuple(word for word in re.findall(r"[^\W\d_]+", file.stem.lower()) if not is_role_name(word))
