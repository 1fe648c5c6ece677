"""Trains by the plan, and by three recipes of a release for about as long, on five small datasets."""

import argparse
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.accuracy.plan_data import DATASETS, write_holdouts
from benchmarks.runs import REPOSITORY, write_record
from framework import IndexedDataset, Wanted, recognise

RELEASE = "0da0089"
SEEDS = (0, 1)
RECIPES = ("fcos_r18_small", "faster_rcnn_r18_small", "detr_r50")
CONTENDERS = ("plan", *RECIPES)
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
                shutil.rmtree(folder, ignore_errors=True)  # a resumed run's time would be too short
                command = [sys.executable, "-m", "framework", "train", *map(str, arguments), "OUTPUT_DIR", str(folder)]
                environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
                before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                subprocess.run(command, cwd=checkout, env=environment, check=True)
                seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
                (folder / "seconds.json").write_text(json.dumps(round(seconds)))
    except Timeout:
        pass


def score(holdouts: list[Path], runs: list[Path]) -> dict[str, float]:
    """Returns pycocotools' box AP and AP50 of the runs' last detections, with their validation images pooled."""
    objects: list[dict[str, Any]] = []
    detections, images = [], []
    for number, (data, run) in enumerate(zip(holdouts, runs, strict=True)):
        truth = IndexedDataset(recognise(data), "val", Wanted(), None).truth
        for image in map(truth.of_image, range(len(truth.index))):
            images.append({"id": (key := f"{number} {image['image_id']}")})
            columns = (image[name].tolist() for name in ("bbox", "labels", "area", "iscrowd"))
            for box, label, area, is_crowd in zip(*columns, strict=True):
                ids = {"id": len(objects) + 1, "image_id": key, "category_id": truth.category_ids[label]}
                objects.append(ids | {"bbox": box, "area": area, "iscrowd": int(is_crowd)})
        found = json.loads((run / "detections_bbox.json").read_bytes())
        detections += [each | {"image_id": f"{number} {each['image_id']}"} for each in found]
    if not detections:
        return {"AP": 0, "AP50": 0}
    coco = COCO()
    coco.dataset = {"images": images, "annotations": objects, "categories": [{"id": key} for key in truth.category_ids]}
    with redirect_stdout(None):
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(detections), "bbox")
        scoring.params.maxDets = [len(detections)]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"][:, :, :, 0, 0]
    by_name = {"AP": precision, "AP50": precision[0]}
    return {name: round(100 * float(values[values > -1].mean()), 2) for name, values in by_name.items()}


def summarise(holdouts: list[Path], folder: Path) -> dict[str, Any]:
    """Returns one contender's scores for each seed on a dataset, and the mean CPU time of its runs."""
    runs = [[folder / f"{number}_{seed}" for number in range(len(holdouts))] for seed in SEEDS]
    seconds = [json.loads((run / "seconds.json").read_bytes()) for of_seed in runs for run in of_seed]
    scores = [score(holdouts, of_seed) for of_seed in runs]
    return {"seconds": round(mean(seconds)), **{name: [each[name] for each in scores] for name in ("AP", "AP50")}}


def find_misses(results: dict[str, dict[str, Any]]) -> list[str]:
    """Returns the targets that the plan misses."""
    misses = []
    for name, row in results.items():
        own, best = row["plan"]["AP"], max((row[recipe]["AP"] for recipe in RECIPES), key=mean)
        if mean(best) - mean(own) > max(2, *(max(each) - min(each) for each in (own, best))):
            misses.append(f"{name}: it is {mean(best) - mean(own):.1f} AP behind the best recipe")
    for recipe in RECIPES:
        if (lead := mean(mean(row["plan"]["AP"]) - mean(row[recipe]["AP"]) for row in results.values())) < 10:
            misses.append(f"it is only {lead:.1f} AP ahead of {recipe}")
    return misses + (["drone: its AP50 is under 92"] if mean(results["drone"]["plan"]["AP50"]) < 92 else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with the five datasets, and coco/")
    parser.add_argument("--runs", type=Path, default=Path("output/plan_benchmark"), help="finished runs are kept here")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="the ones to train")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS, help="the ones to train on")
    parser.add_argument("--output", type=Path, default=Path("output/plan.json"))
    args = parser.parse_args()
    runs, release = args.runs.resolve(), args.runs.resolve() / "release"
    if not release.exists():
        subprocess.run(["git", "clone", "-q", "--no-checkout", REPOSITORY, release], check=True)
        subprocess.run(["git", "-C", release, "checkout", "-q", RELEASE, "--"], check=True)
    holdouts = {name: write_holdouts(name, args.data.resolve(), runs / "data") for name in DATASETS}
    for seed, name, contender in itertools.product(SEEDS, args.datasets, args.contenders):
        for number, data in enumerate(holdouts[name]):
            folder, common = runs / name / contender / f"{number}_{seed}", ("--data", data, "SEED", seed)
            if contender == "plan":
                train(REPOSITORY, folder, *common)
            else:
                steps = STEPS[name][RECIPES.index(contender)]
                train(
                    release, folder, "--config", contender, *common, "SOLVER.MAX_ITER", steps, "TEST.EVAL_PERIOD", steps
                )
    if len(list(runs.glob("*/*/*/seconds.json"))) < len(CONTENDERS) * len(SEEDS) * sum(map(len, holdouts.values())):
        sys.exit("Some runs are still to be done. The same command goes on, and several can run side by side.")
    results = {name: {each: summarise(holdouts[name], runs / name / each) for each in CONTENDERS} for name in DATASETS}
    for name, row in results.items():
        plan = yaml.safe_load((runs / name / "plan" / "0_0" / "plan.yaml").read_bytes())
        row["plan"] |= {"base": plan["_BASE_"], "scale": plan.get("INPUT", {}).get("SCALE")}
    write_record(args.output, {"release": RELEASE, "results": results, "misses": (misses := find_misses(results))})
    return int(bool(misses))
