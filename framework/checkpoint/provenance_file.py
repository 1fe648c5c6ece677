"""provenance.json, which says what a run's results came from, beyond its config. Nothing here imports torch."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from framework.config.declared import imported_keys
from framework.config.keys import Key
from framework.credentials.masking import is_masked
from framework.credentials.names import is_password_name, names_headers
from framework.io.files import write_text

PROVENANCE, PROVENANCE_FORMAT = "provenance.json", 1

Digests = dict[str, str]

_ACCESS_TOKEN = re.compile(r"((api|access|auth|bearer|bot|hf|hub|session)[_-]?|^)token$", re.IGNORECASE)


class Provenance(msgspec.Struct, kw_only=True):
    """Holds digests. One that is absent is not known.

    Attributes:
        training, test_sets: as in data/datasets/digests.py. The test sets go by the prefix of their results.
        seeded: the prefixes of the test sets that depend on SEED.
        inputs: by dotted key, of the files that the config names and of the values that config.yaml masks.
        plugins: of the plugins' source at the latest start.
        lengths: each length in steps that the run has been given, the present one last.
        optional_hooks: the names of its hooks that do not affect training.
    """

    format: int = PROVENANCE_FORMAT
    training: Digests = {}
    test_sets: dict[str, Digests] = {}
    seeded: list[str] = []
    inputs: Digests = {}
    plugins: str = ""
    lengths: list[int] = []
    optional_hooks: list[str] = []


def write_provenance(folder: Path, provenance: Provenance) -> None:
    write_text(folder / PROVENANCE, json.dumps(msgspec.to_builtins(provenance)) + "\n")


def read_provenance(folder: Path) -> Provenance | None:
    """Returns a run's provenance, or None if it has no readable file of a known format."""
    try:
        provenance = msgspec.convert(json.loads((folder / PROVENANCE).read_bytes()), Provenance)
    except (OSError, ValueError, RecursionError):
        return None
    return provenance if provenance.format == PROVENANCE_FORMAT else None


def digest_of_source(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()


def digest_of_plugins(of_files: Iterable[str]) -> str:
    """Returns one digest for those of the plugins' files, whatever their names."""
    return hashlib.sha256(" ".join(sorted(of_files)).encode()).hexdigest()


def differing_digests(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return [name for name in one if other.get(name, one[name]) != one[name]]


def training_values(config: Mapping[str, Any], optional_hooks: Collection[str]) -> dict[str, Any]:
    """Returns the values of a plain config that a resume may not change, by dotted key. A list's items are numbered."""
    skipped = [f"{name}." for name, key in imported_keys().items() if isinstance(key, Key) and key.free]
    values = dict(leaves(config))
    for key, value in values.items():
        if re.fullmatch(r"(DEFAULT_)?HOOKS\.\d+\.NAME", key) and value in optional_hooks:
            skipped.append(key.removesuffix("NAME"))
    return {key: value for key, value in values.items() if not f"{key}.".startswith(tuple(skipped))}


def hidden_keys(config: Mapping[str, Any], optional_hooks: Collection[str]) -> list[str]:
    """Returns the keys of a recorded config that are masked, and that may affect training, such as `start_token`."""
    values = training_values(config, optional_hooks)
    return [key for key, value in values.items() if is_masked(value) and not _gives_access(key)]


def _gives_access(key: str) -> bool:
    """Tells whether the key is, or is inside, a credential. Those do not change what is learnt."""
    return any(is_password_name(name) or names_headers(name) or _ACCESS_TOKEN.search(name) for name in key.split("."))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value in nested mappings and lists, with its dotted key."""
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
