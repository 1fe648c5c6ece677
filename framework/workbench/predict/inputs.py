"""Finds the images and videos that `--input` names, and reports whatever else it holds."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from framework.annotations.folder import ARRAY_SUFFIX, IMAGE_SUFFIXES, DataFolder
from framework.annotations.image_files import opened
from framework.annotations.prediction_ledger import PREDICTIONS
from framework.errors import UserError, some_of
from framework.io.files import is_own_picture
from framework.runtime.log import logger
from framework.workbench.predict.dataset import earlier_files
from framework.workbench.predict.formats import IMAGES
from framework.workbench.predict.video import NEEDS_PYAV, has_pyav, has_video_suffix, holds_video
from framework.workbench.predict.video_writer import is_own_video

PICTURES, MASKS = "pictures", "masks"

_ONE_FRAME_SUFFIXES = (".jpg", ".jpeg", ".bmp")  # a phone's JPEG may hold more, but only a preview or a depth map


@dataclass(frozen=True)
class Inputs:
    """The files to predict, by their paths relative to `--input`."""

    images: dict[str, Path] = field(default_factory=dict)
    videos: dict[str, Path] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        return [*self.images.values(), *self.videos.values()]


def find_inputs(path: Path, output: Path, writes_dataset: bool) -> Inputs:
    """Returns the files in `path`, without an earlier `predict`'s own. It warns of any other that it leaves out."""
    if not path.exists():
        raise UserError(f"--input: there is no file or folder {path}.")
    if path.resolve().is_relative_to((output / PICTURES).resolve()):
        raise UserError(f"--input: {path} is where the pictures would be written. Choose another --output.")
    found, others = Inputs(), dict[str, Path]()
    for name, file, is_listed in _files_in(path, output) if path.is_dir() else [(path.name, path, True)]:
        if has_video_suffix(file):
            found.videos[name] = file
        elif file.suffix.lower() == ARRAY_SUFFIX and not is_listed:  # it only goes with the images
            others[name] = file
        elif file.suffix.lower() in IMAGE_SUFFIXES or _is_image(file):
            found.images[name] = file
        else:
            (found.videos if holds_video(file) else others)[name] = file
    hint = "" if has_pyav() else f" {NEEDS_PYAV}"
    if others and not path.is_dir():
        raise UserError(f"--input: {path} cannot be read as an image or a video.{hint}")
    if others:
        logger.warning(f"{len(others):,} files are not images or videos, and are left out: {some_of(others)}.{hint}")
    if not has_pyav():
        _leave_out_videos(found, NEEDS_PYAV)
    elif writes_dataset and path.resolve() == (output / IMAGES).resolve():
        _leave_out_videos(found, f"--format would write the frames of videos into {path}. Give another --output.")
    if not found.files:
        raise UserError(f"--input: {path} holds no images or videos.")
    if longer := [name for name, file in found.images.items() if _has_more_frames(file)]:
        logger.warning(
            f"{len(longer):,} images have several frames or pages, and only the first is predicted: {some_of(longer)}. "
            "For all of them, convert an animation to a video, and save pages as files of their own."
        )
    return found


def _files_in(top: Path, output: Path) -> Iterator[tuple[str, Path, bool]]:
    """Yields each file's name and path, and whether a dataset would count it as an image."""
    holds_output = output.resolve().is_relative_to(top.resolve())
    copies = {output.resolve() / name for name in earlier_files(output)} if holds_output else set()
    for folder, listing in DataFolder(top).walk(top):
        real, may_be_drawn = folder.resolve(), {PICTURES, MASKS} & {*folder.relative_to(top).parts}
        images = set(listing.images)
        for name in sorted([*images, *listing.others]):
            file = folder / name
            is_drawn = may_be_drawn and (is_own_picture(file) or is_own_video(file))
            if not (is_drawn or real / name in copies or name.startswith(PREDICTIONS)):
                yield file.relative_to(top).as_posix(), file, name in images


def _leave_out_videos(found: Inputs, reason: str) -> None:
    if found.videos and not found.images:
        raise UserError(reason)
    if found.videos:
        logger.warning(f"{len(found.videos):,} videos are left out: {some_of(found.videos)}. {reason}")
        found.videos.clear()


def _is_image(file: Path) -> bool:
    """Tells by a file's first bytes whether it is an image, whatever its suffix."""
    with suppress(UserError), opened(file) as header:
        return header.format != "MPEG"  # which Pillow recognises, but cannot decode
    return False


def _has_more_frames(file: Path) -> bool:
    if file.suffix.lower() not in _ONE_FRAME_SUFFIXES:
        with suppress(UserError), opened(file) as header:
            return getattr(header, "is_animated", False)
    return False
