"""Measures Visionrig against a plain loop, Lightning, MMEngine and Detectron2, and writes docs/performance.md."""

import argparse
import json
import os
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.runs import setting
from benchmarks.speed.comparison import page
from benchmarks.speed.comparison.rows import ROWS, Bench

_PACKAGES = ("torchvision", "pillow", "lightning", "mmengine", "hotcoco", "pycocotools")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("datasets"), help="a folder with coco/, mnist/ and bccd/")
    parser.add_argument("--only", nargs="*", choices=ROWS, help="with no row, just the page")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=1, help="of a trial of coco_r18")
    parser.add_argument("--detectron2", default="", metavar="PYTHON", help="an interpreter that has it, for its rows")
    args = parser.parse_args()
    possible = [name for name in ROWS if args.detectron2 or not name.startswith("detectron2/")]
    if args.only and not set(args.only) <= set(possible):
        parser.error("The detectron2/ rows need --detectron2.")
    if args.rounds < 3:
        parser.error("--rounds is at least 3, or a median and a spread say nothing.")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # gpu_check.py is for those
    file = page.CPU_RECORD
    rows, missed = json.loads(file.read_bytes()) if file.exists() else {}, []
    for name in possible if args.only is None else args.only:
        print(name, flush=True)
        here = setting()
        here["versions"] |= {package: metadata.version(package) for package in _PACKAGES}
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["VISIONRIG_CACHE"] = scratch
            row = ROWS[name](Bench(args.data.resolve(), Path(scratch), args.rounds, args.epochs, args.detectron2))
        rows[name] = here | row
        missed += [name] * (not row["met"])
        file.write_text(json.dumps(rows, indent=1) + "\n")
    page.write()
    if missed:
        print(f"These miss their targets: {', '.join(missed)}.")
    return int(bool(missed))
