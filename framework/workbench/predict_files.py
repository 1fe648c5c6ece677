"""Predictions for a file or a folder: predictions.json, and a picture of each image."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from framework.annotations.folder import DataFolder
from framework.annotations.image_files import in_mode, read_image
from framework.errors import UserError
from framework.files import replacing
from framework.log import progress_bar
from framework.workbench.drawing import Mark, Picture, captioned, drawn
from framework.workbench.predictor import Prediction, Predictor

PREDICTIONS, PICTURES = "predictions.json", "pictures"

_SHORTEST_SIDE, _LONGEST_SIDE = 400, 2000  # of a picture's longer side
_CLASSES_SHOWN = 3


def find_images(path: Path, output: Path) -> dict[str, Path]:
    """By their paths from the folder. The pictures of an earlier `predict` are left out."""
    if not path.exists():
        raise UserError(f"--input: there is no file or folder {path}.")
    if path.resolve().is_relative_to((output / PICTURES).resolve()):
        raise UserError(f"--input: {path} is where the pictures would be written. Choose another --output.")
    if not path.is_dir():
        return {path.name: path}
    found: dict[str, Path] = {}
    ours: set[Path] = set()
    for folder, listing in DataFolder(path).walk(path):
        if folder.parent in ours or folder.resolve() == (output / PICTURES).resolve() or _holds_pictures(folder, path):
            ours.add(folder)
        else:
            found |= {(folder / name).relative_to(path).as_posix(): folder / name for name in listing.images}
    if not found:
        raise UserError(f"--input: {path} holds no images.")
    return found


def _holds_pictures(folder: Path, top: Path) -> bool:
    return folder != top and folder.name == PICTURES and folder.with_name(PREDICTIONS).exists()


def predict_files(
    predictor: Predictor, images: dict[str, Path], output: Path, threshold: float, draws: bool
) -> list[UserError]:
    """Returns the errors of the images that cannot be used. All the others are written."""
    errors, separator, taken = [], "", set[str]()
    with (
        replacing(output / PREDICTIONS) as partial,
        partial.open("w", encoding="utf-8") as file,
        progress_bar("Predicting", len(images), unit="image") as bar,
    ):
        file.write("[")
        for (name, path), found in zip(images.items(), predictor._each(images.values()), strict=True):
            bar.update()
            if isinstance(found, UserError):
                errors.append(found)
                continue
            file.write(f"{separator}\n{json.dumps({'file': name, 'predictions': found})}")
            separator = ","
            if draws:
                _draw(path, found, predictor, threshold, output / PICTURES / _picture_name(name, taken))
        file.write("\n]\n")
        if not separator:
            raise UserError(str(errors[0]) + f" Nor can the other {len(errors) - 1} be used." * (len(errors) > 1))
    return errors


def _picture_name(name: str, taken: set[str]) -> str:
    """a.png and a.jpg get a picture each, on a disk that ignores letter case too."""
    stem = os.path.splitext(name)[0]
    while stem.casefold() in taken:
        stem += "_"
    taken.add(stem.casefold())
    return f"{stem}.jpg"


def _draw(path: Path, found: Sequence[Prediction], predictor: Predictor, threshold: float, file: Path) -> None:
    image = in_mode(read_image(path), "RGB")
    scale = min(max(max(image.size), _SHORTEST_SIDE), _LONGEST_SIDE) / max(image.size)
    if predictor.task == "classification":
        lines = [(each["label"], each["score"]) for each in found[:_CLASSES_SHOWN]]
        picture = captioned(drawn(Picture(image, ""), scale), lines)
    else:
        marks = [
            Mark(
                predictor.classes.index(each["label"]),
                f"{each['label']} {each['score']:.0%}",
                each["box"],
                each.get("mask"),
                np.array(each["keypoints"]) if "keypoints" in each else None,
            )
            for each in reversed(found)  # so that the best is on top
            if each["score"] >= threshold
        ]
        picture = drawn(Picture(image, "", marks), scale)
    file.parent.mkdir(parents=True, exist_ok=True)
    picture.save(file, quality=90)
