"""Kills runs at random moments, restarts them until they end, and compares them with undisturbed ones, bit for bit."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from benchmarks.runs import TRAIN_NET, write_record

_TIMINGS = ("images_per_second", "data_wait_share")
_PATIENCE_SECONDS = 600


def disturbed_run(arguments: list[object], folder: Path, steps: int, kills: int, seed: int) -> Counter[str]:
    """Each start has another number of workers than the last. Every other kill waits for a save to be under way."""
    choice, counts = random.Random(seed), Counter[str]()
    for start in range(kills + 1):
        workers = ("DATALOADER.NUM_WORKERS", (seed + start) % 3)
        command = [sys.executable, TRAIN_NET, *arguments, "SOLVER.MAX_ITER", steps, "OUTPUT_DIR", folder, *workers]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                if start == kills:
                    process.wait(_PATIENCE_SECONDS)
                else:
                    step = int(steps * 0.8 * (start + choice.random()) / kills)
                    _wait_for_moment(process, folder, step, choice.random() * 0.05 if start % 2 else None)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode not in (0, -signal.SIGKILL * (start < kills)):
            raise RuntimeError(f"{command} exited with status {process.returncode}.")
        counts.update(kills=process.returncode != 0, during_a_save=bool(_partial_files(folder)))
    return counts


def _wait_for_moment(process: subprocess.Popen[bytes], folder: Path, step: int, delay: float | None) -> None:
    """Until this start has logged `step` or later, and then for `delay` or, without one, for a new partial file."""
    stale, since, deadline = _partial_files(folder), time.time(), time.monotonic() + _PATIENCE_SECONDS
    has_passed, metrics = False, folder / "metrics.jsonl"
    while process.poll() is None and time.monotonic() < deadline:
        if not has_passed:
            time.sleep(0.005)
            with suppress(OSError, IndexError, ValueError):
                last = json.loads(metrics.read_bytes().splitlines()[-1])
                has_passed = metrics.stat().st_mtime > since and last["iter"] >= step
        elif delay is not None:
            time.sleep(delay)
            return
        elif _partial_files(folder) - stale:
            return


def _partial_files(folder: Path) -> set[Path]:
    unfinished = (each for each in folder.glob("checkpoints/step_*/") if not (each / "state.pth").exists())
    return {*folder.glob("checkpoints/.*.partial"), *(shards for each in unfinished for shards in each.glob("*"))}


def differences(folder: Path, reference: Path) -> list[str]:
    """What is not the same in two runs' weights, logged scalars and results."""
    found = []
    for name in ("model_final.pth", "model_best.pth"):
        ours, theirs = (torch.load(each / name)["model"] for each in (folder, reference))
        found += [f"{name}: {key}" for key in theirs if not torch.equal(ours[key], theirs[key])]
    readers = {"metrics.jsonl": _lines, "tensorboard": _events, "results.json": Path.read_bytes}
    return found + [name for name, read in readers.items() if read(folder / name) != read(reference / name)]


def _lines(file: Path) -> list[dict[str, float]]:
    lines = map(json.loads, file.read_bytes().splitlines())
    return [{name: value for name, value in line.items() if name not in _TIMINGS} for line in lines]


def _events(folder: Path) -> list[tuple[int, str, str]]:
    """All that is on the disk, with none of TensorBoard's own dropping of repeated steps."""
    events = (event for file in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(file)).Load())
    values = (
        (event.step, value.tag, value.simple_value.hex())
        for event in events
        for value in sorted(event.summary.value, key=lambda value: value.tag)
    )
    return [value for value in values if value[1] not in _TIMINGS]


def trial(arguments: list[object], steps: int, kills: int, seed: int = 0) -> tuple[Counter[str], list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        disturbed_run(arguments, Path(folder, "undisturbed"), steps, 0, seed)
        counts = disturbed_run(arguments, Path(folder, "killed"), steps, kills, seed)
        return counts, differences(Path(folder, "killed"), Path(folder, "undisturbed"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's folder")
    parser.add_argument("--voc", type=Path, required=True, help="a small folder in Pascal VOC's layout")
    parser.add_argument("--kills", type=int, default=50, help="in all, over four runs")
    parser.add_argument("--output", type=Path, default=Path("output/kills_benchmark.json"))
    args = parser.parse_args()

    often = ["LOG_INTERVAL", 2, "SOLVER.CHECKPOINT_PERIOD", 3, "TEST.EVAL_PERIOD", 25]
    configs = Path(__file__).parent / "kills_configs"
    figures = {}
    for number, (name, data, processes) in enumerate(
        (name, data, processes)
        for name, data in (("classifier", args.cifar10), ("detector", args.voc))
        for processes in (1, 2)
    ):
        arguments = ["--config", configs / f"{name}.yaml", "--data", data, "--num-procs", processes, *often]
        kills = len(range(number, args.kills, 4))
        counts, different = trial(arguments, 6 * kills + 10, kills, seed=number)
        figures[f"{name} on {processes}"] = {**counts, "differences": different}
    write_record(args.output, figures)
    return int(any(each["differences"] for each in figures.values()))
