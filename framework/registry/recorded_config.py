"""A config as a run records it: with the defaults of its components' ARGS filled in, and its secrets masked."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from framework.config.derived import training_datasets, training_transforms
from framework.config.node import Config, make_choice
from framework.config.values import plain
from framework.errors import UserError
from framework.io.credentials import has_secrets, mask_secrets
from framework.registry import (
    ALL_PARTS,
    BACKBONES,
    BATCH_TRANSFORMS,
    DATASETS,
    EVALUATORS,
    HOOK_LISTS,
    LR_SCHEDULERS,
    MODELS,
    OPTIMIZERS,
    STEPS,
    TRANSFORMS,
    Registry,
    maker_name,
)
from framework.registry.signature import Signature, map_nested


def part_choices(cfg: Config, key: str) -> list[Config]:
    """Returns what MODEL.<key> chooses, which is one component or a list of them."""
    return list(chosen) if isinstance(chosen := cfg.MODEL[key], list | tuple) else [chosen]


def choices_of(cfg: Config) -> Iterator[tuple[Registry, Config]]:
    """Yields each component that a config names, with its registry."""
    uses = [
        (MODELS, [cfg.MODEL]),
        (BACKBONES, [cfg.MODEL.BACKBONE]),
        *((registry, part_choices(cfg, key)) for key, registry in ALL_PARTS.items()),
        (DATASETS, [*training_datasets(cfg), *cfg.DATASETS.TEST]),
        (TRANSFORMS, [*training_transforms(cfg), *cfg.INPUT.TEST_TRANSFORMS]),
        (BATCH_TRANSFORMS, cfg.INPUT.BATCH_TRANSFORMS),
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


def recorded_config(cfg: Config) -> dict[str, Any]:
    """Returns the config as plain values. Those of its components that are not registered are left as they are."""
    cfg = cfg.thawed()
    model = _signature(MODELS, cfg.MODEL)
    parts = {"backbone": [cfg.MODEL.BACKBONE]} | {maker_name(key): part_choices(cfg, key) for key in ALL_PARTS}
    unused = [id(part) for name, own in parts.items() if not (model and name in model.parameters) for part in own]
    for registry, choice in choices_of(cfg):
        if id(choice) not in unused:
            _fill_defaults(registry, choice)
    return mask_secrets(cfg.to_dict(), declared_secrets(cfg))


def declared_secrets(cfg: Config) -> dict[str, bool]:
    """Returns the dotted keys of the ARGS that their components declare to be secrets (True) or not to be (False)."""
    return {key: each for registry, choice in choices_of(cfg) for key, each in secrets_of(registry, choice).items()}


def secrets_of(registry: Registry, choice: Config) -> dict[str, bool]:
    """Does the same for one component, and those nested in it."""
    if (signature := _signature(registry, choice)) is None:
        return {}
    declared = {choice.ARGS.key_of(name): is_secret for name, is_secret in signature.secrets.items()}

    def add(inner: Registry, item: Any, key: str) -> None:
        with suppress(UserError):  # which `Component` reports, with its origin
            declared.update(secrets_of(inner, make_choice(item, key)))

    for name, (inner, depth) in signature.nested.items():
        if (value := plain(choice.ARGS.get(name))) is not None:
            map_nested(partial(add, inner), value, depth, choice.ARGS.key_of(name))
    return declared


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
    entry = registry.entries().get(choice.NAME)
    return Signature(registry, entry) if entry else None
