"""Tests a GPU, times coco_r18, Mask R-CNN and RetinaNet on it against plain loops, and writes docs/performance.md.

It needs no network and no dataset. Each part's figures are stored as soon as it ends. On the tests' simulated GPU it
is a small rehearsal, which stores nothing.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.runs import is_simulated, setting, write_record
from benchmarks.speed.comparison import page
from benchmarks.speed.comparison.trial import Figures
from benchmarks.speed.gpu.parts import PARTS, Tests
from benchmarks.speed.gpu.timing import Timing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all, the most telling first: {', '.join(PARTS)}")
    parser.add_argument("--tests", help="a path for pytest, in place of a test part's own. Nothing is stored then")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is not one of the parts: {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU.")

    is_rehearsal, measured, missed = is_simulated() or bool(args.tests), {}, []
    for name in args.parts or PARTS:
        part = Tests((args.tests,)) if args.tests and isinstance(PARTS[name], Tests) else PARTS[name]
        print(f"{name}:", flush=True)
        try:
            measured[name] = figures = _measure(part)
        except RuntimeError as error:  # the later parts may still tell something
            print(f"{name} failed: {error}", flush=True)
            missed.append(name)
            continue
        print(f"  {name} took {figures['seconds']} s.", flush=True)
        if figures.get("met") is False:
            missed.append(name)
        if not is_rehearsal:
            _store(name, figures)
    if is_rehearsal:
        print(page.gpu_section(setting() | {"parts": measured}), "This was a rehearsal, so nothing is stored.")
    if missed:
        print(f"These failed, or missed their targets: {', '.join(missed)}.")
    return int(bool(missed))


def _measure(part: Tests | Timing) -> Figures:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VISIONRIG_CACHE"] = str(Path(scratch, "cache"))
        figures = part.measure(Path(scratch))
    return figures | {"seconds": round(time.perf_counter() - started)}


def _store(name: str, figures: Figures) -> None:
    """Adds a part to the record. The parts there stay if they are from the same machine and versions."""
    record = json.loads(page.GPU_RECORD.read_bytes()) if page.GPU_RECORD.exists() else {}
    is_comparable = all(record.get(key) == value for key, value in setting().items())
    parts = (record["parts"] if is_comparable else {}) | {name: figures}
    with contextlib.redirect_stdout(io.StringIO()):  # it would print all earlier parts again
        write_record(page.GPU_RECORD, {"parts": {each: parts[each] for each in PARTS if each in parts}})
    page.write()
