"""The config tree: a yacs node that checks every assignment against the table of keys."""

import copy
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from framework.config.declared import all_keys, declared_keys, find_key
from framework.config.dump import dump_yaml
from framework.config.keys import KEYS, Args, Choices, Key, Sections, choice_keys, flat_keys
from framework.config.migration import kernels_after_winograd, without_idle_keys
from framework.config.plugins import import_plugins
from framework.config.sources import find_config, locate_plugin, read_with_bases, run_name
from framework.config.values import convert, guess, plain
from framework.config.yaml_text import MAX_DEPTH, Text, as_key
from framework.errors import UserError, suggest


class UnknownKey(UserError):
    """Raised for a key that neither the core nor an imported plugin has."""


def get_cfg() -> "Config":
    """Returns a new config with every key at its default."""
    return Config(KEYS)


def stored_cfg(stored: Mapping[str, Any]) -> "Config":
    """Loads the config stored in a checkpoint or weight file. Keys added since then keep that run's behaviour.

    It imports none of its PLUGINS, and leaves out the keys of those that are not imported.
    """
    cfg = Config(KEYS, is_stored=True)
    for name, key in flat_keys(KEYS).items():
        if isinstance(key, Key) and key.earlier is not None:
            cfg._merge_value(name, key.earlier, "")
    cfg._merge_written(without_idle_keys(stored), "", only_known=True)
    return cfg


