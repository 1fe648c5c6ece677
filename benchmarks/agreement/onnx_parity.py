"""Exports trained models, and compares onnxruntime with PyTorch on real images that the export did not see."""

import argparse
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from benchmarks.runs import write_record
from framework import ImageBatch, cli
from framework.annotations.image_files import read_image
from framework.data.build import make_test_mapper, pixel_format
from framework.workbench.trained import Trained, load_trained

LOGITS, SCORE, PIXELS = 1e-4, 0.3, 0.5
SCALES = (0.7, 0.85, 1.0, 1.2, 1.45, 1.9)  # of a detector's test size, image by image
BATCHES = (1, 3, 16, 7)

Outputs = dict[str, Tensor]


@torch.no_grad()
def both(trained: Trained, session: Any, pixels: Tensor) -> tuple[Outputs, Outputs]:
    """PyTorch's outputs, by the steps that evaluation takes, and onnxruntime's."""
    values = session.run(None, {"images": pixels.float().contiguous().numpy()})
    theirs = {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), values, strict=True)}
    normalise = pixel_format(trained.cfg, "the images").apply
    if "logits" in theirs:
        return {"logits": trained.model(normalise(pixels))}, theirs
    options = {"box_masks": True} if "box_masks" in theirs else {}
    return trained.model(normalise(ImageBatch(pixels, [(pixels.shape[2], pixels.shape[3])])), **options)[0], theirs


def classifier_figures(trained: Trained, session: Any, images: list[Tensor]) -> dict[str, Any]:
    worst, start, number = 0.0, 0, 0
    while batch := images[start : start + BATCHES[number % len(BATCHES)]]:
        ours, theirs = both(trained, session, torch.stack(batch))
        worst = max(worst, float((ours["logits"] - theirs["logits"]).abs().nan_to_num(torch.inf).max()))
        start, number = start + len(batch), number + 1
    return {"largest_difference": {"logits": worst}, "passed": worst <= LOGITS}


def differences(first: Outputs, second: Outputs) -> Iterator[dict[str, float] | None]:
    """For each of the first's detections over SCORE, from the second's nearest of its label. None if there is none."""
    free = torch.ones(len(second["boxes"]), dtype=torch.bool)
    for row in (first["scores"] > SCORE).nonzero().flatten().tolist():
        distances = (second["boxes"] - first["boxes"][row]).abs().amax(1)
        is_near = free & (second["labels"] == first["labels"][row]) & (distances <= PIXELS)
        if not is_near.any():
            yield None
            continue
        other = int(distances.where(is_near, torch.inf).argmin())
        free[other] = False
        yield {name: float((first[name][row] - second[name][other]).abs().max()) for name in first if name != "labels"}


def detector_figures(trained: Trained, session: Any, images: list[Tensor]) -> dict[str, Any]:
    worst: dict[str, float] = {}
    sizes, counts, missed = set(), [], 0
    for number, image in enumerate(images):
        size = [round(side * SCALES[number % len(SCALES)]) + number % 5 for side in image.shape[1:]]
        sizes.add(tuple(size))
        ours, theirs = both(trained, session, functional.resize(image, size)[None])
        counts.append(int((ours["scores"] > SCORE).sum()))
        for found in (*differences(ours, theirs), *differences(theirs, ours)):
            missed += found is None or found.get("keypoints", 0) > PIXELS
            worst |= {name: max(value, worst.get(name, 0)) for name, value in (found or {}).items()}
    return {
        "sizes": len(sizes),
        "detections": sum(counts),
        "fewest_and_most_in_an_image": [min(counts), max(counts)],
        "missed": missed,
        "largest_difference": worst,
        "passed": sum(counts) > 0 and not missed,
    }


def measure(weights: Path, folder: Path, count: int) -> tuple[str, dict[str, Any]]:
    first, *files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    files = files[:: max(1, len(files) // count)][:count]
    trained = load_trained(weights, device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.onnx")
        if cli.main(["export", "--weights", str(weights), "--output", str(file), "--input", str(first)]):
            return trained.cfg.MODEL.NAME, {"exported": False, "passed": False}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    task = trained.task
    mapper = make_test_mapper(trained.cfg, task)
    images = [mapper.map_image(read_image(file))[0].as_subclass(Tensor) for file in files]
    figures = (detector_figures if "boxes" in task.fields else classifier_figures)(trained, session, images)
    return trained.cfg.MODEL.NAME, {"folder": folder.name, "images": len(images), **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, nargs="+", required=True)
    parser.add_argument("--images", type=Path, nargs="+", required=True, help="a folder for all, or one for each")
    parser.add_argument("--count", type=int, default=200, help="the most images for each model")
    parser.add_argument("--output", type=Path, default=Path("output/onnx_benchmark.json"))
    args = parser.parse_args()
    if len(args.images) not in (1, len(args.weights)):
        parser.error("--images takes one folder, or as many as there are weight files")

    folders = args.images * (len(args.weights) // len(args.images))
    measured = [measure(*pair, args.count) for pair in zip(args.weights, folders, strict=True)]
    models = [{"model": name, **figures} for name, figures in measured]
    write_record(args.output, {"onnxruntime": metadata.version("onnxruntime"), "models": models})
    return 0 if all(each["passed"] for each in models) else 1
