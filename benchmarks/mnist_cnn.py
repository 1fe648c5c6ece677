"""Trains mnist_cnn and the plain loop in turn, and compares their images a second."""

import argparse
import gzip
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.runs import TRAIN_NET, write_record
from benchmarks.trial import measure

TARGET_SPEEDUP, TARGET_TOP1 = 2.0, 97.5


def plain_loop(data: Path, workers: int) -> float:
    return measure(
        [Path(__file__).with_name("plain_mnist.py"), "--data", data, "--workers", workers], 1
    ).images_per_second


def visionrig(data: Path, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        trial = measure([TRAIN_NET, "--config", "mnist_cnn", "--data", data, "OUTPUT_DIR", folder, "SEED", seed], 1)
        top1 = json.loads(Path(folder, "results.json").read_bytes())["top1"]
    return {"visionrig": trial.images_per_second, "top1": top1}


def main() -> int:
    cores = os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that `visionrig download mnist` fills")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=sorted({0, cores // 4, cores // 2, cores}))
    parser.add_argument("--output", type=Path, default=Path("output/mnist_cnn_benchmark.json"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        data, raw = Path(folder), Path(folder, "MNIST", "raw")
        raw.mkdir(parents=True)
        for file in args.data.glob("*-ubyte.gz"):
            (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        search = {count: plain_loop(data, count) for count in args.workers}
        workers = max(search, key=search.__getitem__)
        rounds = [visionrig(data, seed) | {"plain_loop": plain_loop(data, workers)} for seed in range(args.rounds)]
    speedup = statistics.median(each["visionrig"] / each["plain_loop"] for each in rounds)
    write_record(args.output, {"plain_loop_by_workers": search, "rounds": rounds, "speedup": round(speedup, 3)})
    return 0 if speedup >= TARGET_SPEEDUP and min(each["top1"] for each in rounds) >= TARGET_TOP1 else 1


if __name__ == "__main__":
    sys.exit(main())
