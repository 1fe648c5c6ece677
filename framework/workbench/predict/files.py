"""Predictions for a file or a folder: predictions.json, and a picture of each image."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from framework.annotations.folder import DataFolder
from framework.annotations.image_files import opened, read_image
from framework.data.images.pixel_range import tones_of
from framework.errors import UserError, some_of
from framework.io.files import PICTURE_MARK, atomic_write, has_mark, is_own_picture, require_ours
from framework.runtime.log import logger, progress_bar
from framework.workbench.drawing import Mark, Picture, captioned, drawn
from framework.workbench.predict.predictor import Prediction, Predictor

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
    skipped: list[str] = []
    for folder, listing in DataFolder(path).walk(path):
        others = {name: _is_image(folder / name) for name in listing.others}
        skipped += [name for name, is_image in others.items() if not is_image and name != PREDICTIONS]
        for name in sorted([*listing.images, *filter(others.get, others)]):
            if not (PICTURES in folder.relative_to(path).parts and is_own_picture(folder / name)):
                found[(folder / name).relative_to(path).as_posix()] = folder / name
    if skipped:
        logger.warning(
            f"{len(skipped):,} files are not images that Pillow reads, and are left out: {some_of(skipped)}."
        )
    if not found:
        raise UserError(f"--input: {path} holds no images.")
    return found


def refuse_foreign_files(images: dict[str, Path], output: Path, draws: bool) -> None:
    """Refuses an output folder in which anything but an earlier `predict`'s own files would be replaced."""
    remedy = "Move it away, or give another --output."
    require_ours(
        output / PREDICTIONS, lambda file: has_mark(file, rb'\A\[\r?\n\{"file": ".*", "predictions": \['), remedy
    )
    for file in _picture_paths(images, output).values() if draws else ():
        require_ours(file, is_own_picture, remedy)


def _is_image(file: Path) -> bool:
    """Tells by its first bytes, for a file whose suffix does not."""
    try:
        with opened(file):
            return True
    except UserError:
        return False


def predict_files(
    predictor: Predictor, images: dict[str, Path], output: Path, threshold: float, draws: bool
) -> list[UserError]:
    """Returns the errors of the images that cannot be used. All the others are written."""
    errors, separator, pictures = [], "", _picture_paths(images, output)
    with (
        atomic_write(output / PREDICTIONS) as partial,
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
                _draw(path, found, predictor, threshold, pictures[name])
        file.write("\n]\n")
        if not separator:
            raise UserError(str(errors[0]) + f" Nor can the other {len(errors) - 1} be used." * (len(errors) > 1))
    return errors


def _picture_paths(images: dict[str, Path], output: Path) -> dict[str, Path]:
    """a.png and a.jpg get a picture each, on a disk that ignores letter case too."""
    paths, taken = {}, set[str]()
    for name in images:
        stem = os.path.splitext(name)[0]
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        paths[name] = output / PICTURES / f"{stem}.jpg"
    return paths


def _draw(path: Path, found: Sequence[Prediction], predictor: Predictor, threshold: float, file: Path) -> None:
    image = tones_of(predictor.cfg).convert(read_image(path), "RGB")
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
    with atomic_write(file) as partial:
        picture.save(partial, "JPEG", quality=90, comment=PICTURE_MARK)
