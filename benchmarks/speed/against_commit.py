"""Times short versions of the comparison's rows in this checkout and in an earlier commit, in turns."""

import argparse
import functools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.runs import REPOSITORY, write_record
from benchmarks.speed.comparison import scoring
from benchmarks.speed.comparison.trial import Figures, alternating, rates_between_lines, reported

LEAST_RATIO = 0.95  # of the best round: a row that is under it in every round is slower beyond its noise


def train(recipe: str, data: Path, batch: int, steps: tuple[int, int], *more: object, checkout: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [checkout / "tools" / "train_net.py", "--config", checkout / "configs" / f"{recipe}.yaml", *more]
        solver = {"IMS_PER_BATCH": batch, "MAX_ITER": steps[1], "PRECISION": "fp32"}
        command += [
            "--data",
            data,
            "SOLVER",
            solver,
            "DATASETS.TEST",
            [],
            "LOG_INTERVAL",
            steps[0],
            "OUTPUT_DIR",
            folder,
        ]
        return {"rate": rates_between_lines(command, batch, steps, PYTHONPATH=str(checkout))[0]}


def script(name: str, *arguments: object, cores: slice, checkout: Path) -> Figures:
    (file,) = checkout.glob(f"benchmarks/**/comparison/{name}.py")
    return {"rate": reported([file, *arguments], cores, PYTHONPATH=str(checkout))["rate"]}


def make_rows(data: Path, scratch: Path) -> dict[str, Callable[..., Figures]]:
    files = scratch / "truth.json", scratch / "results.json"
    scoring.write_files(data / "coco" / "annotations" / "instances_val2017.json", *files)
    loading = functools.partial(script, "loading", "uint8", data / "coco", cores=slice(1))
    mnist = functools.partial(train, "mnist_cnn", data / "mnist", 64, (100, 900))
    return {
        "loading": loading,
        "loading, cached": functools.partial(loading, "DATALOADER.CACHE", True),
        "scoring": functools.partial(script, "scoring", "visionrig", *files, cores=slice(None)),
        "mnist_cnn": mnist,
        "mnist_cnn, two processes": functools.partial(mnist, "--num-procs", 2),
        "coco_r18": functools.partial(train, "coco_r18", data / "coco", 64, (1, 4)),
        **{
            recipe: functools.partial(train, recipe, data / "bccd", 4, (2, 14))
            for recipe in ("fcos_r18_small", "faster_rcnn_r18_small")
        },
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--data", type=Path, required=True, help="a folder with coco/, mnist/ and bccd/")
    parser.add_argument("--rounds", type=int, default=3)
    args, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "VISIONRIG_CACHE": str(Path(scratch, "cache"))}
        earlier = Path(scratch, "earlier")
        subprocess.run(["git", "clone", "-q", "--no-checkout", REPOSITORY, earlier], check=True)
        subprocess.run(["git", "-C", earlier, "checkout", "-q", args.commit, "--"], check=True)
        for name, row in make_rows(args.data.resolve(), Path(scratch)).items():
            print(name, flush=True)
            sides = {"now": REPOSITORY, "earlier": earlier}
            trials = {side: functools.partial(_trial, row, checkout) for side, checkout in sides.items()}
            now, before = (each["rate"]["all"] for each in alternating(trials, args.rounds).values())
            ratios = sorted(round(ours / theirs, 3) for ours, theirs in zip(now, before, strict=True))
            rows[name] = {"ratio": statistics.median(ratios), "rounds": ratios}
    write_record(
        REPOSITORY / "benchmarks" / "results" / "against_commit_cpu.json", {"commit": args.commit, "rows": rows}
    )
    return int(any(max(row["rounds"]) < LEAST_RATIO for row in rows.values()))


def _trial(row: Callable[..., Figures], checkout: Path, round_number: int) -> Figures:
    return row(checkout=checkout)
