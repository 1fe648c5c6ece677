"""Trains the small box recipes on a Pascal VOC folder, and the same parts in a plain loop, and compares their AP."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.runs import REPOSITORY, scored_run, write_record

FAMILIES = ("fcos", "faster_rcnn")
TARGET_AP = 50  # on BCCD, in 300 steps


def visionrig(family: str, data: Path, steps: int) -> dict[str, float]:
    """The recipes were chosen on the val split, so the test split is scored too."""
    splits = json.dumps([{"NAME": "detection", "ARGS": {"split": split}} for split in ("val", "test")])
    figures = scored_run(
        "--config", f"{family}_r18_small", "--data", data, "SOLVER.MAX_ITER", steps, "DATASETS.TEST", splits
    )
    return {name.replace("detection_2/", "test/"): value for name, value in figures.items()}


def plain_loop(family: str, data: Path, steps: int) -> dict[str, float]:
    script = REPOSITORY / "benchmarks" / "speed" / "comparison" / "plain_detector.py"
    output = subprocess.check_output([sys.executable, script, family, "--data", data, "--steps", str(steps)])
    return {name: round(value, 2) for name, value in json.loads(output).items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="BCCD, or another folder in Pascal VOC's layout")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("output/small_recipes_benchmark.json"))
    args = parser.parse_args()

    figures = {
        family: {run.__name__: run(family, args.data, args.steps) for run in (visionrig, plain_loop)}
        for family in FAMILIES
    }
    write_record(args.output, {"steps": args.steps, **figures})
    floors = {family: max(TARGET_AP, each["plain_loop"]["bbox/AP"]) for family, each in figures.items()}
    return 0 if all(figures[family]["visionrig"]["bbox/AP"] >= floor for family, floor in floors.items()) else 1
