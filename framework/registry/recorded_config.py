"""A config as a run records it: with the defaults of its components' ARGS filled in, and its secrets masked."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from framework.config.declared import declared_with, find_key, find_part, fits
from framework.config.derived import training_datasets, training_transforms
from framework.config.keys import Key
from framework.config.node import Config, get_cfg, make_choice
from framework.config.values import plain
from framework.credentials.masking import MASK, has_secrets, mask_secrets
from framework.errors import UserError
from framework.registry import (
    BACKBONES,
    BATCH_TRANSFORMS,
    DATASETS,
    EVALUATORS,
    HOOK_LISTS,
    LR_SCHEDULERS,
    MODELS,
    OPTIMIZERS,
    SAMPLERS,
    STEPS,
    TASKS,
    TRANSFORMS,
    Registry,
)
from framework.registry.component import chosen
from framework.registry.signature import Signature, map_nested


def choices_of(cfg: Config) -> Iterator[tuple[Registry, Config]]:
    """Yields each component that a config names, with its registry."""
    yield from _core_choices(cfg)
    for key in cfg.plugin_keys():
        yield from parts_at(cfg, key)


def parts_at(cfg: Config, key: str) -> list[tuple[Registry, Config]]:
    """Returns the components that a key chooses, if it is a `Part`, each with its registry."""
    return [(part.registry, choice) for choice in chosen(cfg, key)] if (part := find_part(key)) else []


def _core_choices(cfg: Config) -> Iterator[tuple[Registry, Config]]:
    uses = [
        (MODELS, [cfg.MODEL]),
        (BACKBONES, [cfg.MODEL.BACKBONE]),
        (DATASETS, [*training_datasets(cfg), *cfg.DATASETS.TEST]),
        (TRANSFORMS, [*training_transforms(cfg), *cfg.INPUT.TEST_TRANSFORMS]),
        (BATCH_TRANSFORMS, cfg.INPUT.BATCH_TRANSFORMS),
        (SAMPLERS, [cfg.DATALOADER.SAMPLER]),
        (
            OPTIMIZERS,
            [cfg.SOLVER.OPTIMIZER, *(each.OPTIMIZER for each in cfg.SOLVER.PARAM_GROUPS if each.OPTIMIZER.NAME)],
        ),
        (LR_SCHEDULERS, [cfg.SOLVER.LR_SCHEDULER]),
        (STEPS, [cfg.SOLVER.STEP]),
        (EVALUATORS, cfg.TEST.EVALUATORS),
        *((registry, cfg[key]) for key, registry in HOOK_LISTS.items()),
    ]
    return ((registry, choice) for registry, choices in uses for choice in choices)


def keys_taken(cfg: Config) -> set[str]:
    """Returns the keys that the config's components take as parameters, with its task and the parts that they take."""
    waiting = list(_core_choices(cfg))
    taken: set[str] = set()
    if model := MODELS.find(cfg.MODEL.NAME):
        waiting.append((TASKS, make_choice({"NAME": str(model.options["task"])}, "the task")))
    while waiting:
        for _, signature in _with_nested(*waiting.pop()):
            for key in set(signature.config_keys().values()) - taken:
                taken.add(key)
                waiting += parts_at(cfg, key)
    return taken


def changed_plugin_keys(cfg: Config) -> list[str]:
    """Returns the plugins' keys and sections that are not at their defaults."""
    defaults = get_cfg()
    known = (key for key in cfg.plugin_keys() if find_key(key) is not None)
    return [key for key in known if plain(cfg.at(key)) != plain(defaults.at(key))]


def list_used_keys(cfg: Config) -> set[str]:
    """Makes a config list the keys of the plugins that it uses, and no others, in place. It returns `keys_taken`."""
    taken = keys_taken(cfg)
    cfg.list_plugin_keys(declared_with(taken.union(changed_plugin_keys(cfg))))
    return taken


def recorded_config(cfg: Config) -> dict[str, Any]:
    """Returns the config as plain values. Those of its components that are not registered are left as they are."""
    cfg = cfg.thawed()
    parts = [each for key in list_used_keys(cfg) for each in parts_at(cfg, key)]
    model = _signature(MODELS, cfg.MODEL)
    for registry, choice in (*_core_choices(cfg), *parts):
        if choice is not cfg.MODEL.BACKBONE or (model and "backbone" in model.parameters):
            _fill_defaults(registry, choice)
    return mask_secrets(cfg.to_dict(), declared_secrets(cfg))


