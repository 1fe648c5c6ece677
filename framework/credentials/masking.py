"""Keeps secrets and local paths out of messages, saved configs and files that are made to be shared."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from framework.credentials.names import is_password_name, is_secret_name, names_headers

MASK = "***"

# A name and a password, or for HTTP a token alone. Azure's URLs have a container in that place.
_IN_URL = re.compile(r"://(?:[^/@:\s]*:(?!\d+/)\S*|(?:(?<=http://)|(?<=https://))[^/@\s]+)@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
_BEARER = re.compile(r"Bearer \S+")
_HEADER_VALUE = re.compile(r"(?:[\w-]+: *)?(?:(?:bearer|basic|token) +)?(\S+)", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|TOKEN|(^|_)KEY($|_)|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"(file://)?/\.?\w|[A-Za-z]:[\\/]|\\\\\w")
_MIN_SECRET_LENGTH = 6  # a shorter value would blank out ordinary words

_known_secrets: set[str] = set()  # the secrets of the configs that this process has read


def has_credentials(url: str) -> bool:
    return _mask_urls(url) != url


def is_masked(value: Any) -> bool:
    """Tells whether a secret or a path has been masked in a config's value, at any depth."""
    return _map_text(lambda text: "" if MASK in text else text, value) != _map_text(lambda text: text, value)


def mask_secrets(config: Any, declared: Mapping[str, bool] | None = None) -> Any:
    """Returns a plain config without its secrets, and without its URLs' credentials and queries.

    `declared` says, by dotted key, that a value is or is not a secret. Any other value goes by its name.
    """
    return _map_text(_mask_urls, _map_secrets(lambda _: MASK, config, declared or {}))


def has_secrets(config: Any, declared: Mapping[str, bool] | None = None) -> bool:
    """Tells whether `mask_secrets` would hide a whole value."""
    return _map_secrets(lambda _: MASK, config, declared or {}) != _map_text(lambda text: text, config)


def mask_noted(value: Any) -> Any:
    """Masks the secrets given to `note_secrets` in a value that is apart from its config, and so has no names."""
    return _map_leaves(lambda leaf: MASK if str(leaf) in _known_secrets else leaf, value)


def restore_masked(stored: Any, given: Any, key: str = "") -> tuple[Any, list[str]]:
    """Fills what is masked in a stored value from the same places in `given`, wherever that has something.

    It also returns a warning for each value that was masked although it is no secret, as formats before 7 did.
    """
    pairs: list[tuple[Any, Any, Any]]
    if isinstance(stored, dict) and isinstance(given, dict):
        if stored.get("NAME") not in (given.get("NAME"), MASK):
            return stored, []
        pairs, restored = [(name, item, given.get(name)) for name, item in stored.items()], dict(stored)
    elif isinstance(stored, list) and isinstance(given, list):
        pairs, restored = list(_pair_items(stored, given)), list(stored)  # type: ignore[assignment]
    elif stored == MASK and type(given) in (str, int):
        is_secret = given == MASK or str(given) in _known_secrets
        warning = f"{key} was saved masked, so it cannot be checked. It is {given!r}, as given."
        return given, [] if is_secret else [warning]
    else:
        is_same = isinstance(given, str) and stored in (_mask_urls(given), mask_paths(given))
        return given if is_same else stored, []
    warnings = []
    for name, item, other in pairs:
        restored[name], more = restore_masked(item, other, f"{key}.{name}".lstrip("."))
        warnings += more
    return restored, warnings


def mask_paths(config: Any, keeps_relative: bool = False) -> Any:
    """Returns a plain config with only the last part of each absolute path.

    With `keeps_relative`, a path inside the current folder becomes relative to that, and so stays usable.
    """

    def masked(text: str) -> str:
        if not _ABSOLUTE_PATH.match(text):
            return text
        with suppress(ValueError):
            if keeps_relative and Path.cwd().parent != Path.cwd():
                return Path(text).relative_to(Path.cwd()).as_posix()
        return f"{MASK}/{PureWindowsPath(text).name}"  # which knows both separators

    return _map_text(masked, config)


def note_secrets(config: Any, declared: Mapping[str, bool] | None = None) -> None:
    """Makes `mask_text` hide this config's secrets, in case a plugin or a traceback quotes one."""

    def note(secret: str | int) -> None:
        bare = _HEADER_VALUE.fullmatch(text := str(secret))
        _known_secrets.update({text, repr(text)[1:-1], bare[1] if bare else text} - {MASK})

    _map_secrets(note, config, declared or {})


def mask_text(text: str) -> str:
    """Returns the text without the secrets given to `note_secrets`, or any URL's credentials and query."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return _mask_urls(text)


def without_credentials(text: str, settings: Iterable[tuple[str, object]] = ()) -> str:
    """Masks as `mask_text` does, and also the environment variables and `settings` that have secret names."""
    for name, value in (*os.environ.items(), *settings):
        if isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE.search(name):
            text = text.replace(value, MASK)
    return mask_text(text)


def _mask_urls(text: str) -> str:
    return _QUERY.sub(rf"\1{MASK}", _IN_URL.sub(f"://{MASK}@", text))


def _pair_items(stored: list[Any], given: list[Any]) -> Iterator[tuple[int, Any, Any]]:
    """Yields each stored item with its place and its counterpart. Components pair by NAME, since hooks come and go."""

    def name(item: Any) -> str:
        return str(item.get("NAME")) if isinstance(item, dict) else ""

    others: dict[str, deque[Any]] = defaultdict(deque)
    for item in given:
        others[name(item)].append(item)
    for place, item in enumerate(stored):
        if others[name(item)]:
            yield place, item, others[name(item)].popleft()


def _map_secrets(function: Callable[[Any], Any], value: Any, declared: Mapping[str, bool], key: str = "") -> Any:
    """Replaces each secret by what `function` returns for it. Booleans, None and empty text are never secrets."""
    *_, parent, name = f".{key}".split(".")
    if declared.get(key, parent != "STREAMS" and is_secret_name(name, parent)):
        kinds = (str, int) if key in declared or is_password_name(name) else (str,)
        return _map_leaves(lambda leaf: function(leaf) if _is_filled(leaf, kinds) else leaf, value)
    if isinstance(value, Mapping):
        return {n: _map_secrets(function, item, declared, f"{key}.{n}".lstrip(".")) for n, item in value.items()}
    if isinstance(value, list | tuple):
        if names_headers(parent) and len(value) == 2 and is_secret_name(value[0], parent):  # as [name, value]
            return [value[0], _map_leaves(function, value[1])]
        return [_map_secrets(function, item, declared, f"{key}.{n}") for n, item in enumerate(value)]
    if isinstance(value, str):
        header, colon, _ = value.partition(":")  # as in curl's `Name: value`
        is_header = colon and any(names_headers(each) and is_secret_name(header, each) for each in (parent, name))
        return function(value) if is_header or _BEARER.fullmatch(value) else value
    return value


def _is_filled(leaf: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(leaf, kinds) and not isinstance(leaf, bool) and leaf != ""


def _map_text(function: Callable[[str], Any], value: Any) -> Any:
    return _map_leaves(lambda leaf: function(leaf) if isinstance(leaf, str) else leaf, value)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_leaves(function, item) for item in value]
    return function(value)
