"""The parts of `make gpu-check`, the most telling first. Each is sized for five minutes at most."""

import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.runs import REPOSITORY
from benchmarks.speed.comparison.rows import OURS, PLAIN, TUNED
from benchmarks.speed.comparison.trial import Figures
from benchmarks.speed.gpu.timing import COMPILED, UNCACHED, Timing
from framework.distributed.cores import usable_cores

_OF_KERNELS, _OF_RUNS = ("tests/detection/ops", "tests/gpu/test_detector_syncs.py"), ("tests/gpu/test_runs.py",)


@dataclass(frozen=True)
class Tests:
    """The `cuda` tests that pytest finds with `arguments`."""

    arguments: tuple[str, ...]

    def measure(self, scratch: Path) -> Figures:
        """Returns how many passed, failed and were skipped. A test may start three processes, each with a worker."""
        report, processes = scratch / "tests.xml", min(usable_cores() // 3, 6)
        options = ["-m", "cuda", "-n", str(processes), "--dist", "worksteal", f"--junitxml={report}"]
        command = [sys.executable, "-m", "pytest", "-q", *options, *self.arguments]
        if subprocess.run(command, cwd=REPOSITORY).returncode > 1:
            raise RuntimeError("pytest could not run the tests.")
        counts = Counter(passed=0, failed=0, skipped=0)
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            counts["failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
        return {"tests": dict(counts), "met": not counts["failed"]}


def _detector(family: str, batch_size: int, target: float = 0) -> dict[str, Timing]:
    """Returns two parts, since compiling takes most of one. Each has its own plain loop to compare with."""
    recipe, span = f"{family}_r50_fpn_1x", 64 if batch_size < 16 else 32
    return {
        f"{family}-{batch_size}-compiled": Timing(recipe, batch_size, span, (PLAIN, COMPILED), target),
        f"{family}-{batch_size}": Timing(recipe, batch_size, span, (PLAIN, OURS, TUNED)),
    }


PARTS: dict[str, Tests | Timing] = {
    "test-kernels": Tests(_OF_KERNELS),
    **_detector("mask_rcnn", 2, target=3),
    **_detector("mask_rcnn", 16, target=2),
    "coco_r18": Timing("coco_r18", 256, 32, (PLAIN, OURS, UNCACHED, TUNED), target=3),
    **_detector("retinanet", 2),
    **_detector("retinanet", 16),
    "test-runs": Tests(_OF_RUNS),
    "test-rest": Tests(tuple(f"--ignore={path}" for path in (*_OF_KERNELS, *_OF_RUNS))),
}
