"""Keeps secrets and local paths out of messages, saved configs and files that are made to be shared."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

MASK = "***"

# A name and a password, or for HTTP a token alone. Azure's URLs have a container in that place.
_IN_URL = re.compile(r"://(?:[^/@:\s]*:(?!\d+/)\S*|(?:(?<=http://)|(?<=https://))[^/@\s]+)@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
_SECRET_ARGUMENT = re.compile(r"password|secret|token|api[_-]?key", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|TOKEN|(^|_)KEY($|_)|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"(file://)?/\.?\w|[A-Za-z]:[\\/]|\\\\\w")
_MIN_SECRET_LENGTH = 6  # a shorter value would blank out ordinary words

_known_secrets: set[str] = set()  # the secrets of the configs that this process has read


def has_credentials(url: str) -> bool:
    return _mask_urls(url) != url


def is_secret_name(name: object) -> bool:
    return bool(_SECRET_ARGUMENT.search(str(name)))


def is_masked(value: Any) -> bool:
    """Tells whether a secret or a path has been masked in a config's value, at any depth."""
    return _map_text(lambda text, _: "" if MASK in text else text, value) != _map_text(lambda text, _: text, value)


def mask_secrets(config: Any) -> Any:
    """Returns a plain config without its URLs' credentials and queries, and the text of its secret arguments."""
    return _map_text(lambda text, is_secret: MASK if is_secret and text else _mask_urls(text), config)


def mask_paths(config: Any, keeps_relative: bool = False) -> Any:
    """Returns a plain config with only the last part of each absolute path.

    With `keeps_relative`, a path inside the current folder becomes relative to that, and so stays usable.
    """

    def masked(text: str, _: bool) -> str:
        if not _ABSOLUTE_PATH.match(text):
            return text
        with suppress(ValueError):
            if keeps_relative and Path.cwd().parent != Path.cwd():
                return Path(text).relative_to(Path.cwd()).as_posix()
        return f"{MASK}/{PureWindowsPath(text).name}"  # which knows both separators

    return _map_text(masked, config)


def note_secrets(config: Any) -> None:
    """Makes `mask_text` hide this config's secret arguments, in case a plugin or a traceback quotes one."""
    _map_text(
        lambda text, is_secret: _known_secrets.add(text) if is_secret and len(text) >= _MIN_SECRET_LENGTH else None,
        config,
    )


def mask_text(text: str) -> str:
    """Returns the text without the secrets given to `note_secrets`, or any URL's credentials and query."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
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


def _map_text(function: Callable[[str, bool], Any], value: Any, is_secret: bool = False) -> Any:
    """Calls `function` with each string, and with whether its key marks it as a secret."""
    if isinstance(value, Mapping):
        return {key: _map_text(function, item, is_secret or is_secret_name(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(function, item, is_secret) for item in value]
    return function(value, is_secret) if isinstance(value, str) else value
