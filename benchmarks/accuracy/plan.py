"""Trains by the plan, and by three recipes of a release for about as long, on five small datasets."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.accuracy.plan_data import DATASETS, write_holdouts
from benchmarks.runs import REPOSITORY, write_record
from framework import IndexedDataset, Wanted, recognise

RELEASE = "0da0089"
RECIPES = ("fcos_r18_small", "faster_rcnn_r18_small", "detr_r50")
CONTENDERS, SEEDS = ("plan", *RECIPES), (0, 1)
# The steps of each recipe that take about as long as the plan, on a CPU with bf16.
STEPS = {
    "bccd": (480, 420, 55),
    "renamed_animals": (360, 310, 48),
    "fruits_nuts": (360, 310, 55),
    "drone": (400, 370, 90),
    "sachets": (400, 340, 60),
}


def train(checkout: Path, folder: Path, *arguments: object) -> None:
    """Trains on one thread, and notes the CPU time in `folder`. It skips a run that is done."""
    if (folder / "seconds.json").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)  # a resumed run's time would be too short
    command = [sys.executable, "-m", "framework", "train", *map(str, arguments), "OUTPUT_DIR", str(folder)]
    variables = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=checkout, env=variables) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    (folder / "seconds.json").write_text(json.dumps(round(usage.ru_utime + usage.ru_stime)))


def score(runs: dict[Path, Path]) -> dict[str, float]:
    """Returns pycocotools' box AP and AP50 of the runs' last detections, pooled, and a run's mean CPU time.

    Args:
        runs: the run's folder for each hold-out's. The hold-outs have the same categories.
    """
    images: list[dict[str, int]] = []
    objects: list[dict[str, Any]] = []
    detections: list[dict[str, Any]] = []
    for data, run in runs.items():
        truth, pooled_ids = IndexedDataset(recognise(data), "val", Wanted(), None).truth, {}
        for image in map(truth.of_image, range(len(truth.index))):
            pooled_ids[image["image_id"]] = len(images)
            columns = (image[name].tolist() for name in ("bbox", "labels", "area", "iscrowd"))
            for box, label, area, is_crowd in zip(*columns, strict=True):
                ids = {"id": len(objects) + 1, "image_id": len(images), "category_id": truth.category_ids[label]}
                objects.append(ids | {"bbox": box, "area": area, "iscrowd": int(is_crowd)})
            images.append({"id": len(images)})
        found = json.loads((run / "detections_bbox.json").read_bytes())
        detections += [each | {"image_id": pooled_ids[each["image_id"]]} for each in found]
    seconds = round(mean(json.loads((run / "seconds.json").read_bytes()) for run in runs.values()))
    if not detections:
        return {"AP": 0, "AP50": 0, "seconds": seconds}
    coco = COCO()
    coco.dataset = {"images": images, "annotations": objects, "categories": [{"id": key} for key in truth.category_ids]}
    with redirect_stdout(None):
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(detections), "bbox")
        scoring.params.maxDets = [len(detections)]  # all count
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"][:, :, :, 0, 0]
    by_name = {"AP": precision, "AP50": precision[0]}
    return {name: round(100 * float(each[each > -1].mean()), 2) for name, each in by_name.items()} | {
        "seconds": seconds
    }


def lead(row: dict[str, Any], recipe: str) -> float:
    """Returns by how much the plan's AP is above a recipe's on one dataset, over the seeds."""
    return mean(own["AP"] - other["AP"] for own, other in zip(row["plan"], row[recipe], strict=True))


def find_misses(results: dict[str, dict[str, Any]]) -> list[str]:
    """Returns the targets that the plan misses."""
    misses = [
        f"{name}: it is {-lead(row, recipe):.1f} AP behind {recipe}"
        for name, row in results.items()
        for recipe in RECIPES
        if lead(row, recipe) < -2
    ]
    for recipe in RECIPES:
        if (ahead := mean(lead(row, recipe) for row in results.values())) < 10:
            misses.append(f"it is only {ahead:.1f} AP ahead of {recipe}")
    if (found := mean(run["AP50"] for run in results["drone"]["plan"])) < 92:
        misses.append(f"drone: its AP50 is {found:.1f}")
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with the datasets, and coco/")
    parser.add_argument("--runs", type=Path, default=Path("output/plan_benchmark"), help="finished runs are kept here")
    parser.add_argument("--jobs", type=int, default=2, help="how many runs train at once")
    parser.add_argument("--output", type=Path, default=Path("output/plan.json"))
    args = parser.parse_args()
    runs, release = args.runs.resolve(), args.runs.resolve() / "release"
    if not release.exists():
        subprocess.run(["git", "clone", "-q", "--no-checkout", REPOSITORY, release], check=True)
        subprocess.run(["git", "-C", release, "checkout", "-q", RELEASE, "--"], check=True)

    holdouts = {name: write_holdouts(name, args.data.resolve(), runs / "data") for name in DATASETS}

    def train_each(name: str, contender: str, seed: int) -> dict[Path, Path]:
        folders = {data: runs / name / contender / f"{number}_{seed}" for number, data in enumerate(holdouts[name])}
        for data, folder in folders.items():
            if contender == "plan":
                train(REPOSITORY, folder, "--data", data, "SEED", seed)
            else:
                steps = STEPS[name][RECIPES.index(contender)]
                length = ("SOLVER.MAX_ITER", steps, "TEST.EVAL_PERIOD", steps)
                train(release, folder, "--config", contender, "--data", data, "SEED", seed, *length)
        return folders

    with ThreadPoolExecutor(args.jobs) as pool:
        trained = {each: pool.submit(train_each, *each) for each in product(DATASETS, CONTENDERS, SEEDS)}
    results, plans = {}, {}
    for name in DATASETS:
        results[name] = {each: [score(trained[name, each, seed].result()) for seed in SEEDS] for each in CONTENDERS}
        plan = yaml.safe_load((runs / name / "plan" / "0_0" / "plan.yaml").read_bytes())
        plans[name] = {"base": plan["_BASE_"], "scale": plan.get("INPUT", {}).get("SCALE")}
    leads = {recipe: round(mean(lead(row, recipe) for row in results.values()), 1) for recipe in RECIPES}
    misses = find_misses(results)
    write_record(
        args.output, {"release": RELEASE, "plans": plans, "results": results, "leads": leads, "misses": misses}
    )
    return int(bool(misses))
