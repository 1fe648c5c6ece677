"""Reads a run's config.yaml by key, without its secrets. It is not checked, so no plugin is imported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.config.declared import all_keys, find_part
from framework.config.keys import Args, Key
from framework.config.values import plain
from framework.config.yaml_text import read_yaml
from framework.credentials.masking import mask_paths, mask_secrets
from framework.errors import UserError
from framework.registry import BACKBONES, MODELS
from framework.registry.signature import Signature

_REGISTRIES = {"MODEL": MODELS, "MODEL.BACKBONE": BACKBONES}


def default_settings() -> dict[str, Any]:
    keys = {name: key for name, key in all_keys().items() if not isinstance(key, Args)}
    return {name: key.default if isinstance(key, Key) else [] for name, key in keys.items()}


def read_settings(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns each key's value, masked and as written. A key that the run's version did not know has its default."""
    config = plain(read_yaml(file))
    if not isinstance(config, dict):
        raise UserError(f"{file} is not a config: it holds no keys. Restore it, or remove it.")
    masked, written = (default_settings() | dict(_leaves(each, "")) for each in (mask_secrets(config), config))
    return masked, written


def agree_on(keys: Iterable[str], one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Tells whether two configs agree in these keys. An argument that one's version lacked is at its default there."""
    unequal = [key for key in keys if one.get(key) != other.get(key)]
    if any(".ARGS." not in key or (key in one and key in other) for key in unequal):
        return False  # first, since looking a default up imports torch
    return all(_is_default_argument(key, {**one, **other}) for key in unequal)


def _is_default_argument(key: str, settings: Mapping[str, Any]) -> bool:
    """Tells whether a key is an argument of the built-in model, or of one of its parts, and at its default."""
    section, _, name = key.partition(".ARGS.")
    registry = part.registry if (part := find_part(section)) else _REGISTRIES.get(section)
    if not (registry and (entry := registry.find(str(settings.get(f"{section}.NAME")), only_built_in=True))):
        return False
    return (name, settings[key]) in Signature(registry, entry).defaults().items()


def differing(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    """Returns the keys whose values differ, except OUTPUT_DIR. None stands for an argument that a config lacks."""
    sections = list(dict.fromkeys(name.partition(".")[0] for column in columns for name in column))
    names = dict.fromkeys(name for column in columns for name in column if name != "OUTPUT_DIR")
    ordered = sorted(names, key=lambda name: sections.index(name.partition(".")[0]))
    return {
        name: [_text(mask_paths(column[name])) if name in column else None for column in columns]
        for name in ordered
        if len({_text(column[name]) if name in column else None for column in columns}) > 1
    }


def _leaves(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _text(value: Any) -> str:
    """Formats a value. A component in a list is written as a call: `flip(p: 0.5)`."""
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict) and "NAME" in value and isinstance(value.get("ARGS"), dict):
        rest = {key: item for key, item in value.items() if key not in ("NAME", "ARGS") and item is not None}
        return _text(value["NAME"]) + (f"({_pairs(given)})" if (given := value["ARGS"] | rest) else "")
    if isinstance(value, dict):
        return f"{{{_pairs(value)}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value) or '""'


def _pairs(mapping: Mapping[Any, Any]) -> str:
    return ", ".join(f"{key}: {_text(mapping[key])}" for key in sorted(mapping, key=str))
