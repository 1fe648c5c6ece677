"""Compares oriented FCOS with upright FCOS, at equal steps and sizes, on two sets of turned objects."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy.plan import train
from benchmarks.accuracy.plan_data import write_holdouts
from benchmarks.runs import REPOSITORY, write_record
from framework import IndexedDataset, Wanted, recognise
from framework.detection.evaluation.metrics import Scorer
from framework.oriented.boxes import from_corners
from framework.oriented.polygons import smallest_rectangles

DATASETS = ("drone", "sachets")
MODELS = {"oriented": (), "upright": ("MODEL.NAME", "fcos")}  # the plan sets the same sizes for both
STEPS = 300
MOST_BEHIND, LEAST_AHEAD = 5, 20  # in AP50 and in AP75


def score_as_oriented(data: Path, detections: list[dict[str, Any]] | None) -> dict[str, float]:
    """Scores upright detections as oriented boxes. Without any, it scores the ground truth's own upright boxes."""
    truth = IndexedDataset(recognise(data), "val", Wanted(masks=True, contours=True), None).truth
    images = [truth.of_image(position) for position in range(len(truth.index))]
    for image in images:
        image["obb"] = from_corners(torch.from_numpy(smallest_rectangles(image["contours"]))).numpy()
    if detections is None:
        detections = [
            {"image_id": image["image_id"], "category_id": truth.category_ids[label], "score": 1.0, "bbox": box}
            for image in images
            for label, box in zip(image["labels"].tolist(), image["bbox"].tolist(), strict=True)
        ]
    for each in detections:
        x, y, width, height = each.pop("bbox")
        each["obb"] = [x + width / 2, y + height / 2, width, height, 0]
    return pick(Scorer(truth.classes, truth.label_of, len(detections)).score(images, detections, "obb"), "obb")


def pick(results: dict[str, Any], kind: str) -> dict[str, float]:
    return {name: round(results[name], 2) for name in (f"{kind}/AP", f"{kind}/AP50", f"{kind}/AP75")}


def compare(data: Path, folder: Path) -> dict[str, dict[str, float]]:
    for name, keys in MODELS.items():
        train(REPOSITORY, folder / name, "--data", data, *keys, "SOLVER.MAX_ITER", STEPS)
    oriented, upright = (json.loads((folder / name / "results.json").read_bytes()) for name in MODELS)
    found = json.loads((folder / "upright" / "detections_bbox.json").read_bytes())
    return {
        "oriented": pick(oriented, "obb") | pick(oriented, "bbox"),
        "upright": score_as_oriented(data, found) | pick(upright, "bbox"),
        "upright_ground_truth": score_as_oriented(data, None),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with drone/ and sachets/")
    parser.add_argument("--runs", type=Path, default=Path("output/oriented"), help="finished runs are kept here")
    parser.add_argument("--output", type=Path, default=Path("output/oriented.json"))
    args = parser.parse_args()
    runs = args.runs.resolve()
    results = {
        name: compare(write_holdouts(name, args.data.resolve(), runs / "data")[0], runs / name) for name in DATASETS
    }
    write_record(args.output, {"steps": STEPS, "results": results})
    return int(
        any(
            each["oriented"]["obb/AP50"] < each["upright"]["bbox/AP50"] - MOST_BEHIND
            or each["oriented"]["obb/AP75"] < each["upright"]["obb/AP75"] + LEAST_AHEAD
            for each in results.values()
        )
    )
