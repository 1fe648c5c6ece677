"""A dataset of images with PNG masks."""

import hashlib
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from framework import DATASETS, HoldOut, ImageFile, Supplied, UserError

from .task import IGNORED

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_MOST_PROBLEMS = 20


@DATASETS.register("png_masks")
class PngMasks:
    """Reads images/SPLIT/NAME.jpg with masks/SPLIT/NAME.png, and the class names in classes.txt, one a line.

    A mask is a palette or grey PNG whose values are labels, with 255 for pixels to ignore. Without images/val,
    validation is held out of images/train or, without that too, out of images/ itself.
    """

    def __init__(self, root: Path, holdout: Annotated[HoldOut, Supplied()], split: str = "train") -> None:
        self.classes = _read_classes(root / "classes.txt")
        images = root / "images"
        holds_out = split in ("train", "val") and not (images / "val").is_dir()
        folder = images / ("train" if holds_out else split)
        if holds_out and not folder.is_dir():
            folder = images
        files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in _SUFFIXES and file.name[0] != ".")
        if not files:
            raise UserError(f"There are no images in {folder}.")
        self._images = [files[position] for position in holdout.select(files, split)] if holds_out else files
        self._masks = [(root / "masks" / file.relative_to(images)).with_suffix(".png") for file in self._images]
        self._sizes, problems = [], []
        for image, mask in zip(self._images, self._masks, strict=True):
            try:
                self._sizes.append(_check_pair(image, mask))
            except (UserError, OSError) as error:
                problems.append(str(error))
        if problems:
            raise UserError("\n".join([f"{len(problems):,} images cannot be used:", *problems[:_MOST_PROBLEMS]]))
        # A run refuses to resume if this has changed.
        digest = hashlib.sha256()
        for image, mask in zip(self._images, self._masks, strict=True):
            digest.update(b"%d " % image.stat().st_size + mask.read_bytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[ImageFile, Tensor]:
        """Returns the image's file, which the framework decodes or takes from its cache, and (H, W) labels."""
        try:
            with Image.open(self._masks[index]) as mask:
                labels = np.array(mask).astype(np.uint8)
        except OSError as error:
            raise UserError(f"{self._masks[index]} cannot be read: {error}") from None
        if (wrong := labels[(labels >= len(self.classes)) & (labels != IGNORED)]).size:
            raise UserError(
                f"{self._masks[index]} has the value {wrong[0]}, but classes.txt names only the labels 0 to "
                f"{len(self.classes) - 1}, and {IGNORED} marks pixels to ignore."
            )
        return self.image_file(index), torch.from_numpy(labels)

    def image_file(self, index: int) -> ImageFile:
        return ImageFile(self._images[index], self._sizes[index])

    def file_name(self, index: int) -> str:
        return str(self._images[index])

    def size_of(self, index: int) -> tuple[int, int]:
        return self._sizes[index]


def _read_classes(file: Path) -> list[str]:
    if not file.is_file():
        raise UserError(
            f"There is no {file}. It names the classes, one a line, from the label 0. --data is its folder."
        )
    names = [line.strip() for line in file.read_text(encoding="utf-8-sig").rstrip().splitlines()]
    if not 0 < len(names) <= IGNORED or not all(names) or len(set(names)) < len(names):
        raise UserError(f"{file} has to hold from 1 to {IGNORED} different names, one a line, with no empty lines.")
    return names


def _check_pair(image_file: Path, mask_file: Path) -> tuple[int, int]:
    """Checks a mask against its image by their headers, and returns its (height, width)."""
    if not mask_file.is_file():
        raise UserError(f"{image_file} has no mask: there is no {mask_file}.")
    with Image.open(image_file) as image, Image.open(mask_file) as mask:
        if mask.mode not in ("P", "L", "1"):
            raise UserError(
                f"{mask_file} is in the mode {mask.mode}, so its pixels are colours and not labels. Save it as a "
                "palette or 8-bit grey PNG whose values are the line numbers of classes.txt, from 0."
            )
        is_turned = mask.size == image.size[::-1] and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if mask.size != image.size and not is_turned:
            raise UserError(
                f"{mask_file} is {mask.width}x{mask.height} pixels, but its image is {image.width}x{image.height}."
            )
        return mask.height, mask.width
