"""Writes a plan as a config file with comments, and keeps a planned run's. Importing this does not import torch."""

import hashlib
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from framework.config.dump import dump_yaml
from framework.config.node import Config, get_cfg
from framework.config.values import convert, guess, plain
from framework.config.yaml_text import Text
from framework.credentials.masking import mask_secrets
from framework.errors import UserError
from framework.io.files import require_ours, write_text
from framework.tasks.plan import Plan

PLAN = "plan.yaml"

_HEADING = "# Planned by Visionrig. This is an ordinary config, which you may edit. Checksum: "
_WIDTH = 120


def write_plan(file: Path, make_plan: Callable[[], Plan], overrides: Sequence[str], remedy: str) -> str:
    """Writes a plan with the KEY VALUE pairs in it, and returns its text. It replaces only a plan that is unedited."""
    require_ours(file, is_unedited, remedy)
    body = "".join(_lines(_with_overrides(make_plan(), overrides)))
    write_text(file, f"{_HEADING}{_checksum(body)}\n{body}")
    return body


def typed_config(overrides: Sequence[str]) -> Config:
    """Returns the defaults with the KEY VALUE pairs, but for those that reach into a list, which the plan gives."""
    typed = get_cfg()
    typed.merge_from_list(without_list_entries(overrides))
    return typed


def data_root(typed: Config) -> Path:
    """Returns the absolute path of the data to plan for, which has to exist."""
    root = convert(typed.DATASETS.ROOT, Path)
    if not root.exists():
        raise UserError(f"The data folder {root} does not exist. Check --data or DATASETS.ROOT.")
    return root


def without_list_entries(overrides: Sequence[str], kept: str = "") -> list[str]:
    """Drops the pairs whose key picks a list's entry by its number, unless it is in the section `kept`."""
    pairs = (overrides[start : start + 2] for start in range(0, len(overrides), 2))
    is_entry = re.compile(rf"(?!{kept}\.)[A-Z_.]+\.\d+(\.|$)").match
    return [word for pair in pairs if not is_entry(pair[0]) for word in pair]


def is_unedited(file: Path) -> bool:
    """Tells whether the file is a plan as it was written."""
    heading, _, body = file.read_text(encoding="utf-8", errors="replace").partition("\n")
    return heading == _HEADING + _checksum(body)


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def _with_overrides(plan: Plan, overrides: Sequence[str]) -> Plan:
    """Returns the plan with the typed values in place of its own, without secrets and with absolute paths."""
    typed = typed_config(overrides)
    given: dict[str, Any] = {}
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        given |= _leaves(key, guess(Text(value)))
    for key in given.keys() & {"PLUGINS", "DATASETS.ROOT", "OUTPUT_DIR"}:
        given[key] = typed.at(key) if key == "PLUGINS" else str(convert(typed.at(key), Path))
    kept = {key: each for key, each in plan.settings.items() if key not in given}
    if "MODEL.NAME" in given and given["MODEL.NAME"] != plan.settings.get("MODEL.NAME", (None,))[0]:
        kept = {key: each for key, each in kept.items() if not key.startswith("MODEL.ARGS")}
    settings = {key: (value, "As given.") for key, value in mask_secrets(plain(given)).items()}
    return Plan(plan.base, plan.reason, kept | settings, plan.notes)


def _leaves(key: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, dict) and value) or key.endswith("ARGS"):
        return {key: value}
    return {name: leaf for inner, each in value.items() for name, leaf in _leaves(f"{key}.{inner}", each).items()}


def _lines(plan: Plan) -> Iterator[str]:
    for note in plan.notes:
        yield from _comment(note, "")
    yield "\n"
    yield from _entry("_BASE_", plan.base, plan.reason, "")
    sections: dict[str, list[str]] = {}
    for key in plan.settings:
        sections.setdefault(key.partition(".")[0], []).append(key)
    for section, keys in sections.items():
        if section in keys:  # a key of its own, such as SEED
            yield from (line for key in keys for line in _entry(key, *plan.settings[key], ""))
        else:
            yield f"{section}:\n"
            yield from (line for key in keys for line in _entry(key.partition(".")[2], *plan.settings[key], "  "))


def _entry(key: str, value: Any, reason: str, indent: str) -> Iterator[str]:
    yield from _comment(reason, indent)
    on_one_line = dump_yaml({key: value}, default_flow_style=True, width=float("inf")).strip()[1:-1]
    yield f"{indent}{on_one_line}\n"


def _comment(text: str, indent: str) -> Iterator[str]:
    """Yields a text as comment lines. A line break in a class's or a folder's name cannot end the comment."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    for line in textwrap.wrap(printable, _WIDTH - len(indent) - 2, break_long_words=False, break_on_hyphens=False):
        yield f"{indent}# {line}\n"
