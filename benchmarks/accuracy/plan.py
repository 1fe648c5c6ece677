"""Trains by the plan, and by three recipes of a release for about as long, on five small datasets."""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from benchmarks.accuracy.plan_data import DATASETS, write_holdouts
from benchmarks.runs import REPOSITORY

RELEASE = "0da0089"
SEEDS = (0, 1)
RECIPES = ("fcos_r18_small", "faster_rcnn_r18_small", "detr_r50")
# The steps of each recipe that take about as long as the plan, on a CPU with bf16.
STEPS = {
    "bccd": (480, 420, 55),
    "renamed_animals": (360, 310, 48),
    "fruits_nuts": (360, 310, 55),
    "drone": (260, 240, 45),
    "sachets": (400, 340, 60),
}


def train(checkout: Path, folder: Path, *arguments: object) -> None:
    """Trains on one thread, and notes the CPU time in `folder`. It skips a run that is done or under way."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(f"{folder}.lock", timeout=0):
            if not (folder / "seconds.json").exists():
                command = [sys.executable, "-m", "framework", "train", *map(str, arguments), "OUTPUT_DIR", folder]
                environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
                before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                subprocess.run(command, cwd=checkout, env=environment, check=True)
                seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
                (folder / "seconds.json").write_text(json.dumps(round(seconds)))
    except Timeout:
        pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", type=Path, default=Path("output/plan_benchmark"))
    parser.add_argument("--contenders", nargs="+", default=["plan", *RECIPES])
    args = parser.parse_args()
    runs, release = args.runs.resolve(), args.runs.resolve() / "release"
    if not release.exists():
        subprocess.run(["git", "clone", "-q", "--no-checkout", REPOSITORY, release], check=True)
        subprocess.run(["git", "-C", release, "checkout", "-q", RELEASE, "--"], check=True)
    holdouts = {name: write_holdouts(name, args.data.resolve(), runs / "data") for name in DATASETS}
    jobs = [(name, number, seed) for seed in SEEDS for name in DATASETS for number in range(len(holdouts[name]))]
    jobs.sort(key=lambda job: len(holdouts[job[0]]) > 1 and job[1] != job[2])
    for name, number, seed in jobs:
        for contender in args.contenders:
            folder, data = runs / name / contender / f"{number}_{seed}", holdouts[name][number]
            steps = STEPS[name][RECIPES.index(contender)]
            length = "SOLVER.MAX_ITER", steps, "TEST.EVAL_PERIOD", steps
            train(release, folder, "--config", contender, "--data", data, "SEED", seed, *length)
    return 0
