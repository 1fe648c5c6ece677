"""The flags of the scripts that the recipes replace, as aliases for config keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Alias:
    """`implies` holds other keys that the flag sets, unless the command line sets them itself."""

    flag: str
    metavar: str
    key: str
    implies: Mapping[str, str] = field(default_factory=dict)


# The COCO script's batch size is per process.
_PER_PROCESS = {"SOLVER.SCALE_WITH_WORLD_SIZE": "batch"}

ALIASES = (
    Alias("--num_epochs", "N", "SOLVER.MAX_EPOCHS"),
    Alias("--coco_image_path", "DIR", "DATASETS.TRAIN.0.ARGS.images", _PER_PROCESS),
    Alias("--annotation_path", "FILE", "DATASETS.TRAIN.0.ARGS.annotations", _PER_PROCESS),
)


def alias_overrides(values: Mapping[str, str | None]) -> dict[str, str]:
    """The keys to set, given each flag's value, or None for a flag that is absent."""
    overrides: dict[str, str] = {}
    for alias in ALIASES:
        if (value := values.get(alias.flag)) is not None:
            overrides |= {**alias.implies, alias.key: value}
    return overrides
