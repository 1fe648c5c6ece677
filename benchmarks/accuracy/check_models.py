"""Runs `check-model` on every recipe and project, with no data at hand."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import REPOSITORY, write_record

# A teacher of the generated classes, for the project that needs one.
_TEACHER = ("mnist_cnn", "DATASETS", "{TRAIN: [{NAME: shapes, ARGS: {size: [28, 28]}}], TEST: []}")


def visionrig(folder: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY), "VISIONRIG_DATASETS": folder}
    command = [sys.executable, "-m", "framework", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="recipes or projects (default: all)")
    parser.add_argument("--output", type=Path, default=Path("output/check_models.json"))
    args = parser.parse_args()

    configs = {file.parent.name: file for file in sorted(REPOSITORY.glob("projects/*/config.yaml"))}
    configs |= {file.stem: file for file in sorted(REPOSITORY.glob("configs/*.yaml"))}
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only or configs:
            if name == "distillation":
                visionrig(folder, "train", "--config", *_TEACHER, "SOLVER.MAX_ITER", 100).check_returncode()
            result = visionrig(folder, "check-model", "--config", configs[name])
            lines = [line for line in result.stdout.splitlines() if line.startswith(("ok ", "FAIL ", "skip "))]
            outcomes[name] = {"passed": result.returncode == 0, "checks": lines}
            print(name, *lines, sep="\n  ", flush=True)
    write_record(args.output, {"models": outcomes})
    return int(not all(outcome["passed"] for outcome in outcomes.values()))
