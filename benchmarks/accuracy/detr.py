"""Evaluates detr_r50 at the size of its training on COCO, and compares its AP with a reference."""

import argparse
from pathlib import Path

from benchmarks.runs import scored_run, write_record

# By transformers' own processor, one image at a time, and pycocotools, on the 206 val2017 images of the test data.
REFERENCE_AP = 43.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO, or a part of it in the same layout")
    parser.add_argument("--expected", type=float, default=REFERENCE_AP, help="the box AP on that data")
    parser.add_argument("--output", type=Path, default=Path("output/detr_benchmark.json"))
    args = parser.parse_args()

    sizes = ("INPUT.MIN_SIZE_TEST", 800, "INPUT.MAX_SIZE_TEST", 1333)
    found = scored_run("--config", "detr_r50", "--data", args.data, "--eval-only", *sizes)
    found.pop("seconds")
    write_record(args.output, {"expected": args.expected, "detr_r50": found})
    return 0 if abs(found["bbox/AP"] - args.expected) <= 0.1 else 1
