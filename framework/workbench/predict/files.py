"""Writes the predictions for images and videos: predictions.json, pictures/ and, for some tasks, masks/."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from framework.annotations.image_files import read_image
from framework.annotations.prediction_ledger import PREDICTIONS
from framework.data.images.pixel_range import tones_of
from framework.errors import Interrupted, UserError
from framework.io.files import PICTURE_MARK, atomic_write, is_own_picture, require_ours
from framework.runtime.lock import lock_folder
from framework.runtime.log import progress_bar
from framework.runtime.signals import record_stop_signals
from framework.tasks.commands import Record
from framework.workbench.predict.dataset import DatasetWriter
from framework.workbench.predict.inputs import MASKS, PICTURES, Inputs
from framework.workbench.predict.predictions_file import (
    REMEDY,
    keep_earlier,
    refuse_edited_predictions,
    write_predictions,
)
from framework.workbench.predict.predictor import Predictor
from framework.workbench.predict.video import Frame, VideoReader, read_video
from framework.workbench.predict.video_writer import is_own_video, write_video

_SHORTEST_SIDE, _LONGEST_SIDE = 400, 2000  # of a picture's longer side
_MOST_FRAMES = 8  # of a video, that are held at once
_MOST_ERRORS = 50


@dataclass
class Outcome:
    """How many images and frames were written, and why others were not."""

    images: int = 0
    frames: int = 0
    image_errors: list[UserError] = field(default_factory=list)
    video_errors: list[UserError] = field(default_factory=list)
    interruption: Interrupted | None = None

    def describe_counts(self) -> str:
        counts = {"images": self.images, "frames": self.frames}
        return " and ".join(f"{count:,} {unit}" for unit, count in counts.items() if count)

    def describe_errors(self) -> str:
        lines = list(map(str, self.video_errors))
        if self.image_errors:
            lines += [f"{len(self.image_errors):,} images were left out:", *map(str, self.image_errors[:_MOST_ERRORS])]
        return "\n".join(lines)


@contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Keeps a second `predict` out of the folder. Folders that were made for the lock alone are removed again."""
    new_folders = [folder for folder in (output, *output.parents) if not os.path.lexists(folder)]
    try:
        with lock_folder(output / ".predict.lock", "--output", "predict command"):
            yield
    finally:
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()


def refuse_foreign_files(inputs: Inputs, output: Path, draws: bool) -> None:
    """Refuses an output folder in which anything but an earlier `predict`'s own files would be replaced."""
    refuse_edited_predictions(output)
    if draws:
        for stem in _unique_stems(inputs.images).values():
            require_ours(output / PICTURES / f"{stem}.jpg", is_own_picture, REMEDY)
        for stem in _video_stems(inputs).values():
            require_ours(output / PICTURES / f"{stem}.mp4", is_own_video, REMEDY)


def predict_files(
    predictor: Predictor, inputs: Inputs, output: Path, draws: bool, dataset: DatasetWriter | None = None
) -> Outcome:
    """Writes the predictions for all that can be used. A stop signal ends it after a batch, with those so far."""
    with record_stop_signals() as signals, write_predictions(output) as write:

        def stop_if_signalled() -> None:
            if signals:
                raise Interrupted("Interrupted.", signals[0])

        predictor._before_batch = stop_if_signalled
        outcome = _OutputWriter(predictor, output, draws, dataset, write).write_all(inputs)
        if not outcome.images + outcome.frames:
            errors = outcome.image_errors + outcome.video_errors
            others = f" Nor can the other {len(errors) - 1:,} be used." if len(errors) > 1 else ""
            raise outcome.interruption or UserError(f"{errors[0]}{others}")
        if outcome.interruption:
            keep_earlier(output / PREDICTIONS)
    return outcome


