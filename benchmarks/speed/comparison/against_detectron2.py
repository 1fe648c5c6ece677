"""The rows that train a detectron2/ recipe beside Detectron2 itself."""

import json
import os
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.agreement.parity import cases
from benchmarks.agreement.parity.record import read_stored
from benchmarks.runs import REPOSITORY, TRAIN_NET
from benchmarks.speed.comparison.trial import Figures, alternating, rates_between_lines, reported

_SHORT_SIDE, _BATCH, _IMAGES = 320, 2, 8
_STEPS = (_IMAGES // _BATCH, 2 * _IMAGES // _BATCH)  # the second epoch


def measure(family: str, python: str, coco: Path, scratch: Path, rounds: int) -> dict[str, Figures]:
    """Returns the figures of both, each with one worker.

    A step's work depends on its proposals and objects, so both start from the same weights and time the same images.
    """
    _write_subset(coco, scratch / "coco")
    cases.write_imagenet_file(cases.seeded_weights(read_stored(family)["shapes"]), imagenet := scratch / "R-50.pkl")
    start = [python, "-m", "benchmarks.agreement.parity.reference", "start", family, str(imagenet)]
    subprocess.run(start, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, check=True)
    weights = scratch / "start.pth"

    def ours(seed: int) -> Figures:
        sizes = {"MIN_SIZE_TRAIN": _SHORT_SIDE, "MAX_SIZE_TRAIN": cases.Case(_SHORT_SIDE, 1).longest_side}
        keys = {"MODEL.WEIGHTS": weights, "INPUT": json.dumps(sizes), "DATASETS.TEST": "[]", "SEED": seed}
        keys |= {"SOLVER.IMS_PER_BATCH": _BATCH, "SOLVER.MAX_ITER": _STEPS[1], "DATALOADER.NUM_WORKERS": 1}
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            command = [TRAIN_NET, "--config", f"detectron2/{family}_r50_fpn_1x", "--data", scratch / "coco"]
            command += ["OUTPUT_DIR", folder, "LOG_INTERVAL", 1, *(word for pair in keys.items() for word in pair)]
            return {"rate": rates_between_lines(command, _BATCH, _STEPS)[0]}

    def theirs(seed: int) -> Figures:
        command = ["-m", "benchmarks.agreement.parity.reference", "train", family, weights, _SHORT_SIDE, _STEPS[1], 1]
        return {"rate": rates_between_lines(command, _BATCH, _STEPS, python, DETECTRON2_DATASETS=str(scratch))[0]}

    return alternating({"Visionrig": ours, "Detectron2": theirs}, rounds)


def build_ratio(python: str) -> Figures:
    """Returns how much faster the same torchvision model trains under our torch than under that of `python`."""
    command = ["-m", "benchmarks.speed.comparison.torch_build"]
    ours, theirs = reported(command)["rate"], reported(command, python=python)["rate"]
    versions = {"ours": metadata.version("torch"), "theirs": read_stored("faster_rcnn")["version"]["torch"]}
    return versions | {"ratio": round(ours / theirs, 2)}


def _write_subset(coco: Path, folder: Path) -> None:
    """Keeps the first annotated images of COCO's commonest shape, so that the order of the batches does not matter."""
    document = json.loads((coco / "annotations" / "instances_train2017.json").read_bytes())
    annotated = {record["image_id"] for record in document["annotations"]}
    usual = [each for each in document["images"] if (each["width"], each["height"]) == (640, 480)]
    document["images"] = [each for each in usual if each["id"] in annotated][:_IMAGES]
    kept = {each["id"] for each in document["images"]}
    document["annotations"] = [record for record in document["annotations"] if record["image_id"] in kept]
    (folder / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
        (folder / split).symlink_to(coco / "train2017")
