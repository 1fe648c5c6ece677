"""Runs the `cuda` tests, times coco_r18 and Mask R-CNN against the plain loop, and writes docs/performance.md.

It needs no network and no dataset. On the tests' simulated GPU it is a small rehearsal, which stores nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.runs import REPOSITORY, is_simulated, setting, write_record
from benchmarks.speed.comparison import page
from benchmarks.speed.comparison.rows import OURS
from benchmarks.speed.gpu.generated_coco import write_split
from benchmarks.speed.gpu.timing import Timing
from framework.distributed.cores import usable_cores

_LEAST_RATIO, _MOST_WAITED = 3, 0.05  # the targets of coco_r18


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pytest_arguments", nargs="*", help="in place of all the `cuda` tests. Nothing is stored then")
    args, started = parser.parse_args(), time.perf_counter()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU.")

    with tempfile.TemporaryDirectory() as scratch:
        tests = _run_tests(Path(scratch, "tests.xml"), args.pytest_arguments)
        os.environ["VISIONRIG_CACHE"] = str(Path(scratch, "cache"))
        rows = {}
        for timing, images, copies in _timings():
            write_split(data := Path(scratch, timing.recipe), "train2017", images, copies)
            rows[timing.recipe] = timing.measure(data)
    ours = rows["coco_r18"]["contenders"][OURS]
    is_met = ours["ratio"] >= _LEAST_RATIO and ours["waited"] < _MOST_WAITED
    record = {"tests": tests, "rows": rows, "met": is_met, "seconds": round(time.perf_counter() - started)}

    if is_simulated() or args.pytest_arguments:
        print(page.gpu_section(setting() | record), "This was a rehearsal, so nothing is stored.", sep="\n")
        return int(tests["failed"] > 0)
    write_record(page.GPU_RECORD, record)
    page.write()
    print(f"{tests['failed']} tests failed. coco_r18 {'meets' if is_met else 'misses'} its targets.")
    return int(tests["failed"] > 0 or not is_met)


def _timings() -> list[tuple[Timing, int, int]]:
    """Returns each recipe's timing, the images to generate for it, and how many copies of each."""
    if is_simulated():
        return [
            (Timing("coco_r18", "resnet18", 2, 1, 2, 0), 8, 2),
            (Timing("mask_rcnn_r50_fpn_1x", "resnet50", 1, 1, 1, 0, longest_side=32), 4, 1),
        ]
    return [
        (Timing("coco_r18", "resnet18", 256, 32, 256, 1), 2048, 16),
        (Timing("mask_rcnn_r50_fpn_1x", "resnet50", 16, 16, 16, 0.5), 1024, 1),
    ]


def _run_tests(report: Path, arguments: list[str]) -> dict[str, int]:
    """Returns how many passed, failed and were skipped. A test may start three processes, each with a worker."""
    options = ["-m", "cuda", "-n", str(min(usable_cores() // 3, 6)), "--dist", "worksteal", f"--junitxml={report}"]
    status = subprocess.run([sys.executable, "-m", "pytest", "-q", *options, *arguments], cwd=REPOSITORY).returncode
    if status > 1:
        sys.exit("pytest could not run the tests.")
    counts = Counter(passed=0, failed=0, skipped=0)
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        counts["failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
    return dict(counts)
