"""Reading the checkpoints of earlier formats, and telling what their runs do differently once resumed."""

from typing import Any

from framework.config.node import Config
from framework.metric_directions import guess_direction
from framework.tasks.build import build_task
from framework.weights.weight_file import stored_split


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Adds what an earlier format lacks, in place. `format` stays that of the file."""
    training = checkpoint["training"]
    if checkpoint["format"] < 2:
        training["stop_pending"] = False
    if checkpoint["format"] < 3:
        training["earlier_split"] = stored_split(checkpoint).stored()
        training |= {"plugins": {}, "directions": _guessed_directions(checkpoint)}
    return checkpoint


def describe_fixes(version: int, cfg: Config) -> list[str]:
    """Returns a line for each fix that changes what a run does, since its checkpoint's format `version`."""
    fixes = []
    if version < 2 and "masks" in build_task(cfg).fields:
        fixes.append("Polygons are now rasterised at the size of training, so a mask's edge may move by a pixel.")
    if version < 3:
        fixes.append("It keeps any hold-out that it has. From here on, its images' pixels and its plugins are checked.")
        fixes.append("Its best model now goes by the direction that the evaluator declares, or else TEST.BEST_MODE.")
    if version < 4:
        fixes.append("It keeps its handling of pixels. Left and right classes now change places in a flip.")
    return fixes


def _guessed_directions(checkpoint: dict[str, Any]) -> dict[str, str]:
    """Those that the run has gone by. "" stands for the first result, if it has yet to be evaluated."""
    config = checkpoint["config"]
    latest = checkpoint["training"]["hooks"].get("Evaluate", {}).get("state", {}).get("latest", {})
    watched = [hook["ARGS"].get("metric") for hook in config["HOOKS"] if hook["NAME"] == "early_stopping"]
    best = config["TEST"]["BEST_METRIC"] or next(iter(latest), "")
    return {name: guess_direction(name) for name in (best, *filter(None, watched))}
