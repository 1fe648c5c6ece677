"""Writes the datasets on which the plan is measured, each in its own layout and with one folder for each hold-out."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from benchmarks.accuracy.fine_tuning import write_renamed_animals

DATASETS = ("bccd", "renamed_animals", "fruits_nuts", "drone", "sachets")
_HOLDOUTS = 2


def write_holdouts(name: str, data: Path, folder: Path) -> list[Path]:
    """Returns the folders of one of DATASETS, with a training and a validation split in each."""
    if name == "bccd":
        return [data / name]
    folders = [folder / f"{name}_{number}" for number in range(_HOLDOUTS if name in ("fruits_nuts", "drone") else 1)]
    for number, each in enumerate(folders):
        if each.exists():
            continue
        each.mkdir(parents=True)
        if name == "renamed_animals":
            write_renamed_animals(data / "coco", each)
        elif name == "fruits_nuts":
            _write_coco(data / name, each, number)
        elif name == "drone":
            images = sorted((data / name).glob("*/images/*"), reverse=True)  # its own validation image comes first
            _write_yolo(data / name, each, [images[number]], ["vehicle"])
        else:  # its two hold-outs share one training set, so one run is scored on both
            images = [file for split in ("valid", "test") for file in (data / name / split / "images").iterdir()]
            _write_yolo(data / name, each, images, ["back", "front"])
    return folders


def _write_coco(source: Path, folder: Path, number: int) -> None:
    """Holds out every fourth image, from the one at `number` on."""
    document = json.loads((source / "trainval.json").read_bytes())
    held_out = document["images"][number::4]
    for split, images in (("train", [each for each in document["images"] if each not in held_out]), ("val", held_out)):
        ids = {each["id"] for each in images}
        objects = [each for each in document["annotations"] if each["image_id"] in ids]
        _copy((source / "images" / each["file_name"] for each in images), folder / split)
        (folder / f"{split}.json").write_text(json.dumps(document | {"images": images, "annotations": objects}))


def _write_yolo(source: Path, folder: Path, held_out: list[Path], names: list[str]) -> None:
    for image in source.glob("*/images/*"):
        split = folder / ("val" if image in held_out else "train")
        _copy([image], split / "images")
        _copy([image.parents[1] / "labels" / f"{image.stem}.txt"], split / "labels")
    (folder / "data.yaml").write_text(json.dumps({"train": "train/images", "val": "val/images", "names": names}))


def _copy(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
