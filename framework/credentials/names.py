"""Tells from a name, by its last word, whether the value under it is a secret."""

import re

# These match a name's words, in lower case and joined by `_`. Words may also be run together, as in `hftoken`.
_PASSWORD = re.compile(
    r"(password|passwd|passphrase|secret|credential|authori[sz]ation|(api|access|secret|private)_?key)s?$"
    r"|(^|_)(pwd|auth)$"
)
_TOKEN = re.compile(r"token$|(api|access|auth)_?tokens$")
_TOKEN_OF_MODEL = re.compile(
    r"(^|_)(cls|class|mask|pad|bos|eos|sep|unk|reg|register|dist|distillation|patch|query|prompt)_?token$"
)
_HEADERS = re.compile(r"headers?$")
_OF_HEADER = re.compile(r"(key|cookie|signature)$")


def is_password_name(name: object) -> bool:
    """Tells whether even a number under this name is a secret. Under `token`, a number is a count or an index."""
    return bool(_PASSWORD.search(_words(name)))


def is_secret_name(name: object, parent: object = "") -> bool:
    """Tells whether text under this name is a secret. `parent` is the name of the mapping that holds it."""
    words = _words(name)
    is_token = _TOKEN.search(words) and not _TOKEN_OF_MODEL.search(words)
    return bool(is_token or _PASSWORD.search(words) or (names_headers(parent) and _OF_HEADER.search(words)))


def names_headers(name: object) -> bool:
    return bool(_HEADERS.search(_words(name)))


def _words(name: object) -> str:
    """Returns `x_api_key` for `X-Api-Key`, `xApiKey` and `X_API_KEY2`."""
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))).lower()
