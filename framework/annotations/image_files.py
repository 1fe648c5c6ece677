"""Finding the image files that an annotation file names, and what their headers say."""

import functools
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from framework.errors import UserError, some_of
from framework.log import logger

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


def find_images(names: list[str], folder: Path, source: Path) -> list[str]:
    """Each name as a path from `folder`: as it is written or, failing that, by a base name that is unique."""

    @functools.cache
    def listing(parent: str) -> set[str]:
        # One listing a folder is far quicker than a stat a file, above all on a network disk.
        return set(os.listdir(folder / parent)) if os.path.isdir(folder / parent) else set()

    names = [name.replace("\\", "/") for name in names]
    lost = {name for name in names if posixpath.basename(name) not in listing(posixpath.dirname(name))}
    if not lost:
        return names

    on_disk = defaultdict(list)
    for parent, _, files in os.walk(folder):
        for file in files:
            on_disk[file].append(os.path.relpath(os.path.join(parent, file), folder))
    claims = Counter(map(posixpath.basename, set(names)))
    found = {
        name: on_disk[base][0] for name in lost if len(on_disk[base := posixpath.basename(name)]) == claims[base] == 1
    }
    if missing := sorted(lost - found.keys()):
        raise UserError(
            f"{source}: {len(missing)} of its {len(names)} images are not in {folder}, by their path or by a unique "
            f"name: {some_of(missing)}. Check the folder, or remove them from the file."
        )
    logger.warning(f"{source}: {len(found)} images are not at their recorded paths, and were found by name.")
    return [found.get(name, name) for name in names]


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as an image: {error}. Replace it, or remove its record.") from None


def is_turned(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def shown_size(path: Path) -> tuple[int, int]:
    """The (height, width) after EXIF rotation."""
    with opened(path) as image:
        return (image.width, image.height) if is_turned(image) else (image.height, image.width)
