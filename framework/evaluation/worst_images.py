"""Keeping the worst images of a pass, pixels and all, so that a report needs neither the dataset nor its plugin."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from framework.annotations.image_files import read_image
from framework.annotations.tones import Tones
from framework.data.datasets.joined import Dataset
from framework.data.images.convert import as_tensor
from framework.evaluation.worst_file import WORST_FORMAT, WORST_IMAGES, WorstImages, write_worst
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state
from framework.tasks.detection.mistakes import ClassifierMistakes, DetectorMistakes

_CLASSIFIED_SIDE, _DETECTED_SIDE = 256, 560  # a picture's longer side, at most
_LOSSLESS_SIDE = 64  # a picture this small is shown enlarged, where JPEG's blocks would hide it


class WorstKeeper:
    """For one pass over `dataset`, on rank 0."""

    def __init__(self, dataset: Dataset, detects: bool, prefix: str, folder: Path, tones: Tones) -> None:
        self._dataset, self._prefix, self._folder, self._tones = dataset, prefix, folder, tones
        self._mistakes = DetectorMistakes(dataset.classes) if detects else ClassifierMistakes(dataset.classes)
        self._side = _DETECTED_SIDE if detects else _CLASSIFIED_SIDE

    def add(self, positions: list[int], predictions: Any, targets: Any) -> None:
        self._mistakes.add(positions, predictions, targets)

    def write(self) -> None:
        """Pictures for a report are not worth a run, so no failure to read or write them ends it."""
        images = self._mistakes.worst()
        with preserve_random_state():
            for position, image in images.items():
                image.name = self._dataset.describe(position)
                with suppress(Exception):  # the report says that the picture is missing
                    image.size, image.picture = self._picture(position)
        worst = WorstImages(WORST_FORMAT, self._prefix, self._identity(), self._mistakes.threshold, [*images.values()])
        try:
            write_worst(self._folder, worst)
        except OSError as error:
            logger.warning(f"{self._folder / WORST_IMAGES} cannot be written: {error.strerror}.")

    def _picture(self, position: int) -> tuple[tuple[int, int], bytes]:
        source = self._dataset.file(position)
        image = _viewable(read_image(*source) if source else self._dataset[position][0], self._tones)
        scale, content = min(1, self._side / max(image.size)), io.BytesIO()
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        small = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
        small.save(content, "PNG" if max(size) <= _LOSSLESS_SIDE else "JPEG", quality=85)
        return (image.height, image.width), content.getvalue()

    def _identity(self) -> str:
        """By the files' names where there are any: the fingerprint also depends on whether masks were read."""
        names = [index.files.buffer for index in self._dataset.indexes]
        return hashlib.sha256(b"".join(names)).hexdigest() if names else self._dataset.fingerprint


def _viewable(image: Any, tones: Tones) -> Image.Image:
    """Floats are stretched over their range. Of other than three channels, the first one or three are shown."""
    if not isinstance(image, Image.Image):
        pixels = as_tensor(image, 0, tones).permute(1, 2, 0)
        values = (pixels.float() if pixels.is_floating_point() else pixels).numpy()
        if values.dtype != np.uint8:
            values = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
        image = Image.fromarray(values[..., :3] if values.shape[2] > 2 else values[..., 0])
    return tones.convert(image, "RGB")
