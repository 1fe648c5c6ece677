"""Finding a run's newest weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.checkpoint.record import BEST_WEIGHTS, FINAL_WEIGHTS
from framework.checkpoint.store import CheckpointStore
from framework.errors import UserError
from framework.weights.checksum import is_intact
from framework.weights.torch_file import load_plain
from framework.weights.weight_file import Weights, read_weights, weights_in


def newest_weights(run: Path, checkpoints: Path) -> Weights:
    """Returns the final weights unless a checkpoint is later. With neither, it returns the best."""
    store = CheckpointStore(checkpoints)
    if (run / FINAL_WEIGHTS).exists():
        final = read_weights(str(run / FINAL_WEIGHTS))
        if final.step is not None and final.step >= max(store.paths(), default=0):
            return final  # without a look at checkpoints, whose shards may be on other hosts
    header = store.load_newest(only_header=True)
    if header and has_final_weights(run, header):
        return replace(read_weights(str(run / FINAL_WEIGHTS)), step=header["training"]["iter"])
    if header is None:
        for file in filter(Path.exists, (run / FINAL_WEIGHTS, run / BEST_WEIGHTS)):
            return read_weights(str(file))
        raise UserError(f"The run in {run} has saved no weights yet. To score others, give MODEL.WEIGHTS.")
    checkpoint = store.load_newest() or {}
    weights = weights_in(checkpoint, str(store.paths()[header["training"]["iter"]]))
    return replace(weights, state={**weights.state, **checkpoint["training"]["eval_weights"]})


def has_final_weights(run: Path, checkpoint: dict[str, Any]) -> bool:
    """Tells whether the run has final weights that are intact, and as new as this checkpoint."""
    file, training = run / FINAL_WEIGHTS, checkpoint["training"]
    if not (file.exists() and is_intact(file)):
        return False
    final = load_plain(file, mmap=True)
    if "iter" in final:
        return bool(final["iter"] >= training["iter"])
    # Before format 3 they have no step. Those of a run that was extended since have the earlier length.
    lengths = [[each["config"]["SOLVER"][key] for key in ("MAX_ITER", "MAX_EPOCHS")] for each in (final, checkpoint)]
    return bool(training["stopped_of"]) and lengths[0] == lengths[1]
