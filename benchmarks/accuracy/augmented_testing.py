"""Scores a trained detector with and without test-time augmentation, and times `predict` for each."""

import argparse
import time
from pathlib import Path

from benchmarks.runs import scored_run, write_record
from framework import IndexedDataset, Predictor, Wanted, recognise

SETTINGS = {
    "none": {"ENABLED": False},
    "flip": {"ENABLED": True},
    "sizes": {"ENABLED": True, "MIN_SIZES": [256, 320, 384], "FLIP": False},
    "both": {"ENABLED": True, "MIN_SIZES": [256, 320, 384]},
}
TIMED_IMAGES = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True, help="the folder of a finished run at a short side of 320")
    parser.add_argument("--data", type=Path, required=True, help="its data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/augmented_testing.json"))
    args = parser.parse_args()

    weights, validation = args.run / "model_final.pth", IndexedDataset(recognise(args.data), "val", Wanted(), None)
    files = [validation.file_name(position) for position in range(min(TIMED_IMAGES, len(validation)))]
    predictors = {name: Predictor(weights, overrides=["TEST.AUG", each]) for name, each in SETTINGS.items()}
    seconds: dict[str, list[float]] = {name: [] for name in SETTINGS}
    for _ in range(args.rounds + 1):  # the first warms up
        for name, predictor in predictors.items():
            started = time.perf_counter()
            predictor(files)
            seconds[name].append(time.perf_counter() - started)
    rows = {}
    for name, setting in SETTINGS.items():
        run = ("--config", args.run / "config.yaml", "--data", args.data, "MODEL.WEIGHTS", weights)
        scores = scored_run(*run, "--eval-only", "TEST.AUG", setting)
        costs = [round(own / plain, 2) for own, plain in zip(seconds[name][1:], seconds["none"][1:], strict=True)]
        rows[name] = {"AP": scores["bbox/AP"], "AP50": scores["bbox/AP50"], "cost": costs}
    write_record(args.output, {"model": predictors["none"].cfg.MODEL.NAME, "rows": rows})
