"""Loads what `predict --format` writes in Datumaro and label-studio-sdk, and reads their corrections back.

    python -m venv /tmp/tools && /tmp/tools/bin/pip install datumaro label-studio-sdk
    python -m benchmarks labelling_tools --tools /tmp/tools/bin/python --weights FILE --input FOLDER

Each tool loads what `predict` writes for a flat folder of photos, and has to give the same boxes. Then Datumaro, which
CVAT imports through, moves the boxes and exports them in four formats. Each export is put into each predicted folder,
where `--data` has to read it. Further arguments go to `predict`.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.runs import write_record
from framework import DATASETS
from framework.cli import main as visionrig
from framework.runtime.log import muted

Boxes = dict[str, list[list[Any]]]

FORMATS = ("coco", "yolo", "label-studio")
SHIFT = 5  # as in in_the_tools.py
LOADED_TOLERANCE, EXPORTED_TOLERANCE = 0.02, 0.05  # pixels: Datumaro rounds to two decimals


def largest_difference(found: Boxes, expected: Boxes) -> float:
    """Returns the farthest that a box lies from its nearest partner, in pixels. Tools may reorder the boxes.

    It is infinite if the images differ, or the number of boxes of a class in one.
    """
    labels = [{stem: sorted(box[0] for box in boxes) for stem, boxes in each.items()} for each in (found, expected)]
    if labels[0] != labels[1]:
        return float("inf")
    return max(
        min(math.dist(box[1:], other[1:]) for other in others[stem] if other[0] == box[0])
        for ours, others in ((found, expected), (expected, found))
        for stem, boxes in ours.items()
        for box in boxes
    )


def read_as_data(folder: Path) -> Boxes:
    with muted():
        dataset = DATASETS.get("detection")(folder)
    boxes: Boxes = {}
    for position in range(len(dataset)):
        rows = dataset.index.rows(position)  # not clipped, unlike a target's
        pairs = zip(dataset.labels[rows].tolist(), dataset.index.shapes.boxes[rows].tolist(), strict=True)
        boxes[Path(dataset.file_name(position)).stem] = [
            [dataset.classes[label], x, y, x + width, y + height] for label, (x, y, width, height) in pairs
        ]
    return boxes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--tools", "--weights", "--input"):
        parser.add_argument(name, required=True)
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/labelling_tools.json"))
    args, options = parser.parse_known_args()  # the rest go to `predict`
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary)
        for name in FORMATS:
            words = ["--weights", args.weights, "--input", args.input, "--threshold", str(args.threshold), *options]
            if status := visionrig(["predict", *words, "--output", str(top / name), "--format", name]):
                return status
        predicted = {
            Path(each["file"]).stem: [
                [p["label"], *p["box"]] for p in each["predictions"] if p["score"] >= args.threshold
            ]
            for each in json.loads((top / "coco/predictions.json").read_bytes())
        }
        if not any(predicted.values()):
            sys.exit("The model found nothing, so there is nothing to compare. Lower --threshold.")
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {"DO_NOT_TRACK": "1"}
        subprocess.run([args.tools, Path(__file__).with_name("in_the_tools.py"), top], env=environment, check=True)
        loaded = json.loads((top / "loaded.json").read_bytes())
        rows = [
            (f"Loaded by {name}", largest_difference(boxes, predicted), LOADED_TOLERANCE)
            for name, boxes in loaded["boxes"].items()
        ]
        moved = {
            stem: [[label, x1 + SHIFT, y1, x2 + SHIFT, y2] for label, x1, y1, x2, y2 in boxes]
            for stem, boxes in predicted.items()
        }
        for export in sorted((top / "exports").iterdir()):
            for name in FORMATS:
                both = shutil.copytree(top / name, top / f"{export.name} in {name}")
                shutil.copytree(export, both, dirs_exist_ok=True)
                rows.append((both.name, largest_difference(read_as_data(both), moved), EXPORTED_TOLERANCE))
    failed = [name for name, difference, tolerance in rows if difference > tolerance]
    figures = {"tools": loaded["versions"], "images": len(predicted), "boxes": sum(map(len, predicted.values()))}
    differences = {name: round(difference, 4) for name, difference, _ in rows}
    write_record(args.output, figures | {"largest_difference_in_pixels": differences, "failed": failed})
    return int(bool(failed))
