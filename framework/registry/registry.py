"""The `Registry` class, which maps the names in a config to constructors."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from framework.errors import UserError, suggest

T = TypeVar("T", bound=Callable[..., Any])


@dataclass(frozen=True)
class Supplied:
    """Marks a constructor's parameter as one that the framework fills in, as in `Annotated[int, Supplied("SEED")]`.

    With a `key`, the parameter gets that config key's value. Without one, it gets the framework's object of its name.
    """

    key: str = ""


@dataclass(frozen=True)
class Secret:
    """Marks a constructor's parameter as a secret, whatever its name, as in `Annotated[str, Secret()]`.

    Its value is masked in everything that a run writes, and may change on resume. `Secret(False)` marks an ordinary
    setting whose name would pass for a secret's.
    """

    is_secret: bool = True


@dataclass(frozen=True)
class Entry:
    """A registered class or function, with its name and the options that it was registered with."""

    name: str
    target: Callable[..., Any]
    options: Mapping[str, Any]

    @property
    def source(self) -> str:
        return f"{self.target.__module__}.{getattr(self.target, '__qualname__', self.name)}"


class Registry:
    """Holds the components of one kind, by name.

    Args:
        kind: what messages call one of them.
        built_in: the modules under `framework` that register the built-in ones. The first look-up imports them.
        supplied: the parameters that are filled in by their name alone, with no `Supplied` mark.
        from_keys: more of those, each with the config key that gives its value unless the builder has another.
        options: what `register` accepts besides a name, with the defaults.
        called_with: for components that are themselves called, the call's parameters. A plain function
            that starts with these is the component, and needs no constructor around it.
        per_call: a further parameter of that call, which only the components that have it get.

    Attributes:
        providers: functions of (config, component) for the supplied values that differ between components.
    """

    def __init__(
        self,
        kind: str,
        built_in: tuple[str, ...],
        supplied: tuple[str, ...] = (),
        from_keys: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        called_with: tuple[str, ...] = (),
        per_call: str = "",
    ) -> None:
        self.kind = kind
        self.supplied = {
            name: Supplied(key) for name, key in {**dict.fromkeys(supplied, ""), **(from_keys or {})}.items()
        }
        self.called_with, self.per_call = called_with, per_call
        self.providers: dict[str, Callable[[Any, Any], Any]] = {}
        self._modules = built_in
        self._options = options or {}
        self._built_in: dict[str, Entry] = {}
        # These win over the built-in ones, so a name that a later version adds breaks nobody's plugin.
        self._plugins: dict[str, Entry] = {}
        self._prefers_built_in = False

    def register(self, name: str, **options: Any) -> Callable[[T], T]:
        """Returns a decorator that makes a class or function available to configs as `name`."""
        if not isinstance(name, str):
            raise TypeError(f'A {self.kind} is registered under a name: write .register("my_name").')
        if unknown := options.keys() - self._options.keys():
            raise TypeError(f"register() of a {self.kind} has no option {min(unknown)!r}.")
        # The caller's module counts, and not the target's: a plugin may register a built-in class under a new name.
        is_built_in = sys._getframe(1).f_globals.get("__name__", "").startswith("framework.")
        table = self._built_in if is_built_in else self._plugins

        def add(target: T) -> T:
            entry = Entry(name, target, {**self._options, **options})
            # The same definition may come again, as when a notebook's cell is rerun.
            if name in table and table[name].source != entry.source:
                raise UserError(
                    f"The {self.kind} {name!r} is registered by both {table[name].source} and {entry.source}. "
                    "Rename one of them."
                )
            table[name] = entry
            return target

        return add

    def get(self, name: str) -> Any:
        """Returns the class or function that is registered as `name`, to call or to subclass."""
        entries = self.entries()
        if name not in entries:
            raise UserError(f"No {self.kind} is registered as {name!r}. {suggest(name, entries)}")
        return entries[name].target

    def entries(self, only_built_in: bool = False) -> dict[str, Entry]:
        for module in self._modules:
            import_module(f"framework.{module}")
        entries = self._built_in | ({} if only_built_in else self._plugins)
        return entries | self._built_in if self._prefers_built_in else entries

    def prefer_built_in(self) -> "Registry":
        """Returns a view of this registry in which a built-in component wins over a plugin's of the same name."""
        view = copy.copy(self)
        view._prefers_built_in = True
        return view

    def is_from_plugin(self, name: str) -> bool:
        return name in self._plugins

    def __contains__(self, name: object) -> bool:
        return name in self.entries()
