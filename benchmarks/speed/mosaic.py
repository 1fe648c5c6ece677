"""Times a detector's loader with each transform that mixes images, against its plain samples, on one core."""

import argparse
import itertools
import statistics
import time
from typing import Any

import framework as vr
from benchmarks.runs import REPOSITORY, write_record
from framework.runtime.memory import tune_malloc

MOST_SAMPLES = 5  # that a mosaic may cost
PLAIN = ["resize_short_side", "flip"]
PIPELINES: dict[str, list[Any]] = {
    "plain": PLAIN,
    "mosaic": ["mosaic", *PLAIN],
    "mosaic, after resizing": [*PLAIN, "mosaic"],
    **{name: [*PLAIN, {"NAME": name, "ARGS": {"p": 1}}] for name in ("mixup", "copy_paste")},
}
_BATCHES = 30


def time_pipelines(recipe: str, data: str, rounds: int) -> dict[str, float]:
    """Returns each pipeline's median cost in plain samples."""
    loaders: dict[str, Any] = {}
    for name, transforms in PIPELINES.items():
        cfg = vr.get_cfg()
        cfg.merge_from_file(recipe)
        cfg.merge_from_list(["DATASETS.ROOT", data, "DATALOADER.NUM_WORKERS", 0, "INPUT.TRAIN_TRANSFORMS", transforms])
        cfg.merge_from_list(["MODEL.DEVICE", "cpu", "SOLVER.IMS_PER_BATCH", 4])
        next(loaders.setdefault(name, vr.make_data_loader(cfg)))
    seconds = {name: [0.0] * rounds for name in loaders}
    # A batch of each in turn, so that a slow moment of the machine costs them all alike.
    for number, _, (name, loader) in itertools.product(range(rounds), range(_BATCHES), loaders.items()):
        started = time.perf_counter()
        next(loader)
        seconds[name][number] += time.perf_counter() - started
    return {
        name: round(statistics.median(own / plain for own, plain in zip(each, seconds["plain"], strict=True)), 2)
        for name, each in seconds.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="COCO, or a part of it")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tune_malloc()
    rows = {
        recipe: time_pipelines(recipe, args.data, args.rounds) for recipe in ("fcos_r18_small", "mask_rcnn_r18_small")
    }
    write_record(REPOSITORY / "benchmarks" / "results" / "mosaic_cpu.json", {"rows": rows})
    return int(any(cost >= MOST_SAMPLES for row in rows.values() for name, cost in row.items() if "mosaic" in name))
