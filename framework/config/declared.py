"""The config keys that plugins declare, beside the core's own in keys.py."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from framework.config.keys import KEYS, Args, Choices, Key, Sections, choice_keys, flat_keys
from framework.config.values import convert
from framework.credentials.masking import MASK
from framework.errors import UserError

if TYPE_CHECKING:
    from framework.registry import Registry

# Where the built-in plugins declare theirs. These are imported when a key is asked for that is not yet known.
_BUILT_IN = ("framework.detection.keys", "framework.oriented.keys")
_CORE = flat_keys(KEYS)
_DOTTED_NAME = re.compile(r"[A-Z][A-Z0-9_]*(\.[A-Z][A-Z0-9_]*)*")


@dataclass(frozen=True)
class Part:
    """A key that chooses a component by `NAME` and `ARGS`. Whatever takes the key gets a function that builds it.

    Attributes:
        registry: where `NAME` is looked up.
        default: a name. With a list of names, the key holds a list of components, and gives a list of such functions.
        for_field: a model gets the part only if its task's `fields` have this one.
    """

    registry: Registry
    default: str | Sequence[str]
    for_field: str = ""


@dataclass(frozen=True)
class _Declared:
    module: str
    key: Key | Args | Choices | Part


_built_in: dict[str, _Declared] = {}
# These win over the built-in plugins' keys, as registered names do.
_plugins: dict[str, _Declared] = {}


def declare_keys(keys: Mapping[str, Key | Part]) -> None:
    """Adds config keys, by their dotted names. A config lists one module's keys only if it uses one of them."""
    module = sys._getframe(1).f_globals.get("__name__", "")
    table = _built_in if module.startswith("framework.") else _plugins
    for name, key in keys.items():
        _check_declaration(name, key, module, table)
        table[name] = _Declared(module, key)
        if isinstance(key, Part) and isinstance(key.default, str):
            table |= {f"{name}.{inner}": _Declared(module, each) for inner, each in choice_keys(key.default).items()}


def find_key(name: str) -> Any:
    """Returns a dotted name's `Key`, `Args`, `Choices` or `Sections`, `{}` for a plugin's section, or None."""
    if name in _CORE or not _DOTTED_NAME.fullmatch(name):
        return _CORE.get(name)
    if (key := _find_imported(name)) is None:
        import_built_in_keys()
        key = _find_imported(name)
    return key


def find_part(name: str) -> Part | None:
    """Returns the `Part` that a dotted name was declared as, if it was."""
    declared = _table().get(name) if find_key(name) is not None else None
    return declared.key if declared and isinstance(declared.key, Part) else None


def declared_keys(under: str = "") -> dict[str, Key | Args | Choices | Part]:
    """Returns the imported plugins' keys whose dotted names start with `under`, in the order of their declaration."""
    return {name: declared.key for name, declared in _table().items() if name.startswith(under)}


def declared_with(names: set[str]) -> list[str]:
    """Returns all the keys of the modules that have declared any of `names`."""
    table = _table()
    modules = {table[name].module for name in names if name in table}
    # Sorted, since the order of imports differs between the processes that write one run's files.
    return [name for module in sorted(modules) for name, declared in table.items() if declared.module == module]


def imported_keys() -> dict[str, Key | Args | Choices | Sections]:
    """Returns each key of the core and of the imported plugins that holds a value, by its dotted name."""
    return _CORE | {name: key for name in _table() if not isinstance(key := find_key(name), dict)}


def all_keys() -> dict[str, Key | Args | Choices | Sections]:
    """Returns those, and the keys of every built-in plugin."""
    import_built_in_keys()
    return imported_keys()


def import_built_in_keys() -> None:
    for module in _BUILT_IN:
        import_module(module)


def fits(value: Any, kind: Any) -> bool:
    """Tells whether a value can be converted to a key's type."""
    try:
        convert(value, kind)
    except ValueError:
        return False
    return True


def _table() -> dict[str, _Declared]:
    return _built_in | _plugins


def _find_imported(name: str) -> Any:
    key = declared.key if (declared := _plugins.get(name) or _built_in.get(name)) else None
    if isinstance(key, Part):
        return {} if isinstance(key.default, str) else Choices(choice_keys(), tuple(key.default))
    is_section = key is None and declared_keys(f"{name}.")
    return {} if is_section else key


def _check_declaration(name: str, key: Key | Part, module: str, table: Mapping[str, _Declared]) -> None:
    if not (isinstance(name, str) and _DOTTED_NAME.fullmatch(name) and isinstance(key, Key | Part)):
        raise TypeError(f'{name!r}: declare a dotted name in capitals with a Key or a Part: "MY.RATE": Key(float, 0.5)')
    if "." not in name:
        raise UserError(f"{module} declares {name}, which lies in no section. Give it one, as in MY.{name}.")
    if isinstance(key, Key) and not fits(key.default, key.kind):
        raise TypeError(f"The default of {name}, {key.default!r}, does not fit its type.")
    if isinstance(key, Key) and key.secret and not fits(MASK, key.kind):
        raise TypeError(f"{name} is a secret, so its type has to take text, such as {MASK}.")
    if any(f"{core}.".startswith(f"{name}.") or core in _sections_of(name) for core in _CORE):
        raise UserError(f"{module} declares {name}, which is, holds or lies inside one of the core's keys. Rename it.")
    # The same module may come again, as when a notebook's cell is rerun.
    if name in table and table[name].module != module:
        raise UserError(f"The key {name} is declared by both {table[name].module} and {module}. Rename one of them.")
    if leaf := next((each for each in _sections_of(name) if _find_imported(each) not in (None, {})), None):
        raise UserError(f"{module} declares {name}, but {leaf} holds a value, and no keys. Rename one of them.")


def _sections_of(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name
