"""The record that identifies a run, and the names of its files."""

from dataclasses import dataclass, field
from typing import Any

from framework.annotations.trained_split import Split
from framework.checkpoint.provenance_file import Provenance
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import FORMAT

FINAL_WEIGHTS = "model_final.pth"
BEST_WEIGHTS = "model_best.pth"
KEPT_WEIGHTS = "model_step_{:08d}.pth"  # the final weights of a run that was then extended
PLUGIN_SOURCE = "plugin_source"


@dataclass(frozen=True)
class RunRecord:
    """Identifies a run. It is saved with every checkpoint.

    Attributes:
        config: the config as plain values, scaled as at the first start, with default ARGS and without secrets.
        first_world_size: the number of processes at that start.
        data: the datasets' fingerprints.
        split: which images it trains on and holds out.
        earlier: the split that its own had to respect: that of its starting weights, or one by file name.
        plugins: the digest of each of its plugins' files, by name.
        directions: `min` or `max`, for the results that decide something and that no evaluator has declared.
        optional_hooks: the names of its hooks, past and present, that do not affect training.
        architecture: what the model's `describe_architecture` gave, in the checkpoint that it was read from.
        image_size: the (height, width) of its larger training images, for a task that can predict in tiles.
        provenance: the digests of its data, for provenance.json. A checkpoint does not have them.
        format: the format of the checkpoint that it was read from.
        is_finished: that checkpoint is the run's last, at the length in `config`.
    """

    config: dict[str, Any]
    first_world_size: int
    vocabulary: Vocabulary
    data: str
    split: Split = field(default_factory=Split)
    earlier: Split = field(default_factory=Split)
    plugins: dict[str, str] = field(default_factory=dict)
    directions: dict[str, str] = field(default_factory=dict)
    optional_hooks: list[str] = field(default_factory=list)
    architecture: Any = None
    image_size: tuple[int, ...] | None = None
    provenance: Provenance = field(default_factory=Provenance)
    format: int = FORMAT
    is_finished: bool = False

    def training_fields(self) -> dict[str, Any]:
        """Returns what a checkpoint has of the record under `training`. The rest is part of any weight file."""
        names = ("first_world_size", "data", "plugins", "directions", "optional_hooks")
        return {name: getattr(self, name) for name in names} | {"earlier_split": self.earlier.stored()}
