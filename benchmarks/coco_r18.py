"""Trains coco_r18 and the plain loop in turn, and compares their images a second and their memory."""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.runs import TRAIN_NET, write_record
from benchmarks.trial import Trial, measure

HERE = Path(__file__).resolve().parent
TARGET_SPEEDUP = 1.2


def plain_loop(data: Path, epochs: int, workers: int) -> Trial:
    trial = measure([HERE / "plain_loop.py", "--data", data, "--epochs", epochs, "--workers", workers], epochs)
    print(f"plain loop, {workers} workers: {trial}", flush=True)
    return trial


def visionrig(data: Path, epochs: int) -> Trial:
    command = [TRAIN_NET, "--config", "coco_r18", "--data", data]
    with tempfile.TemporaryDirectory() as folder:
        # The plain loop never evaluates, so this does only at the end: within its memory, and outside its time.
        overrides = ["OUTPUT_DIR", folder, "SOLVER.MAX_EPOCHS", epochs, "TEST.EVAL_PERIOD", 10**9]
        trial = measure([*command, *overrides], epochs)
    print(f"Visionrig: {trial}", flush=True)
    return trial


def main() -> int:
    cores = os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO, or a part of it in the same layout")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=sorted({0, cores // 4, cores // 2, cores}))
    parser.add_argument("--output", type=Path, default=Path("output/coco_r18_benchmark.json"))
    args = parser.parse_args()

    search = {count: plain_loop(args.data, args.epochs, count) for count in args.workers}
    workers = max(search, key=lambda count: search[count].images_per_second)
    rounds = [
        (visionrig(args.data, args.epochs), plain_loop(args.data, args.epochs, workers)) for _ in range(args.rounds)
    ]
    speedup = statistics.median(ours.images_per_second / plain.images_per_second for ours, plain in rounds)
    memory = statistics.median(ours.peak_mib / plain.peak_mib for ours, plain in rounds)

    record = {
        "epochs": args.epochs,
        "plain_loop_by_workers": {count: asdict(trial) for count, trial in search.items()},
        "plain_loop_workers": workers,
        "rounds": [{"visionrig": asdict(ours), "plain_loop": asdict(plain)} for ours, plain in rounds],
        "speedup": round(speedup, 3),
        "memory_ratio": round(memory, 3),
    }
    write_record(args.output, record)
    print(f"Visionrig trains {speedup:.2f}× the plain loop's images a second, in {memory:.2f}× its memory.")
    return 0 if speedup >= TARGET_SPEEDUP and memory <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