def given_values(cfg: Config) -> dict[str, Any]:
    """Returns the config as plain values, without the plugins' keys that only stand at their defaults."""
    cfg = cfg.thawed()
    for key in list(cfg.plugin_keys()):
        section, _, name = key.rpartition(".")
        if name != "NAME" and isinstance(find_key(key), Key) and cfg.at(section).file_of(name) is None:
            del cfg.at(section)[name]
    return cfg.to_dict()


def declared_secrets(cfg: Config) -> dict[str, bool]:
    """Returns the dotted keys that are declared to be secrets (True) or not to be (False), those in ARGS included."""
    declared, changed = {}, changed_plugin_keys(cfg)
    for name in cfg.plugin_keys():
        if isinstance(key := find_key(name), Key):
            # A default in the source is no secret, and a masked value has to fit the key's type.
            if name not in changed or not fits(MASK, key.kind):
                declared[name] = False
            elif key.secret is not None:
                declared[name] = key.secret
    for registry, choice in choices_of(cfg):
        declared |= secrets_of(registry, choice)
    return declared


def secrets_of(registry: Registry, choice: Config) -> dict[str, bool]:
    """Does the same for one component, and those nested in it."""
    components = _with_nested(registry, choice)
    return {each.ARGS.key_of(name): mark for each, signature in components for name, mark in signature.secrets.items()}


def _with_nested(registry: Registry, choice: Config) -> list[tuple[Config, Signature]]:
    """Returns a component and those nested in it, each with its signature, as far as they are registered."""
    if (signature := _signature(registry, choice)) is None:
        return []
    found = [(choice, signature)]

    def add(inner: Registry, item: Any, key: str) -> None:
        with suppress(UserError):  # which `Component` reports, with its origin
            found.extend(_with_nested(inner, make_choice(item, key)))

    for name, (inner, depth) in signature.nested.items():
        if (value := plain(choice.ARGS.get(name))) is not None:
            map_nested(partial(add, inner), value, depth, choice.ARGS.key_of(name))
    return found


def _fill_defaults(registry: Registry, choice: Config) -> Config:
    """Adds the default ARGS to `choice`, and to the components nested in it, and returns it."""
    if (signature := _signature(registry, choice)) is None:
        return choice
    for name, value in signature.defaults().items():
        # A default in the source is no secret, and once masked it would have to be given.
        if name not in signature.nested and has_secrets({name: value}, signature.secrets):
            if plain(choice.ARGS.get(name)) == value:
                del choice.ARGS[name]
        elif name not in choice.ARGS:
            choice.ARGS[name] = value
    for name, (inner, depth) in signature.nested.items():
        if (value := plain(choice.ARGS.get(name))) is not None:
            choice.ARGS[name] = map_nested(partial(_with_defaults, inner), value, depth, name)
    return choice


def _with_defaults(registry: Registry, item: Any, key: str) -> Any:
    return plain(_fill_defaults(registry, make_choice(item, key)))


def dropped_arguments(cfg: Config) -> Iterator[str]:
    """Yields a line for each component whose new NAME has dropped ARGS that it would have taken."""
    for registry, choice in choices_of(cfg):
        if choice.dropped_args and (signature := _signature(registry, choice)):
            defaults = signature.defaults()
            lost = {
                name: value
                for name, value in choice.dropped_args.items()
                if name in signature.parameters and name not in choice.ARGS and defaults.get(name) != value
            }
            if lost:
                public = mask_secrets(lost, signature.secrets)
                listed = ", ".join(f"{name}: {value}" for name, value in public.items())
                yield (
                    f"{choice.where('NAME')} is now {choice.NAME!r}, which drops the ARGS {{{listed}}}. "
                    "It takes those too: to keep them, give them again."
                )


def _signature(registry: Registry, choice: Config) -> Signature | None:
    entry = registry.find(choice.NAME)
    return Signature(registry, entry) if entry else None
