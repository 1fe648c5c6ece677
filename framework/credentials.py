"""Keeping credentials out of messages and saved configs."""

import os
import re
from collections.abc import Iterable

_IN_URL = re.compile(r"(://)[^/@:\s]*:[^@\s]*@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
_SECRET_NAME = re.compile(r"SECRET|PASSWORD|TOKEN|(^|_)KEY($|_)|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_SHORTEST = 6  # a shorter value would blank out ordinary words


def has_credentials(url: str) -> bool:
    return without_url_credentials(url) != url


def without_url_credentials(text: str) -> str:
    return _QUERY.sub(r"\1***", _IN_URL.sub(r"\1***@", text))


def without_credentials(text: str, settings: Iterable[tuple[str, object]] = ()) -> str:
    """Also blanks the values of the environment's variables, and of `settings`, whose names mark them as secret."""
    for name, value in (*os.environ.items(), *settings):
        if isinstance(value, str) and len(value) >= _SHORTEST and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return without_url_credentials(text)
