"""Writes the predictions for images or a video: predictions.json, pictures/ and, for some tasks, masks/."""

import itertools
import os
from contextlib import ExitStack
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from framework.annotations.folder import DataFolder
from framework.annotations.image_files import opened, read_image
from framework.data.images.pixel_range import tones_of
from framework.errors import UserError, some_of
from framework.io.files import PICTURE_MARK, atomic_write, is_own_picture, require_ours
from framework.runtime.log import logger, progress_bar
from framework.tasks.commands import Record
from framework.workbench.predict.dataset import DatasetWriter, earlier_files
from framework.workbench.predict.predictions_file import PREDICTIONS, refuse_edited_predictions, write_predictions
from framework.workbench.predict.predictor import Predictor
from framework.workbench.predict.video import is_own_video, is_video, read_video, write_video

PICTURES, MASKS = "pictures", "masks"

_SHORTEST_SIDE, _LONGEST_SIDE = 400, 2000  # of a picture's longer side
_MOST_FRAMES = 8  # of a video, that are held at once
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
    holds_output = output.resolve().is_relative_to(path.resolve())
    copies = {output.resolve() / name for name in earlier_files(output)} if holds_output else set()
    for folder, listing in DataFolder(path).walk(path):
        real = folder.resolve()
        others = {name: _is_image(folder / name) for name in listing.others if real / name not in copies}
        skipped += [name for name, is_image in others.items() if not is_image and name != PREDICTIONS]
        own = [name for name in listing.images if real / name not in copies]
        for name in sorted([*own, *filter(others.get, others)]):
            if not ({PICTURES, MASKS} & {*folder.relative_to(path).parts} and is_own_picture(folder / name)):
                found[(folder / name).relative_to(path).as_posix()] = folder / name
    if skipped:
        hint = " For a video, give its own path as --input." if any(is_video(Path(name)) for name in skipped) else ""
        logger.warning(
            f"{len(skipped):,} files are not images that Pillow reads, and are left out: {some_of(skipped)}.{hint}"
        )
    if not found:
        raise UserError(f"--input: {path} holds no images.")
    return found


def refuse_foreign_files(images: dict[str, Path], output: Path, draws: bool) -> None:
    """Refuses an output folder in which anything but an earlier `predict`'s own files would be replaced."""
    refuse_edited_predictions(output)
    for name, file in _output_paths(images, output / PICTURES, ".jpg").items() if draws else ():
        if is_video(images[name]):
            require_ours(drawn_video(images[name], output), is_own_video, _REMEDY)
        else:
            require_ours(file, is_own_picture, _REMEDY)


def _is_image(file: Path) -> bool:
    """Tells by a file's first bytes whether it is an image, whatever its suffix."""
    try:
        with opened(file):
            return True
    except UserError:
        return False


def predict_files(
    predictor: Predictor, images: dict[str, Path], output: Path, draws: bool, dataset: DatasetWriter | None = None
) -> list[UserError]:
    """Writes the predictions for all images that can be used, and returns the errors of the others."""
    errors, pictures = [], _output_paths(images, output / PICTURES, ".jpg")
    masks = _output_paths(images, output / MASKS, ".png") if predictor._task.implements("to_mask_image") else {}
    for mask in masks.values():
        require_ours(mask, is_own_picture, _REMEDY)
    with write_predictions(output) as write, progress_bar("Predicting", len(images), unit="image") as bar:
        for (name, path), found in zip(images.items(), predictor._predict_each(images.values()), strict=True):
            bar.update()
            if isinstance(found, UserError):
                errors.append(found)
                continue
            write({"file": name, "predictions": found})
            if draws:
                _write_picture(predictor, path, found, pictures[name])
            if masks:
                _write_mask(predictor, found, masks[name])
            if dataset:
                dataset.add(name, path, found, path)
        if len(errors) == len(images):
            others = f" Nor can the other {len(errors) - 1} be used." if len(errors) > 1 else ""
            raise UserError(f"{errors[0]}{others}")
    return errors


def predict_video(
    predictor: Predictor, path: Path, output: Path, draws: bool, dataset: DatasetWriter | None = None
) -> tuple[int, UserError | None]:
    """Writes the predictions for each frame. It returns their number and, if the video is damaged, the error."""
    count, at_once = 0, min(predictor._batch_size, _MOST_FRAMES)
    with ExitStack() as stack:
        video = stack.enter_context(read_video(path))
        write = stack.enter_context(write_predictions(output))
        drawn = stack.enter_context(write_video(drawn_video(path, output), video.rate)) if draws else None
        bar, remaining = stack.enter_context(progress_bar("Predicting", video.length, unit="frame")), iter(video)
        while frames := list(itertools.islice(remaining, at_once)):
            results = predictor._predict_named((str(path), frame.image) for frame in frames)
            for frame, found in zip(frames, results, strict=True):
                if isinstance(found, UserError):
                    raise found
                place = {"frame": frame.number, "seconds": round(frame.seconds, 6)}
                write({"file": path.name, **place, "predictions": found})
                name = f"{path.stem}_{frame.number:06d}"
                if drawn:
                    drawn.write(_draw(predictor, frame.image, found), frame.seconds)
                if predictor._task.implements("to_mask_image"):
                    require_ours(mask := output / MASKS / f"{name}.png", is_own_picture, _REMEDY)
                    _write_mask(predictor, found, mask)
                if dataset:
                    dataset.add(f"{name}.jpg", frame.image, found, path)
                count += 1
                bar.update()
        if video.error and not count:
            raise video.error
    return count, video.error


def drawn_video(path: Path, output: Path) -> Path:
    return output / PICTURES / f"{path.stem}.mp4"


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


def _draw(predictor: Predictor, image: Image.Image, records: list[Record]) -> Image.Image:
    scale = min(max(max(image.size), _SHORTEST_SIDE), _LONGEST_SIDE) / max(image.size)
    return predictor._task.draw(image, records, scale, predictor.threshold)


def _write_picture(predictor: Predictor, path: Path, records: list[Record], file: Path) -> None:
    picture = _draw(predictor, tones_of(predictor.cfg).convert(read_image(path), "RGB"), records)
    with atomic_write(file) as partial:
        picture.save(partial, "JPEG", quality=90, comment=PICTURE_MARK)


def _write_mask(predictor: Predictor, records: list[Record], file: Path) -> None:
    info = PngInfo()
    info.add_text("Software", PICTURE_MARK)
    with atomic_write(file) as partial:
        predictor._task.to_mask_image(records).save(partial, "PNG", pnginfo=info)
