"""The small record of Detectron2's results, by which the tests check the recipes without it."""

import gzip
import json
from typing import Any

import numpy as np

from benchmarks.agreement.parity import cases, ours
from benchmarks.agreement.parity.settings import compare_settings, flatten
from benchmarks.runs import REPOSITORY
from framework import make_lr_scheduler, make_optimizer
from framework.detection.weights.detectron2 import from_detectron2
from framework.modeling.build import construct_model

Record = dict[str, Any]

_FOLDER = REPOSITORY / "benchmarks" / "results" / "detectron2"


def record_of(theirs: dict[str, Any]) -> Record:
    """Returns what is kept of all that reference.py saved: the settings, and the results on the generated batch."""
    generated = theirs["generated"]
    gradients = {name: each for name, each in from_detectron2(generated["gradients"]).items() if "running_" not in name}
    return {
        **{key: theirs[key] for key in ("version", "learning_rates", "shapes")},
        "settings": flatten(theirs["settings"]),
        "initial": ours.weight_statistics(from_detectron2(theirs["initial"])),
        "losses": generated["losses"],
        "gradients": ours.gradient_digests(gradients),
        "detections": generated["detections"],
    }


def describe_recipe(family: str, record: Record) -> dict[str, Any]:
    """Returns how a recipe's settings, schedule and initial weights differ from Detectron2's."""
    cfg, settings = ours.config_of(family), record["settings"]
    model = construct_model(cfg, ours.vocabulary_of(family))
    count, unlike = compare_settings(cfg, model, settings)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer, 1)
    for step, rate in zip(cases.SCHEDULE_STEPS, record["learning_rates"], strict=True):
        scheduler.seek(step, cfg.SOLVER.MAX_ITER)
        if not np.isclose(own := optimizer.param_groups[0]["lr"], rate, rtol=1e-6, atol=0):
            unlike.append(f"The learning rate at step {step} is {rate} there, and {own} here")
    initial = ours.unlike_initial_weights(ours.weight_statistics(model.state_dict()), record["initial"])
    return {
        "settings": count,
        "unlike_settings": unlike,
        "tensors": len(record["initial"]),
        "unlike_initial_weights": initial,
    }


def write_stored(family: str, record: Record) -> None:
    _FOLDER.mkdir(exist_ok=True)
    (_FOLDER / f"{family}.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))


def read_stored(family: str) -> Record:
    return json.loads(gzip.decompress((_FOLDER / f"{family}.json.gz").read_bytes()))
