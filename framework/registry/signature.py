"""Reading a registered component's parameters."""

import enum
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Any

from framework.config.declared import find_part
from framework.config.values import convert, guess, plain
from framework.registry import Entry, Registry, Secret, Supplied


class Signature:
    """Describes a registered component's parameters, as a config sees them.

    Attributes:
        supplied: the parameters that the framework fills in, by name.
        parts: those of them that take a `Part`, each with its key.
        nested: the parameters that take other components, each with their registry and how deep in lists they are.
        secrets: whether a parameter is a secret, for those that say so by a mark or a type and do not go by their name.
        takes_any: the component accepts arguments that it does not list.
        is_bare_function: the function is itself the component, and does not construct one.
    """

    def __init__(self, registry: Registry, entry: Entry) -> None:
        self._target = entry.target
        parameters = list(inspect.signature(entry.target).parameters.values())
        call = registry.called_with
        self.is_bare_function = inspect.isfunction(entry.target) and any(
            first.name == name for first, name in zip(parameters[:1], call, strict=False)
        )
        # In `def decay(step, gamma=0.9)`, the call would pass the run's length as gamma.
        self.fits_call = not self.is_bare_function or len(call) == sum(
            p.name == name or p.default is Parameter.empty for p, name in zip(parameters, call, strict=False)
        )
        if self.is_bare_function:
            parameters = parameters[len(call) :]
        # nn.Module's own (*args, **kwargs), which a class without a constructor inherits, accepts nothing.
        # It is told by the class that defines it, since torch.compile replaces the function itself.
        owner = next((kind for kind in getattr(entry.target, "__mro__", ()) if "__init__" in vars(kind)), object)
        inherits = (owner.__module__, owner.__name__) == ("torch.nn.modules.module", "Module")
        self.takes_any = not inherits and any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
        self.parameters = {
            p.name: p for p in parameters if p.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        }
        if self.is_bare_function and is_open(self.parameters.get(registry.per_call)):
            del self.parameters[registry.per_call]
        nearest = self.takes_any and _registered_base(registry, entry.target, only_built_in=False)
        self._base = Signature(registry, nearest) if nearest else None  # which gets the **kwargs
        if self.takes_any and (base := _registered_base(registry, entry.target, only_built_in=True)):
            # Its **kwargs are for the base class, which would otherwise go without its hold-out, say.
            inherited = Signature(registry, base)
            self.parameters = {
                n: p for n, p in inherited.parameters.items() if n in inherited.supplied
            } | self.parameters

        self.supplied: dict[str, Supplied] = dict(registry.supplied)
        self.nested: dict[str, tuple[Registry, int]] = {}
        self.secrets = _secret_marks(entry.target)
        for name in self.parameters:
            key = f"{registry.parts_in}.{name.removeprefix('make_').upper()}"
            if registry.parts_in and name.startswith("make_") and find_part(key):
                self.supplied[name] = Supplied(key)
            if _is_choice(self.annotation(name)):
                self.secrets.setdefault(name, False)
            for mark, depth in _marks(self.annotation(name, with_marks=True)):
                if isinstance(mark, Registry):
                    self.nested[name], self.secrets[name] = (mark, depth), False
                elif mark is Supplied or isinstance(mark, Supplied):
                    self.supplied[name] = Supplied(mark.key)
        self.parts = {name: key for name, key in self.config_keys().items() if find_part(key)}

    def config_keys(self) -> dict[str, str]:
        """Returns the parameters that take a config key, each with that key."""
        return {name: mark.key for name, mark in self.supplied.items() if mark.key and name in self.parameters}

    def annotation(self, name: str, with_marks: bool = False) -> Any:
        """Returns a parameter's type: `Any` if it has none, or one that is imported only for type checkers."""
        written = self.parameters[name].annotation if name in self.parameters else Parameter.empty
        return _evaluate(written, self._target, with_marks)

    def defaults(self) -> dict[str, Any]:
        """Returns the defaults that ARGS could replace, of those that a config gives back unchanged."""
        defaults = {}
        for name, parameter in self.parameters.items():
            with suppress(ValueError, RuntimeError):
                if name not in self.supplied and parameter.default is not Parameter.empty:
                    value = plain(parameter.default)
                    if name in self.nested or self.convert(name, value) == parameter.default:
                        defaults[name] = value
        return defaults

    def convert(self, name: str, value: Any) -> Any:
        """Returns a config's value as the parameter's type. It raises a ValueError if the value does not fit."""
        if self._base and name not in self.parameters:
            return self._base.convert(name, value)
        annotation = self.annotation(name)
        default = self.parameters[name].default if name in self.parameters else Parameter.empty
        if default is None and guess(value) is None:
            return None
        # A default is only a hint: `weight_decay=0` takes floats too.
        if annotation is Any and type(default) in (bool, int, float, str, tuple):
            with suppress(ValueError):
                return convert(value, type(default))
        return convert(value, annotation)