@dataclass
class _OutputWriter:
    predictor: Predictor
    output: Path
    draws: bool
    dataset: DatasetWriter | None
    write_entry: Callable[[dict[str, Any]], object]
    outcome: Outcome = field(default_factory=Outcome)

    def write_all(self, inputs: Inputs) -> Outcome:
        try:
            if inputs.images:
                self._write_images(inputs.images)
        except Interrupted as interruption:
            self.outcome.interruption = interruption
        for name, stem in _video_stems(inputs).items():
            if self.outcome.interruption:
                break
            with ExitStack() as stack:
                try:
                    video = stack.enter_context(read_video(inputs.videos[name]))
                except UserError as error:
                    self.outcome.video_errors.append(error)
                else:
                    self._write_video(video, inputs.videos[name], name, stem)
        return self.outcome

    def _write_images(self, images: dict[str, Path]) -> None:
        predictor, stems = self.predictor, _unique_stems(images)
        has_masks = predictor._task.implements("to_mask_image")
        for stem in stems.values() if has_masks else ():
            require_ours(self.output / MASKS / f"{stem}.png", is_own_picture, REMEDY)
        with progress_bar("Predicting", len(images), unit="image") as bar:
            for (name, path), found in zip(images.items(), predictor._predict_each(images.values()), strict=True):
                bar.update()
                if isinstance(found, UserError):
                    self.outcome.image_errors.append(found)
                    continue
                self.write_entry({"file": name, "predictions": found})
                if self.draws:
                    _write_picture(predictor, path, found, self.output / PICTURES / f"{stems[name]}.jpg")
                if has_masks:
                    _write_mask(predictor, found, self.output / MASKS / f"{stems[name]}.png")
                if self.dataset:
                    self.dataset.add(name, path, found, path)
                self.outcome.images += 1

    def _write_video(self, video: VideoReader, path: Path, name: str, stem: str) -> None:
        predictor, file, drawn = self.predictor, self.output / PICTURES / f"{stem}.mp4", None
        with ExitStack() as stack, progress_bar(name, video.length, unit="frame") as bar:
            for frame, found in self._predict_frames(video, path):
                place = {"frame": frame.number, "seconds": round(frame.seconds, 6)}
                self.write_entry({"file": name, **place, "predictions": found})
                frame_stem = f"{stem}_{frame.number:06d}"
                if self.draws:
                    drawn = drawn or stack.enter_context(write_video(file, video.rate))
                    drawn.write(_draw(predictor, frame.image, found), frame.seconds)
                if predictor._task.implements("to_mask_image"):
                    require_ours(mask := self.output / MASKS / f"{frame_stem}.png", is_own_picture, REMEDY)
                    _write_mask(predictor, found, mask)
                if self.dataset:
                    self.dataset.add(f"{frame_stem}.jpg", frame.image, found, path)
                self.outcome.frames += 1
                bar.update()
            if drawn and self.outcome.interruption:
                keep_earlier(file)

    def _predict_frames(self, video: VideoReader, path: Path) -> Iterator[tuple[Frame, list[Record]]]:
        """Yields each frame with its predictions. Whatever ends them early goes into the outcome."""
        remaining, at_once = iter(video), min(self.predictor._batch_size, _MOST_FRAMES)
        try:
            while frames := list(itertools.islice(remaining, at_once)):
                results = self.predictor._predict_named((str(path), frame.image) for frame in frames)
                for frame, found in zip(frames, results, strict=True):
                    if isinstance(found, UserError):
                        raise found
                    yield frame, found
            if video.error:
                raise video.error
        except UserError as error:
            self.outcome.video_errors.append(error)
        except Interrupted as interruption:
            self.outcome.interruption = interruption


def _unique_stems(names: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """Returns each name without its suffix. a.png and A.jpg get stems that differ in more than letter case."""
    stems, taken = {}, {stem.casefold() for stem in reserved}
    for name in names:
        stem = os.path.splitext(name)[0]
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        stems[name] = stem
    return stems


def _video_stems(inputs: Inputs) -> dict[str, str]:
    """Returns a stem for each video, such that no frame gets an image's, as a.mp4's first would a_000000.jpg's."""
    numbered = (re.fullmatch(r"(.*)_\d{6}", stem) for stem in _unique_stems(inputs.images).values())
    return _unique_stems(inputs.videos, (match[1] for match in numbered if match))


def _draw(predictor: Predictor, image: Image.Image, records: list[Record]) -> Image.Image:
    scale = min(max(max(image.size), _SHORTEST_SIDE), _LONGEST_SIDE) / max(image.size)
    return predictor._task.draw(image, records, scale, predictor.threshold)


def _write_picture(predictor: Predictor, path: Path, records: list[Record], file: Path) -> None:
    tones = tones_of(predictor.cfg)
    picture = _draw(predictor, tones.convert(read_image(path, reads_bands=tones.reads_bands), "RGB"), records)
    with atomic_write(file) as partial:
        picture.save(partial, "JPEG", quality=90, comment=PICTURE_MARK)


def _write_mask(predictor: Predictor, records: list[Record], file: Path) -> None:
    info = PngInfo()
    info.add_text("Software", PICTURE_MARK)
    with atomic_write(file) as partial:
        predictor._task.to_mask_image(records).save(partial, "PNG", pnginfo=info)
