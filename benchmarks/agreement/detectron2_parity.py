"""Compares the detectron2/ recipes with an installed Detectron2, and stores the record that the tests check."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.agreement.parity import cases, ours
from benchmarks.agreement.parity.cases import Case
from benchmarks.agreement.parity.data import compare_data
from benchmarks.agreement.parity.record import Record, describe_recipe, record_of, write_stored
from benchmarks.runs import REPOSITORY, write_record
from framework.detection.weights.detectron2 import from_detectron2
from framework.weights.weight_file import read_weights

# Winograd's method rounds ten times as coarsely, which flips more ReLUs and proposals. A GPU's run does not use it.
_KERNELS = ("MODEL.CPU_KERNELS", ["roi_align"])
# The most that each figure may be.
LIMITS = {
    "loss.absolute": 1e-4,
    "loss.relative": 1e-4,
    "gradient.whole": 1e-3,
    "gradient.worst_tensor": 1e-3,
    "detections.unpaired": 0,
    "detections.box_px": 0.01,
    "detections.keypoint_px": 0.01,
    "detections.score": 1e-4,
    "detections.mask_share": 0.01,
    "training.relative": 0.01,
    "data.target_px": 0.01,
    "data.mean_pixel_levels": 0.5,
    "imagenet_start": 0,
}
_CASE_OF = {"loss": "step", "gradient": "step", "training": "training"}


def run_detectron2(family: str, python: str, coco: Path, runs: dict[str, Case], folder: Path) -> dict[str, Any]:
    """Returns Detectron2's results, and leaves them in `folder` with the weight files."""
    if not (folder / "reference.pth").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "coco").unlink(missing_ok=True)
        (folder / "coco").symlink_to(coco)
        variables = os.environ | {"PYTHONPATH": str(REPOSITORY), "DETECTRON2_DATASETS": str(folder)}
        command = [
            python,
            "-m",
            "benchmarks.agreement.parity.reference",
            "compare",
            family,
            str(folder),
            json.dumps(runs),
        ]
        subprocess.run(command, env=variables, check=True)
    return torch.load(folder / "reference.pth", weights_only=False)


def run_ours(family: str, case: Case, theirs: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Runs the recipe on the batches of one of Detectron2's results, and returns how far apart the two are."""
    own = ours.run(family, case, theirs["batches"], folder, *_KERNELS)
    losses = ours.loss_differences(own["losses"], theirs["losses"])
    if case.batches > 1:
        ends = [round(sum(own["losses"][end].values()), 3) for end in (0, -1)]
        return {"training": losses | {"first_and_last": ends}}
    gradients = {name: each for name, each in from_detectron2(theirs["gradients"]).items() if "running_" not in name}
    figures = {"loss": losses, "gradient": ours.gradient_differences(own["gradients"], gradients)}
    if case.detects:
        figures["detections"] = ours.detection_differences(own["detections"], theirs["detections"])
    return figures


def compare(family: str, python: str, coco: Path, runs: dict[str, Case], folder: Path) -> tuple[dict[str, Any], Record]:
    """Returns a family's figures, and the small record of Detectron2's results.

    Rounding can flip a ReLU, a match or a pixel of a mask's target. So a case that is past a limit in float32 is run
    again on both sides in float64, where a real difference remains and rounding does not. Both figures are kept.
    """
    theirs = run_detectron2(family, python, coco, runs, folder)
    samples = [sample for batch in theirs["training"]["batches"] for sample in batch]
    # Detectron2 loaded the one, and saved the other.
    start, saved = (read_weights(str(folder / name)).state for name in ("R-50.pkl", "own.pth"))
    record = record_of(theirs)
    figures = {
        **run_ours(family, runs["step"], theirs["step"], folder),
        **run_ours(family, runs["training"], theirs["training"], folder),
        "data": compare_data(family, runs["training"], coco, theirs["files"], samples),
        "imagenet_start": max(float((start[name] - saved[name]).abs().max()) for name in saved if "backbone" in name),
        **describe_recipe(family, record),
        "against": theirs["version"],
    }
    figures["in_float64"] = {}
    for name in sorted({_CASE_OF[first] for key in past_limits(figures) if (first := key.split(".")[0]) in _CASE_OF}):
        case, own = runs[name]._replace(float64=True), folder / f"{name}_float64"
        figures["in_float64"] |= run_ours(
            family, case, run_detectron2(family, python, coco, {name: case}, own)[name], own
        )
    return figures, record


def past_limits(figures: dict[str, Any]) -> dict[str, float]:
    values = {
        key: figures[first].get(rest, 0) if rest else figures[first]
        for key in LIMITS
        for first, _, rest in [key.partition(".")]
    }
    return {key: value for key, value in values.items() if not value <= LIMITS[key]}


def misses(figures: dict[str, Any]) -> list[str]:
    """Returns a line for each of a family's figures that is past its limit, in float64 too."""
    found = [*figures["unlike_settings"], *(f"{name} starts otherwise" for name in figures["unlike_initial_weights"])]
    past = past_limits(figures | figures["in_float64"])
    found += [f"{key} is {value:.3g}, over {LIMITS[key]}" for key, value in past.items()]
    if not (figures["data"]["same_images"] and figures["detections"]["count"]):
        found.append("other images are filtered out, or there is no detection to compare")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter of an environment that has Detectron2")
    parser.add_argument("--data", type=Path, required=True, help="COCO, with its keypoint files")
    parser.add_argument("--only", nargs="+", choices=cases.FAMILIES, default=list(cases.FAMILIES))
    parser.add_argument("--short-side", type=int, default=320, help="for the losses, gradients and detections")
    parser.add_argument("--output", type=Path, default=REPOSITORY / "benchmarks" / "results" / "detectron2_parity.json")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps Detectron2's results there, and reuses them")
    args = parser.parse_args()

    runs = {"step": Case(args.short_side, 1), "training": Case(96, 20, proposals=64), "generated": cases.GENERATED}
    measured, missed = {}, []
    for family in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(args.keep or scratch, family).resolve()
            measured[family], record = compare(family, args.python, args.data.resolve(), runs, folder)
        write_stored(family, record)
        for key, value in past_limits(measured[family]).items():
            print(f"{family}: {key} is {value:.3g} in float32, over {LIMITS[key]}", flush=True)
        missed += [f"{family}: {line}" for line in misses(measured[family])]
        families = (json.loads(args.output.read_bytes())["families"] if args.output.exists() else {}) | measured
        write_record(
            args.output, {"cases": {name: case._asdict() for name, case in runs.items()}, "families": families}
        )
    print("\n".join(missed) or "All is within its limits.")
    return int(bool(missed))
