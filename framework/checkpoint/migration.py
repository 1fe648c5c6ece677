"""Reading the checkpoints of earlier formats, and telling what their runs do differently once resumed."""

import itertools
from collections.abc import Callable
from typing import Any

from framework.config.node import Config
from framework.metric_directions import guess_direction
from framework.registry import HOOKS, MODELS
from framework.registry.component import Component
from framework.tasks.build import build_task
from framework.weights.weight_file import stored_split


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Adds what an earlier format lacks, in place. `format` stays that of the file."""
    training = checkpoint["training"]
    if checkpoint["format"] < 2:
        training["stop_pending"] = False
    if checkpoint["format"] < 3:
        training["earlier_split"] = stored_split(checkpoint).stored()
        training |= {"plugins": {}, "directions": _guess_directions(checkpoint)}
    if checkpoint["format"] < 5:
        training |= {"optional_hooks": [], "eval_weights": _take_moving_average(checkpoint)}
        _split_logger(training)
    if checkpoint["format"] < 7:
        training["earlier_split"]["is_before_format_7"] = True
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
    if version < 6 and Component(MODELS, cfg.MODEL).takes("make_retinanet_matcher"):
        fixes.append("RetinaNet's losses are now divided by the batch's count of foreground, and not each image's own.")
    if version < 6 and Component(MODELS, cfg.MODEL).takes("make_rpn_sampler"):
        fixes.append("Anchors and proposals are now sampled for the whole batch at once, so by other random numbers.")
    return fixes


def _guess_directions(checkpoint: dict[str, Any]) -> dict[str, str]:
    """Returns the directions that the run has gone by. "" stands for the first result, before any evaluation."""
    config = checkpoint["config"]
    latest = checkpoint["training"]["hooks"].get("Evaluate", {}).get("state", {}).get("latest", {})
    watched = [hook["ARGS"].get("metric") for hook in config["HOOKS"] if hook["NAME"] == "early_stopping"]
    best = config["TEST"]["BEST_METRIC"] or next(iter(latest), "")
    return {name: guess_direction(name) for name in (best, *filter(None, watched))}


def _take_moving_average(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the built-in moving average, which was its hook's state before format 5."""
    is_listed = any(hook["NAME"] == "moving_average" for hook in checkpoint["config"]["HOOKS"])
    if not is_listed or HOOKS.is_from_plugin("moving_average"):
        return {}
    return _take_state(
        checkpoint["training"], "MovingAverage", lambda state: state.keys() <= checkpoint["model"].keys()
    )


def _split_logger(training: dict[str, Any]) -> None:
    """Divides the state of the one hook that wrote all logs before format 5 between the Runner and TensorBoard's."""
    state = {"losses": [], "scalars": {}, "written_until": 0, "events_until": None}  # a run by hand may have had none
    state |= _take_state(training, "Logger", lambda saved: saved.keys() == state.keys())
    training["metrics"] = {"losses": state["losses"], "scalars": state["scalars"], "until": state["written_until"]}
    training["hooks"]["TensorBoardEventWriter"] = {"state": {"synced": state["events_until"]}, "on_device": []}


def _take_state(training: dict[str, Any], name: str, is_built_in: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """Removes and returns a built-in hook's state. A plugin's class may have its name, and is then renumbered."""
    keys = [key for key in training["hooks"] if key.partition("#")[0] == name]
    for place, key in enumerate(keys):
        if isinstance(state := training["hooks"][key]["state"], dict) and is_built_in(state):
            for hooks in (training["hooks"], *training["hooks_by_rank"]):
                hooks.pop(key, None)
                hooks.update({new: hooks.pop(old) for new, old in itertools.pairwise(keys[place:]) if old in hooks})
            return state
    return {}