class Config(CfgNode):
    """A config, or one section of it. It remembers each key's origin: the `file:line` that set it.

    It starts with the core's keys. One that a plugin declares joins them when it is first read or set.

    Args:
        keys: this section's part of `KEYS`; `{}` for a plugin's section; or None if any key is allowed, as in ARGS.
        prefix: this section's dotted name, with a final dot.
        is_stored: a plugin's key starts at its `earlier` value.

    Attributes:
        dropped_args: the ARGS that were dropped when NAME changed.
    """

    def __init__(self, keys: Mapping[str, Any] | None = None, prefix: str = "", is_stored: bool = False) -> None:
        super().__init__()
        self.__dict__.update(_keys=keys, _prefix=prefix, _is_stored=is_stored, _origins={})
        self.__dict__.update(dropped_args={})
        is_of_plugin = self._has_fixed_keys() and not keys
        for name in self._names_in(declared_keys(prefix)) if is_of_plugin else keys or ():
            self._add_default(name, self._key(name))

    def where(self, name: str) -> str:
        """Returns `file:line: FULL.KEY` for use in messages, or only the full key if no file set it."""
        origin = self._origins.get(name) or self._origins.get("NAME")
        return f"{origin}: {self._prefix}{name}" if origin else f"{self._prefix}{name}"

    def key_of(self, name: str) -> str:
        """Returns the full dotted name of one of this section's keys."""
        return f"{self._prefix}{name}"

    def file_of(self, name: str) -> str | None:
        """Returns the file that set a key, "" if the command line or Python did, and None if it is at its default."""
        origin = self._origins.get(name)
        return origin and (origin.rpartition(":")[0] or origin)

    def is_typed(self, name: str, file: str | None = None) -> bool:
        """Returns whether a key, or anything inside it, was set by the command line, by Python or by `file`."""
        value = self.get(name)
        inner = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Config)]
        if any(each.is_typed(key, file) for each in inner for key in each):
            return True
        return not isinstance(value, Config) and self.file_of(name) in ("", file or "")

    def rewrite(self, name: str, value: Any) -> None:
        """Replaces a key's value with an equivalent one, and keeps its origin."""
        origins = dict(self._origins)
        self[name] = value
        self.__dict__["_origins"] = origins

    def settle(self, name: str, value: Any, origin: str) -> None:
        """Sets a key that the user left unset, even in a frozen config. The value is not checked."""
        dict.__setitem__(self, name, value)
        self._origins[name] = origin

    def at(self, dotted: str) -> Any:
        """Returns the value of a dotted key, such as "SOLVER.BASE_LR"."""
        return functools.reduce(operator.getitem, dotted.split("."), self)

    def plugin_keys(self) -> Iterator[str]:
        """Yields the dotted names of the plugins' keys and sections that the config lists."""
        for name, value in list(self.items()) if self._has_fixed_keys() else ():
            if name not in self._keys:
                yield self.key_of(name)
            if isinstance(value, Config):
                yield from value.plugin_keys()

    def list_plugin_keys(self, dotted: Sequence[str]) -> None:
        """Makes these the plugins' keys that the config lists, in this order."""
        held: dict[str, Any] = {name: dict.pop(self, name) for name in list(self) if name not in self._keys}
        for name in self._names_in(dotted):
            # A default is looked up again, since a plugin may have declared the key anew.
            if name in held and (name in self._origins or isinstance(held[name], list | Config)):
                dict.__setitem__(self, name, held[name])
            elif name not in self:
                self._add_default(name, self._key(name))
        for section in self.values():
            if isinstance(section, Config) and section._has_fixed_keys():
                section.list_plugin_keys(dotted)

    def merge_from_file(self, cfg_filename: str | os.PathLike[str], imports_plugins: bool = True) -> None:
        """Merges a YAML file or a shipped recipe, after its `_BASE_` files."""
        path = find_config(os.fspath(cfg_filename))
        sections = read_with_bases(path)
        plugins = [plugin for section in sections for plugin in section.get("PLUGINS") or ()]
        for section in sections:
            # A run's config.yaml lists every key. A default in it matters only against a value that is set already.
            is_of_run = {"VERSION", "DEFAULT_HOOKS", "HOOKS"} <= section.keys() and not any(self.plugin_keys())
            merge = functools.partial(
                self._merge_written, without_idle_keys(section) if is_of_run else section, str(path)
            )
            if imports_plugins:
                self._merge_with_plugins(merge, plugins)
            else:
                merge()
        self.rewrite("OUTPUT_DIR", self.OUTPUT_DIR or str(Path("output", run_name(path))))

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        """Merges `[KEY, VALUE, ...]`. String values are parsed as on the command line."""
        if len(cfg_list) % 2:
            # A value may be a secret, and a word that is out of place may be a value.
            words = [word if str(word).partition(".")[0].upper() in self else "..." for word in cfg_list]
            raise UserError(f"Overrides come as KEY VALUE pairs, but one of these lacks its other half: {words}")
        pairs = zip(cfg_list[::2], cfg_list[1::2], strict=True)
        for name, value in sorted(pairs, key=lambda pair: _merging_order(pair[0])):
            parsed = Text(value) if isinstance(value, str) else value
            self._merge_with_plugins(functools.partial(self._merge_value, name, parsed, ""))

    def merge_from_other_cfg(self, cfg_other: Mapping[str, Any]) -> None:
        self._merge_with_plugins(lambda: self._merge(cfg_other, ""))

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def dump(self, **kwargs: Any) -> str:
        return dump_yaml(self.to_dict(), **kwargs)

    def choices(self, name: str, items: Sequence[Any]) -> list["Config"]:
        """Converts names or mappings to `{NAME, ARGS}` sections, as assigning them to the key `name` would."""
        return _make_choices(items, self._key(name), self._prefix + name, "")

    def thawed(self) -> "Config":
        """Returns an unfrozen copy."""
        thawed = self.clone()
        thawed.defrost()
        return thawed

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or self._declared(name) is not None else default

    def __missing__(self, name: str) -> Any:
        if (key := self._declared(name)) is None:
            raise KeyError(name)
        self._add_default(name, key)
        return self[name]

    def __getattr__(self, name: str) -> Any:
        if name in self or (name.isupper() and self._declared(name) is not None):
            return self[name]
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        self._assign(name, value, "")

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, *default: Any) -> Any:
        self._check_writable(name)
        return dict.pop(self, name, *default)

    def update(self, *others: Any, **values: Any) -> None:
        for name, value in dict(*others, **values).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would refill a frozen copy through __setitem__.
        return _restore, (dict(self), self.__dict__)

    def _immutable(self, is_immutable: bool) -> None:
        super()._immutable(is_immutable)
        for value in self.values():
            for item in value if isinstance(value, list) else ():
                if isinstance(item, Config):
                    item._immutable(is_immutable)

    def _has_fixed_keys(self) -> bool:
        return type(self._keys) is dict

    def _key(self, name: str) -> Any:
        """Returns the entry of the table of keys for one of this section's names, or None."""
        return self._keys[name] if self._keys is not None and name in self._keys else self._declared(name)

    def _declared(self, name: str) -> Any:
        is_unknown = self._has_fixed_keys() and name not in self._keys and "." not in str(name)
        return find_key(self.key_of(name)) if is_unknown else None

    def _names_in(self, dotted: Iterable[str]) -> list[str]:
        """Returns the names that these dotted keys, or their sections, have in this section."""
        inner = (each.removeprefix(self._prefix) for each in dotted if each.startswith(self._prefix))
        return list(dict.fromkeys(each.partition(".")[0] for each in inner))

    def _add_default(self, name: str, key: Any) -> None:
        default: Any
        if isinstance(key, dict | Args):
            default = Config(key if isinstance(key, dict) else None, f"{self._prefix}{name}.", self._is_stored)
        elif isinstance(key, Choices):
            default = self.choices(name, key.default)
        else:
            default = copy.copy(key.earlier if self._is_stored and key.earlier is not None else key.default)
        dict.__setitem__(self, name, default)
        if self.is_frozen():
            self.freeze()

    def _check_writable(self, name: str) -> None:
        if self.is_frozen():
            raise AttributeError(f"{self._prefix}{name} cannot be changed: the config is frozen.")

    def _merge_with_plugins(self, merge: Callable[[], None], plugins: Sequence[str] = ()) -> None:
        """Calls `merge`. Only if it meets an unknown key are the plugins imported, since most of them import torch."""
        try:
            merge()
            return
        except UnknownKey:
            pass
        import_plugins([*self.get("PLUGINS", ()), *plugins])
        merge()

    def _merge_written(self, values: Mapping[str, Any], origin: str, only_known: bool = False) -> None:
        """Merges a file's content or a stored config, either of which may have the earlier key MODEL.WINOGRAD."""
        rest: Any = copy.copy(values)
        winograd = rest.pop("MODEL.WINOGRAD", None)
        if isinstance(model := rest.get("MODEL"), dict) and "WINOGRAD" in model:
            rest["MODEL"] = copy.copy(model)
            winograd = rest["MODEL"].pop("WINOGRAD")
        self._merge(self._known(rest) if only_known else rest, origin)
        if winograd is not None:
            try:
                kernels = kernels_after_winograd(self.MODEL.CPU_KERNELS, winograd)
            except ValueError as error:
                raise _error(origin, f"MODEL.WINOGRAD: {error}") from None
            self.MODEL._assign("CPU_KERNELS", kernels, origin)

    def _known(self, values: Any) -> Any:
        """Returns a stored value of this section without the keys that nothing declares."""
        if not (self._has_fixed_keys() and isinstance(values, Mapping)):
            return values
        return {
            name: own._known(value) if isinstance(own := self[name], Config) else value
            for name, value in values.items()
            if self._key(name) is not None
        }

    def _merge(self, values: Mapping[str, Any], origin: str) -> None:
        origins = getattr(values, "origins", {})
        seen: set[str] = set()
        for name in _leaf_keys(values):
            if name in seen:
                raise UserError(f"{origin}: {self._prefix}{name} is given twice, once with dots. Keep one.")
            seen.add(name)
        for name in sorted(values, key=_merging_order):
            # Inside ARGS the keys are the user's own, and a dot in one (a layer's name, say) is just a dot.
            is_open = self._keys is None
            self._merge_value(
                name if is_open else str(name), values[name], origins.get(name, origin), split=not is_open
            )

    def _merge_value(self, dotted: Any, value: Any, origin: str, split: bool = True) -> None:
        """Merges one value. A mapping is merged key by key; anything else replaces what was there."""
        self._check_writable(dotted)
        first, _, rest = dotted.partition(".") if split else (dotted, "", "")
        name: Any = as_key(first) if split and self._keys is None else first
        if rest and name not in self and self._declared(name) is None:
            self._assign(name, {}, origin, f".{rest}")
        current = self.get(name)
        if rest and isinstance(current, Config):
            current._merge_value(rest, value, origin)
        elif rest:
            self._merge_into_list(name, rest, value, origin)
        elif isinstance(self._keys, Sections) and guess(value) is None:
            self.pop(name, None)  # a base config's section is dropped
        elif isinstance(current, Config) and isinstance(current._keys, Sections) and not guess(value):
            self._assign(name, {}, origin)
        elif isinstance(current, Config) and (self._keys is not None or isinstance(guess(value), Mapping)):
            current._merge(current._as_mapping(value, origin), origin)
            self._origins[name] = origin
        else:
            self._assign(name, value, origin)
            if name == "NAME" and current != self.NAME and "ARGS" in self:
                self.dropped_args.update(plain(self.ARGS))
                self["ARGS"] = {}
            if name == "PLUGINS" and self._keys is not None:
                # PLUGINS accumulates, because a base config's components still need its plugins.
                added = [locate_plugin(plugin) for plugin in self.PLUGINS]
                dict.__setitem__(self, name, list(dict.fromkeys([*current, *added])))

    def _merge_into_list(self, name: str, rest: str, value: Any, origin: str) -> None:
        """Sets a key inside a list of components, where a number picks the entry: `HOOKS.0.ARGS.period`."""
        position, _, inner = rest.partition(".")
        items = self[name] if isinstance(self[name], list) else []
        choices = {str(number): item for number, item in enumerate(items) if isinstance(item, Config)}
        if position not in choices:
            listed = f"entries {', '.join(choices)}" if choices else "no keys of its own"
            raise _error(origin, f"{self._prefix}{name}.{rest} is not a key: {self._prefix}{name} has {listed}.")
        choice = choices[position]
        choice._merge({inner: value} if inner else choice._as_mapping(value, origin), origin)

    def _assign(self, name: str, value: Any, origin: str, rest: str = "") -> None:
        self._check_writable(name)
        full = f"{self._prefix}{name}"
        key = self._key(name)
        if self._keys is not None and key is None:
            raise UnknownKey(*_error(origin, f"{full}{rest} is not a key. {self._suggestion(name, rest)}").args)
        if full.count(".") > MAX_DEPTH:
            raise _error(origin, f"{full} is nested more than {MAX_DEPTH} deep, the limit for a config.")
        try:
            if isinstance(key, Key):
                value = _convert_for_key(value, key)
            elif isinstance(key, Choices):
                value = _make_choices(value, key, full, origin)
            elif key is not None or isinstance(guess(value), Mapping):
                value = _make_section(value, key if isinstance(key, dict) else None, full, origin)
            else:
                plain(value)  # refuses what could not be saved with the run
                value = _guess_nested(value)
        except ValueError as error:
            raise _error(origin, f"{full}: {error}") from None
        dict.__setitem__(self, name, value)
        self._origins[name] = origin

    def _as_mapping(self, value: Any, origin: str) -> Mapping[str, Any]:
        meaning = guess(value)
        if meaning is None or isinstance(meaning, Mapping):
            return meaning or {}
        names = list(self) if self._has_fixed_keys() else []
        if "NAME" in names and isinstance(value, str) and ":" not in value:
            return {"NAME": value}
        example = f"{next(iter(names), 'name')}: ..."
        # Arguments that did not parse may hold a secret.
        shown = "" if ".ARGS." in self._prefix or "ARGS" in str(value) else f" {plain(value)!r}"
        raise _error(origin, f"{self._prefix[:-1]} holds keys, as in {{{example}}}, not the value{shown or ' given'}.")

    def _suggestion(self, name: str, rest: str) -> str:
        elsewhere = [key for key in all_keys() if key.endswith(f".{(name + rest).upper()}")]
        if elsewhere and self._key(name.upper()) is None:
            return f"Did you mean {' or '.join(elsewhere)}?"
        # An entry of a list has keys that the flat table lacks.
        dotted = [*flat_keys(self._keys, self._prefix), *all_keys()]
        inner = [each.removeprefix(self._prefix) for each in dotted if each.startswith(self._prefix)]
        return suggest(name + rest, inner if rest else self._names_in(dotted), self._prefix)


