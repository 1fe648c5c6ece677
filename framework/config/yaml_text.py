"""Parses YAML, keeping scalars as text and recording each key's line number.

YAML's own typing reads `1e-4` as a string, `007` as 7 and `no` as false. Here a scalar stays as it was written until it
is converted to the type of its key.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from framework.errors import UserError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded

_STANDARD = "tag:yaml.org,2002:"


class Text(str):
    """A scalar written without quotes, whose type is not yet decided."""


class Section(dict[Any, Any]):
    """A YAML mapping. `origins` has `file:line` for each key."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[Any, str] = {}


def as_key(text: str) -> int | str:
    """Returns an unquoted key as an int if it is a plain integer, as in per-label weights, and otherwise as text."""
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


class _Loader(yaml.SafeLoader):
    """Refuses deep nesting while it parses: the parser's time grows with the square of the depth."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a YAML file.")
    return parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, file: str = "") -> Any:
    """Parses YAML into `Section`s, lists, `Text`, quoted strings and None. `file` is for origins and messages."""
    reader = _Reader(file)
    try:
        root = yaml.compose(content, _Loader)
        return None if root is None else reader.read(root, depth=0)
    except yaml.MarkedYAMLError as error:
        context = ""
        if error.context and error.context_mark:
            context = f" ({error.context}, from line {error.context_mark.line + 1})"
        pasted = "\xa0".encode() in (content.encode(errors="replace") if isinstance(content, str) else content)
        hint = " It has no-break spaces, as text from a web page often does: use plain ones." if pasted else ""
        raise reader.error(error.problem_mark, f"broken YAML: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise reader.error(None, f"not UTF-8 text at position {error.position}. Save it as UTF-8.") from None
    except RecursionError:
        raise reader.error(None, f"nested more than {MAX_DEPTH} deep, the limit for a YAML file.") from None


class _Reader:
    def __init__(self, file: str) -> None:
        self._file = file
        self._values = 0

    def error(self, mark: Any, problem: str) -> UserError:
        return UserError(f"{self._origin(mark)}: {problem}" if self._file else problem)

    def _origin(self, mark: Any) -> str:
        return f"{self._file}:{mark.line + 1}" if self._file and mark else self._file

    def read(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise RecursionError
        if self._values > MAX_VALUES:
            raise self.error(None, f"more than {MAX_VALUES:,} values once aliases are expanded, the limit.")
        kind = node.tag.removeprefix(_STANDARD)
        if kind == node.tag or (kind.startswith("python/") and kind != "python/tuple"):
            raise self.error(node.start_mark, f"the tag {kind} is not allowed: a config holds plain values.")
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        if kind == "null":
            return None
        return node.value if node.style else Text(node.value)

    def _read_mapping(self, node: yaml.MappingNode, depth: int) -> Section:
        section, inherited = Section(), []
        for key, value_node in node.value:
            value = self.read(value_node, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key.start_mark, "a key must be a name.")
            name = key.value if key.style else as_key(key.value)
            if key.tag == f"{_STANDARD}merge":
                inherited += value if isinstance(value, list) else [value]
            elif name in section:
                first = f", first at {section.origins[name]}" if self._file else ""
                raise self.error(key.start_mark, f"{name} is given twice{first}. Keep one, or merge the two.")
            else:
                section[name], section.origins[name] = value, self._origin(key.start_mark)
        for other in inherited:
            if not isinstance(other, Section):
                raise self.error(node.start_mark, "`<<` takes a mapping, or a list of them.")
            for name, value in other.items():
                section.setdefault(name, value)
                section.origins.setdefault(name, other.origins[name])
        return section
