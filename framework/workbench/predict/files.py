"""Writes the predictions for a file or a folder: predictions.json, pictures/ and, for some tasks, masks/."""

import json
import os
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from framework.annotations.folder import DataFolder
from framework.annotations.image_files import opened, read_image
from framework.data.images.pixel_range import tones_of
from framework.errors import UserError, some_of
from framework.io.files import PICTURE_MARK, atomic_write, has_mark, is_own_picture, require_ours
from framework.runtime.log import logger, progress_bar
from framework.tasks.commands import Record
from framework.workbench.predict.predictor import Predictor

PREDICTIONS, PICTURES, MASKS = "predictions.json", "pictures", "masks"

_SHORTEST_SIDE, _LONGEST_SIDE = 400, 2000  # of a picture's longer side
_REMEDY = "Move it away, or give another --output."


def find_images(path: Path, output: Path) -> dict[str, Path]:
    """Returns the image files by their paths relative to `path`, without those that an earlier `predict` wrote."""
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
            if not ({PICTURES, MASKS} & {*folder.relative_to(path).parts} and is_own_picture(folder / name)):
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
    require_ours(
        output / PREDICTIONS, lambda file: has_mark(file, rb'\A\[\r?\n\{"file": ".*", "predictions": \['), _REMEDY
    )
    for file in _output_paths(images, output / PICTURES, ".jpg").values() if draws else ():
        require_ours(file, is_own_picture, _REMEDY)


def _is_image(file: Path) -> bool:
    """Tells by a file's first bytes whether it is an image, whatever its suffix."""
    try:
        with opened(file):
            return True
    except UserError:
        return False


def predict_files(predictor: Predictor, images: dict[str, Path], output: Path, draws: bool) -> list[UserError]:
    """Writes the predictions for all images that can be used, and returns the errors of the others."""
    errors, separator, pictures = [], "", _output_paths(images, output / PICTURES, ".jpg")
    masks = _output_paths(images, output / MASKS, ".png") if predictor._task.implements("to_mask_image") else {}
    for mask in masks.values():
        require_ours(mask, is_own_picture, _REMEDY)
    with (
        atomic_write(output / PREDICTIONS) as partial,
        partial.open("w", encoding="utf-8") as file,
        progress_bar("Predicting", len(images), unit="image") as bar,
    ):
        file.write("[")
        for (name, path), found in zip(images.items(), predictor._predict_each(images.values()), strict=True):
            bar.update()
            if isinstance(found, UserError):
                errors.append(found)
                continue
            file.write(f"{separator}\n{json.dumps({'file': name, 'predictions': found})}")
            separator = ","
            if draws:
                _write_picture(predictor, path, found, pictures[name])
            if masks:
                _write_mask(predictor, found, masks[name])
        file.write("\n]\n")
        if not separator:
            others = f" Nor can the other {len(errors) - 1} be used." if len(errors) > 1 else ""
            raise UserError(f"{errors[0]}{others}")
    return errors


def _output_paths(images: dict[str, Path], folder: Path, suffix: str) -> dict[str, Path]:
    """Returns a file for each image. a.png and A.jpg get different ones, even on a disk that ignores letter case."""
    paths, taken = {}, set[str]()
    for name in images:
        stem = os.path.splitext(name)[0]
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        paths[name] = folder / f"{stem}{suffix}"
    return paths


def _write_picture(predictor: Predictor, path: Path, records: list[Record], file: Path) -> None:
    image = tones_of(predictor.cfg).convert(read_image(path), "RGB")
    scale = min(max(max(image.size), _SHORTEST_SIDE), _LONGEST_SIDE) / max(image.size)
    picture = predictor._task.draw(image, records, scale, predictor._threshold)
    with atomic_write(file) as partial:
        picture.save(partial, "JPEG", quality=90, comment=PICTURE_MARK)


def _write_mask(predictor: Predictor, records: list[Record], file: Path) -> None:
    info = PngInfo()
    info.add_text("Software", PICTURE_MARK)
    with atomic_write(file) as partial:
        predictor._task.to_mask_image(records).save(partial, "PNG", pnginfo=info)
