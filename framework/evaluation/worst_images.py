"""Keeping the worst images of a pass, pixels and all, so that a report needs neither the dataset nor its plugin."""

import hashlib
import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from framework.annotations.rasters import Raster
from framework.annotations.tones import Tones, picture_of
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import as_tensor
from framework.evaluation.worst_file import WORST_FORMAT, WORST_IMAGES, WorstImage, WorstImages, write_worst
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state

_LOSSLESS_SIDE = 64  # a picture this small is shown enlarged, where JPEG's blocks would hide it


@dataclass(frozen=True)
class WorstImageWriter:
    """Writes a test set's worst_images.json into `folder`."""

    dataset: Dataset
    prefix: str
    folder: Path
    tones: Tones

    def write(self, mistakes: Any) -> None:
        """Takes what the task's `rank_mistakes` gave, after a pass. A failure to read or write ends no run."""
        images = {index: msgspec.convert({"name": "", **each}, WorstImage) for index, each in mistakes.worst().items()}
        with preserve_random_state():
            for position, image in images.items():
                image.name = self.dataset.describe(position)
                with suppress(Exception):  # the report says that the picture is missing
                    image.size, image.picture = self._picture(position, mistakes.picture_side)
        worst = WorstImages(WORST_FORMAT, self.prefix, self._identity(), mistakes.threshold, [*images.values()])
        try:
            write_worst(self.folder, worst)
        except OSError as error:
            logger.warning(f"{self.folder / WORST_IMAGES} cannot be written: {error.strerror}.")

    def _picture(self, position: int, side: int) -> tuple[tuple[int, int], bytes]:
        image = _viewable(self.dataset[position][0], self.tones)
        scale, content = min(1, side / max(image.size)), io.BytesIO()
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        small = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
        small.save(content, "PNG" if max(size) <= _LOSSLESS_SIDE else "JPEG", quality=85)
        return (image.height, image.width), content.getvalue()

    def _identity(self) -> str:
        """Hashes the files' names if there are any: the fingerprint also depends on whether masks were read."""
        names = [index.files.buffer for index in self.dataset.indexes]
        return hashlib.sha256(b"".join(names)).hexdigest() if names else self.dataset.fingerprint


def _viewable(image: Any, tones: Tones) -> Image.Image:
    """Returns an RGB image. Floats are stretched over their range, and channels after the third are left out."""
    image = image[0] if isinstance(image, tuple) else image
    if not isinstance(image, Image.Image | Raster):
        pixels = as_tensor(image, 0, tones).permute(1, 2, 0)
        values = (pixels.float() if pixels.is_floating_point() else pixels).numpy()
        if values.dtype != np.uint8:
            values = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
        return picture_of(values)
    return tones.convert(image, "RGB")