def _evaluate(written: Any, target: Any, with_marks: bool) -> Any:
    """Returns an annotation of `target` as a type, or `Any` if it is missing or cannot be evaluated."""
    if written is Parameter.empty:
        return Any
    scope = getattr(sys.modules.get(target.__module__), "__dict__", {})
    try:
        holder = SimpleNamespace(__annotations__={"value": written})
        return typing.get_type_hints(holder, scope, include_extras=with_marks)["value"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def _secret_marks(target: Callable[..., Any]) -> dict[str, bool]:
    """Returns each parameter's `Secret` mark. A base class's marks count too, since a subclass passes values on."""
    bases = reversed(getattr(target, "__mro__", ()))
    marks = {}
    for owner in (*(base.__init__ for base in bases if inspect.isfunction(vars(base).get("__init__"))), target):
        for name, parameter in inspect.signature(owner).parameters.items():
            written = parameter.annotation
            # A mark must hold even beside a type that is imported only for type checkers.
            if isinstance(written, str) and re.search(r"\bSecret\(\)", written):
                marks[name] = True
            for mark in _metadata(_evaluate(written, owner, with_marks=True)):
                if mark is Secret or isinstance(mark, Secret):
                    marks[name] = mark.is_secret
    return marks


def _is_choice(annotation: Any) -> bool:
    """Tells whether a type lists its values, none of which can then be a secret."""
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        return all(member is type(None) or _is_choice(member) for member in typing.get_args(annotation))
    return typing.get_origin(annotation) is typing.Literal or isinstance(annotation, enum.EnumType)


def _registered_base(registry: Registry, target: Callable[..., Any], only_built_in: bool) -> Entry | None:
    by_class = {entry.target: entry for entry in registry.imported(only_built_in).values()}
    return next((by_class[base] for base in getattr(target, "__mro__", ())[1:] if base in by_class), None)


def is_open(parameter: Parameter | None) -> bool:
    """Tells whether a parameter exists, and has no default but None. Any other makes it a setting."""
    return parameter is not None and (parameter.default is Parameter.empty or parameter.default is None)


def map_nested(function: Callable[[Any, str], Any], value: Any, depth: int, key: str = "") -> Any:
    """Calls `function` with each item that is `depth` lists deep, and its dotted key. A lone item counts as a list."""
    if not depth:
        return function(value, key)
    items = value if isinstance(value, list | tuple) else [value]
    return [map_nested(function, item, depth - 1, f"{key}.{number}") for number, item in enumerate(items)]


def _marks(annotation: Any) -> Iterator[tuple[Any, int]]:
    """Yields the metadata of each `Annotated` in a type, and the number of lists in that type."""
    return ((mark, _list_depth(annotation)) for mark in _metadata(annotation))


def _metadata(annotation: Any) -> Iterator[Any]:
    yield from getattr(annotation, "__metadata__", ())
    for inner in typing.get_args(annotation):
        yield from _metadata(inner)


def _list_depth(annotation: Any) -> int:
    origin = typing.get_origin(annotation) or annotation
    is_list = origin in (list, tuple, typing.get_origin(typing.Sequence))
    if not (is_list or origin in (typing.Annotated, typing.Union, UnionType)):
        return 0
    return is_list + max(map(_list_depth, typing.get_args(annotation)), default=0)
