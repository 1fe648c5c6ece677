"""Evaluates the trained DETR on one process and on two, and compares its AP with a reference."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.runs import REPOSITORY, scored_run, write_record

# By transformers' own processor, one image at a time, and pycocotools, on the 206 val2017 images of the test data.
REFERENCE_AP = 43.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO, or a part of it in the same layout")
    parser.add_argument("--expected", type=float, default=REFERENCE_AP, help="the box AP on that data")
    parser.add_argument("--output", type=Path, default=Path("output/detr_benchmark.json"))
    args = parser.parse_args()

    command = ["--config", REPOSITORY / "projects" / "detr" / "config.yaml", "--data", args.data, "--eval-only"]
    one, two = (scored_run(*command, "--num-procs", count) for count in (1, 2))
    write_record(args.output, {"expected": args.expected, "one_process": one, "two_processes": two})
    return 0 if abs(one["bbox/AP"] - args.expected) <= 0.5 and abs(one["bbox/AP"] - two["bbox/AP"]) <= 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
