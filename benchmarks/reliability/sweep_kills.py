"""Kills a sweep of mnist_cnn twice, and compares its summary.json with that of an undisturbed one."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import REPOSITORY, write_record

GRID = (
    "--seeds",
    "3",
    "--set",
    "SOLVER.BASE_LR=1e-4,1e-3",
    "SOLVER.CHECKPOINT_PERIOD",
    "300",
    "TEST.EVAL_PERIOD",
    "300",
)
# The run during which each kill comes, the step that it has logged by then, and whether the runs are killed too.
KILLS = (("BASE_LR=1e-3/seed_0", 400, False), ("BASE_LR=1e-4/seed_2", 700, True))


def start(data: Path, folder: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "framework", "sweep", "--config", "mnist_cnn", "--data", str(data.absolute())]
    return subprocess.Popen([*command, "--output", str(folder), *GRID], cwd=REPOSITORY, start_new_session=True)


def kill_at(sweep: subprocess.Popen[bytes], metrics: Path, step: int, whole_group: bool) -> None:
    while not (metrics.exists() and f'"iter": {step},' in metrics.read_text(encoding="utf-8")):
        if sweep.poll() is not None:
            sys.exit("The sweep ended before it could be killed.")
        time.sleep(0.05)
    (os.killpg if whole_group else os.kill)(sweep.pid, signal.SIGKILL)
    sweep.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="MNIST's folder")
    parser.add_argument("--output", type=Path, default=Path("output/sweep_kills_benchmark.json"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        calm, killed = Path(folder, "calm"), Path(folder, "killed")
        statuses = [start(args.data, calm).wait()]
        for run, step, whole_group in KILLS:
            kill_at(start(args.data, killed), killed / run / "metrics.jsonl", step, whole_group)
        statuses.append(start(args.data, killed).wait())
        summaries = [(each / "summary.json").read_bytes() for each in (calm, killed)]
        resumed = sum("Resuming at step" in log.read_text(encoding="utf-8") for log in killed.glob("*/*/log.txt"))
    top1 = {
        each["label"]: [round(each[part]["top1"], 2) for part in ("mean", "std")] for each in json.loads(summaries[1])
    }
    is_same = summaries[0] == summaries[1]
    write_record(args.output, {"kills": len(KILLS), "runs_resumed": resumed, "same_summary": is_same, "top1": top1})
    return 0 if is_same and not any(statuses) else 1