def _restore(items: dict[str, Any], attributes: dict[str, Any]) -> Config:
    node = Config()
    dict.update(node, items)
    node.__dict__.update(attributes)
    return node


def _error(origin: str, problem: str) -> UserError:
    return UserError(f"{origin}: {problem}" if origin else problem)


def _merging_order(key: object) -> tuple[bool, bool]:
    """Sorts PLUGINS first, as they may declare the other keys, and ARGS last, as a new NAME drops the old ARGS."""
    return key != "PLUGINS", ".ARGS." in f".{key}."


def _leaf_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        dotted = f"{prefix}{name}"
        yield from _leaf_keys(value, f"{dotted}.") if isinstance(value, Mapping) else [dotted]


def _guess_nested(value: Any) -> Any:
    value = guess(value)
    return [_guess_nested(item) for item in value] if isinstance(value, list | tuple) else value


def _convert_for_key(value: Any, key: Key) -> Any:
    if key.default in ("", []) and (guess(value) is None or value == ""):
        return copy.copy(key.default)
    value = convert(value, key.kind)
    for number in value if isinstance(value, list) else [value]:
        if key.minimum is not None and isinstance(number, int | float) and number < key.minimum:
            raise ValueError(f"must be at least {key.minimum:g}, not {number:g}.")
    return value


def _make_section(value: Any, keys: Mapping[str, Any] | None, name: str, origin: str) -> Config:
    section = Config(keys, f"{name}.")
    section._merge(section._as_mapping(value, origin), origin)
    return section


def make_choice(value: Any, key: str, origin: str = "") -> Config:
    """Returns a name or a mapping as a section with NAME and ARGS. Messages call that section `key`."""
    return _make_section(value, choice_keys(), key, origin)


def _make_choices(value: Any, key: Choices, name: str, origin: str) -> list[Config]:
    meaning = guess(value)
    items = meaning if isinstance(meaning, list | tuple) else [] if meaning in (None, "") else [value]
    return [_make_section(item, key.keys, f"{name}.{number}", origin) for number, item in enumerate(items)]
