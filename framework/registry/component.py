"""Turning a config's `NAME` and `ARGS` into a call of a registered constructor."""

import functools
import inspect
import re
from collections.abc import Callable, Container, Iterable, Iterator
from inspect import Parameter
from pathlib import Path
from typing import Any

from framework.config.declared import Part, all_keys, find_key, find_part
from framework.config.node import Config, make_choice
from framework.config.values import guess, plain
from framework.credentials.masking import has_secrets, is_masked, note_secrets
from framework.errors import UserError, suggest
from framework.registry import Registry
from framework.registry.signature import Signature, map_nested

# Supplied parameters that ARGS may not replace, since the rest of the run relies on their keys.
_SET_BY_KEY = {
    "num_classes": "MODEL.NUM_CLASSES",
    "detections_per_image": "TEST.DETECTIONS_PER_IMAGE",
    "lr": "SOLVER.BASE_LR",
}


def require_unmasked(value: Any, key: str) -> None:
    """Refuses a value that has lost a secret or a path by being saved."""
    if is_masked(value):
        raise UserError(
            f"{key} is needed, but it was saved masked, as {plain(value)!r}. Add it to the command: {key} VALUE"
        )


class Component:
    """A config's choice from a registry, with its `ARGS` checked and converted. `built_in` passes over plugins.

    Attributes:
        args: the converted `ARGS`. A nested component is among them as a plain dict of its NAME and ARGS.
        nested: for each parameter that takes components, those that it gets.
        adapt: if it is set, `build` returns its result for this component, in place of `built`.
        built, arguments: what the constructor last returned, and what it was called with.
    """

    def __init__(self, registry: Registry, choice: Config, built_in: bool = False) -> None:
        self.registry, self.choice = registry, choice
        if (entry := registry.find(choice.NAME, built_in)) is None:
            raise UserError(
                f"{choice.where('NAME')}: no {registry.kind} is registered as {choice.NAME!r}. "
                f"{suggest(choice.NAME, registry.names())} One of your own needs its file in PLUGINS."
            )
        self.entry = entry
        self.signature = Signature(registry, self.entry)
        if not self.signature.fits_call:
            raise UserError(f"{self.entry.source}, {self}, has to start with ({', '.join(registry.called_with)}).")
        note_secrets(plain(choice.ARGS), self.signature.secrets)
        self.built: Any = None
        self.adapt: Callable[[Component], Any] | None = None
        self._shaped: dict[str, Any] = {}  # `nested`, in the lists that the parameters take
        self.arguments: dict[str, Any] = {}
        self.nested: dict[str, list[Component]] = {}
        self.args = {str(name): self._check(str(name), value) for name, value in choice.ARGS.items()}
        for name in self.signature.nested.keys() - self.args.keys():
            if (default := self.signature.parameters[name].default) not in (Parameter.empty, None):
                self.args[name] = self._check(name, default)
        self._require(self.signature.supplied)

    def __str__(self) -> str:
        return f"the {self.registry.kind} {self.entry.name!r}"

    def takes(self, name: str) -> bool:
        return name in self.signature.parameters

    def walk(self) -> Iterator["Component"]:
        """Yields this component, and then all that are nested in it."""
        yield self
        for components in self.nested.values():
            for component in components:
                yield from component.walk()

    def build(self, cfg: Config | None = None, /, **supplied: Any) -> Any:
        """Calls the constructor with `ARGS`, its nested components, and the supplied values that it asks for.

        A value comes from `supplied`, or else from `cfg`. None leaves a parameter at the constructor's own default.
        """
        for name, value in self.choice.ARGS.items():
            require_unmasked(value, self.choice.ARGS.key_of(name))
        arguments = {}
        for name in filter(self.takes, self.signature.supplied):
            value = self._supplied_value(name, cfg, supplied)
            if value is not None or (self.signature.supplied[name].key and cfg is not None and self._needs(name)):
                is_text = isinstance(value, Path) and self.signature.annotation(name) in (str, str | None)
                arguments[name] = str(value) if is_text else value
        # What a provider gives replaces ARGS, as --data replaces a dataset's own root.
        arguments |= {n: v for n, v in self.args.items() if n not in arguments or n not in self.registry.providers}
        for name, shaped in self._shaped.items():
            depth = self.signature.nested[name][1]
            arguments[name] = map_nested(lambda each, _: each.build(cfg, **supplied), shaped, depth)
        self._require(arguments)
        target, self.arguments = self.entry.target, arguments
        self.built = functools.partial(target, **arguments) if self.signature.is_bare_function else target(**arguments)
        return self.adapt(self) if self.adapt else self.built

    def _supplied_value(self, name: str, cfg: Config | None, supplied: dict[str, Any]) -> Any:
        mark = self.signature.supplied[name]
        if name in supplied and (
            not mark.key or mark is self.registry.supplied.get(name) or name in self.signature.parts
        ):
            value = supplied[name]
            return value(self) if isinstance(value, PerComponent) else value
        if cfg is None:
            return None
        if not mark.key:
            return self.registry.providers[name](cfg, self) if name in self.registry.providers else None
        if part := find_part(mark.key):
            makers = [
                functools.partial(_choose_part(part, mark.key, each).build, cfg) for each in chosen(cfg, mark.key)
            ]
            return makers[0] if isinstance(part.default, str) else makers
        if (key := find_key(mark.key)) is None or type(key) is dict:
            keys = all_keys()
            raise UserError(f"{self.entry.source} asks for {mark.key}, which is not a key. {suggest(mark.key, keys)}")
        if mark.key in cfg.plugin_keys():
            require_unmasked(cfg.at(mark.key), mark.key)
        return plain(cfg.at(mark.key))

    def check_args(self) -> None:
        """Passes each of its ARGS to the `check_arg` function that the component was registered with, if any."""
        if check := self.entry.options.get("check_arg"):
            for name, value in self.args.items():
                try:
                    check(name, value)
                except ValueError as error:
                    raise UserError(f"{self.choice.ARGS.where(name)} {error}") from None

    def check_parts(self, cfg: Config, left_out: Container[str]) -> None:
        """Checks the parts that the config chooses for it, and builds none."""
        for name in self.signature.parts:
            if name not in left_out:
                self._supplied_value(name, cfg, {})

    def _check(self, name: str, value: Any) -> Any:
        where = self.choice.ARGS.where(name)
        if name in _SET_BY_KEY and name in self.signature.supplied and self.takes(name):
            raise UserError(f"{where} cannot be given in ARGS. Set {_SET_BY_KEY[name]} instead.")
        if not self.takes(name) and not self.signature.takes_any:
            valid = [known for known in self.signature.parameters if known not in self.signature.supplied]
            raise UserError(f"{where} is not an argument of {self}. {suggest(name, valid)}")
        if name in self.signature.nested:
            return self._nest(name, guess(value))
        try:
            return self.signature.convert(name, value)
        except ValueError as error:
            if is_masked(value):
                return plain(value)  # for `build` to refuse, should it be needed
            # The error quotes the value, and may shorten it to something that `mask_text` does not know.
            is_secret = has_secrets({name: plain(value)}, self.signature.secrets)
            raise UserError(f"{where}: {re.sub(', not .*', '.', str(error)) if is_secret else error}") from None

    def _nest(self, name: str, value: Any) -> Any:
        """Adds a parameter's components to `nested`, and returns them as a config records them."""
        (registry, depth), key = self.signature.nested[name], self.choice.ARGS.key_of(name)
        if value is None:
            return None
        origin = self.choice.ARGS.where(name).removesuffix(key).removesuffix(": ")
        components = self.nested[name] = []

        def add(item: Any, place: str) -> Component:
            components.append(Component(registry, make_choice(item, place, origin)))
            return components[-1]

        shaped = self._shaped[name] = map_nested(add, value, depth, key)
        return map_nested(lambda each, _: {"NAME": each.entry.name, "ARGS": plain(each.args)}, shaped, depth)

    def _needs(self, name: str) -> bool:
        return self.signature.parameters[name].default is Parameter.empty

    def _require(self, supplied: Iterable[str]) -> None:
        given = {*supplied, *self.args}
        for name in filter(self._needs, self.signature.parameters):
            if name not in given:
                call = self.registry.called_with
                is_plain = call and inspect.isfunction(self.entry.target) and not self.signature.is_bare_function
                hint = f" A function that is itself the {self.registry.kind} starts with ({', '.join(call)})."
                hint = hint if is_plain else ""
                if name == self.registry.per_call:
                    hint = f" The framework gives `{name}` at each call: make it a parameter of `__call__`."
                raise UserError(f"{self.choice.where('ARGS')} lacks `{name}`, which {self} needs.{hint}")


def chosen(cfg: Config, key: str) -> list[Config]:
    """Returns the `NAME` and `ARGS` of each component that a `Part`'s key holds."""
    value = cfg.at(key)
    return value if isinstance(value, list) else [value]


def _choose_part(part: Part, key: str, choice: Config) -> Component:
    """Returns a part's component. One that is registered for another `part` than the key's default is refused."""
    component = Component(part.registry, choice)
    default = part.registry.find(part.default) if isinstance(part.default, str) else None
    own, section = component.entry.options.get("part"), key.rpartition(".")[0]
    if own and f"{section}.{own}" != key and not (default and default.options["part"] == own):
        raise UserError(f"{choice.where('NAME')}: {component} is for {section}.{own}.")
    component.check_args()
    return component


class PerComponent(functools.partial[Any]):
    """Wraps a supplied value that is worked out for each component: a function whose last argument is that."""
