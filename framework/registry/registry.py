"""The `Registry` class, which maps the names in a config to constructors."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import resolve_name
from typing import Any, NoReturn, TypeVar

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


_made: list["Registry"] = []


def registries() -> dict[str, "Registry"]:
    """Returns the registries of the core and of the imported plugins, each by the name that its module gives it."""
    found: dict[str, Registry] = {}
    for registry in _made:
        for name, value in getattr(sys.modules.get(registry._owner), "__dict__", {}).items():
            if value is registry:
                found[f"{registry._owner}.{name}" if name in found else name] = registry
    return found


class Registry:
    """Holds the components of one kind, by name.

    Args:
        kind: what messages call one of them.
        modules: modules that are imported only when needed, each with the names that it registers. A name that starts
            with a dot is relative to the package that makes the registry.
        supplied: the parameters that are filled in by their name alone, with no `Supplied` mark.
        from_keys: more of those, each with the config key that gives its value unless the builder has another.
        options: what `register` accepts besides a name, with the defaults.
        called_with: for components that are themselves called, the call's parameters. A plain function
            that starts with these is the component, and needs no constructor around it.
        per_call: a further parameter of that call, which only the components that have it get.
        parts_in: a config section, such as MODEL. A parameter `make_neck` then takes the `Part` declared as MODEL.NECK.

    Attributes:
        providers: functions of (config, component) for the supplied values that differ between components.
    """

    def __init__(
        self,
        kind: str,
        modules: Mapping[str, Sequence[str]] | None = None,
        supplied: tuple[str, ...] = (),
        from_keys: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        called_with: tuple[str, ...] = (),
        per_call: str = "",
        parts_in: str = "",
    ) -> None:
        self.kind = kind
        self.supplied = {
            name: Supplied(key) for name, key in {**dict.fromkeys(supplied, ""), **(from_keys or {})}.items()
        }
        self.called_with, self.per_call, self.parts_in = called_with, per_call, parts_in
        self.providers: dict[str, Callable[[Any, Any], Any]] = {}
        owner = sys._getframe(1).f_globals
        self._owner: str = owner.get("__name__", "")
        self._module_of = _modules_by_name(modules or {}, owner)
        self._options = options or {}
        self._built_in: dict[str, Entry] = {}
        # These win over the built-in ones, so a name that a later version adds breaks nobody's plugin.
        self._plugins: dict[str, Entry] = {}
        self._prefers_built_in = False
        _made.append(self)

    def add_modules(self, modules: Mapping[str, Sequence[str]]) -> None:
        """Adds to the constructor's `modules`, from another package. A leading dot is relative to the caller's."""
        self._module_of.update(_modules_by_name(modules, sys._getframe(1).f_globals))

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
            if inspect.isfunction(target):
                # Python calls this for a base that is no class. Its own error speaks of a function's `code`.
                target.__mro_entries__ = functools.partial(_refuse_subclass, self.kind, name)  # type: ignore[attr-defined]
            return target

        return add

    def get(self, name: str) -> Any:
        """Returns the class or function that is registered as `name`, to call or to subclass."""
        return self.entry(name).target

    def entry(self, name: str) -> Entry:
        """Returns what is registered as `name`, with its options."""
        if (entry := self.find(name)) is None:
            raise UserError(f"No {self.kind} is registered as {name!r}. {suggest(name, self.names())}")
        return entry

    def find(self, name: str, only_built_in: bool = False) -> Entry | None:
        """Returns what is registered as `name`, or None. It imports no module but the one that registers it."""
        if name in self._plugins and not (only_built_in or self._prefers_built_in):
            return self._plugins[name]
        if name in self._module_of:
            import_module(self._module_of[name])
        return self.imported(only_built_in).get(name)

    def names(self) -> list[str]:
        """Returns every name, and imports nothing."""
        return list(dict.fromkeys([*self._module_of, *self._built_in, *self._plugins]))

    def entries(self, under: str = "") -> dict[str, Entry]:
        """Imports every module, or only those whose names start with `under`, and returns `imported()`."""
        for module in self._module_of.values():
            if module.startswith(under):
                import_module(module)
        return self.imported()

    def imported(self, only_built_in: bool = False) -> dict[str, Entry]:
        """Returns what is registered so far, in the order of `names`."""
        entries = self._built_in | ({} if only_built_in else self._plugins)
        entries |= self._built_in if self._prefers_built_in else {}
        return {name: entries[name] for name in self.names() if name in entries}

    def prefer_built_in(self) -> "Registry":
        """Returns a view of this registry in which a built-in component wins over a plugin's of the same name."""
        view = copy.copy(self)
        view._prefers_built_in = True
        return view

    def is_from_plugin(self, name: str) -> bool:
        return self.find(name) is not None and name in self._plugins

    def __contains__(self, name: object) -> bool:
        return name in self.names()


def _modules_by_name(modules: Mapping[str, Sequence[str]], caller: Mapping[str, Any]) -> dict[str, str]:
    package = caller.get("__package__")
    return {name: resolve_name(module, package) for module, names in modules.items() for name in names}


def _refuse_subclass(kind: str, name: str, bases: tuple[Any, ...]) -> NoReturn:
    caller = sys._getframe(1)
    raise UserError(
        f"{caller.f_code.co_filename}:{caller.f_lineno}: the {kind} {name!r} is a function, and cannot be subclassed. "
        "Register a function of your own that calls it, and changes its arguments or its result."
    )
