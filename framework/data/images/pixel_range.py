"""How a run brings its images to 8 bits, and measuring the range of its deep ones."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from PIL import Image

from framework.annotations.image_files import read_image
from framework.annotations.index import Index
from framework.annotations.tones import Tones, measure_range
from framework.config.node import Config
from framework.config.open_keys import FOUND, RESUMED, is_open
from framework.errors import UserError

_MEASURED = 256  # images of each dataset, evenly spaced


def tones_of(cfg: Config) -> Tones:
    bounds = tuple(cfg.INPUT.PIXEL_RANGE or ())
    if bounds and not (len(bounds) == 2 and bounds[0] < bounds[1]):
        raise UserError(f"{cfg.INPUT.where('PIXEL_RANGE')} is a lowest and a highest value, as in [0, 4095].")
    return Tones(bounds, cfg.INPUT.TRANSPARENCY != "drop")


def settle_range(cfg: Config, training: Sequence[Index]) -> str | None:
    """Sets INPUT.PIXEL_RANGE from the training images, in place, if it is open. Returns a line that says so."""
    if not is_open(cfg, "INPUT.PIXEL_RANGE") or cfg.INPUT.file_of("PIXEL_RANGE") == RESUMED:
        return None
    cfg.INPUT.settle("PIXEL_RANGE", bounds := measure_range(_deep_images(training)), FOUND)
    if bounds is None:
        return None
    return (
        f"{sum(len(index.deep) for index in training):,} training images have more than 8 bits a channel. Their values "
        f"from {bounds[0]:g} to {bounds[1]:g} become 0 to 255. INPUT.PIXEL_RANGE sets another range."
    )


def _deep_images(indexes: Sequence[Index]) -> Iterator[Image.Image]:
    for index in indexes:
        for position in index.deep[:: len(index.deep) // _MEASURED + 1].tolist():
            with suppress(UserError):  # it is named when it is loaded
                yield read_image(index.path(position), index.size(position))
