"""How a run brings its images to 8 bits, and measuring the ranges of its deep images and of its bands."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.annotations.image_files import read_image
from framework.annotations.index import Index
from framework.annotations.tones import Tones, measure_range
from framework.config.node import Config
from framework.config.open_keys import FOUND, RESUMED, is_open
from framework.errors import UserError, some_of

_MEASURED = 256  # images of each dataset, evenly spaced


def tones_of(cfg: Config) -> Tones:
    bounds, bands = tuple(cfg.INPUT.PIXEL_RANGE or ()), tuple(map(tuple, cfg.INPUT.BAND_RANGES or ()))
    if bounds and not _is_range(bounds):
        raise UserError(f"{cfg.INPUT.where('PIXEL_RANGE')} is a lowest and a highest value, as in [0, 4095].")
    if not all(map(_is_range, bands)):
        raise UserError(
            f"{cfg.INPUT.where('BAND_RANGES')} has a lowest and a highest value for each band, as in [[0, 1], [5, 90]]."
        )
    alpha = cfg.INPUT.TRANSPARENCY or "grey"
    return Tones(bounds, alpha == "grey", bands, alpha == "band", reads_bands=cfg.INPUT.BAND_RANGES != [])


def settle_range(cfg: Config, training: Sequence[Index]) -> str | None:
    """Sets INPUT.BAND_RANGES and INPUT.PIXEL_RANGE from the training images, in place, where they are open.

    It returns a line that says so.
    """
    line = settle_bands(cfg, training)
    if cfg.INPUT.BAND_RANGES or not _is_unsettled(cfg, "PIXEL_RANGE"):
        return line
    images = _sample(training, (index.deep for index in training), tones_of(cfg).reads_bands)
    cfg.INPUT.settle("PIXEL_RANGE", bounds := measure_range(images), FOUND)
    if bounds is None:
        return None
    return (
        f"{sum(len(index.deep) for index in training):,} training images have more than 8 bits a channel. Their values "
        f"from {bounds[0]:g} to {bounds[1]:g} become 0 to 255. INPUT.PIXEL_RANGE sets another range."
    )


def settle_bands(cfg: Config, training: Sequence[Index]) -> str | None:
    """Sets INPUT.BAND_RANGES alone, as `settle_range` does."""
    if not _is_unsettled(cfg, "BAND_RANGES"):
        return None
    cfg.INPUT.settle("BAND_RANGES", None, FOUND)
    tones, banded = tones_of(cfg), [index for index in training if index.bands.any()]
    if not (banded or (training and tones.alpha_is_band)):
        return None
    _require_one_count(training)
    ranges = tones.measure_bands(_sample(training, (np.arange(len(index)) for index in training)))
    if not ranges:
        raise UserError(f"No image of {training[0].source} can be decoded. `visionrig check-data --decode` says why.")
    if tones.deep_range and not is_open(cfg, "INPUT.PIXEL_RANGE"):
        ranges = [list(tones.deep_range) for _ in ranges]
    cfg.INPUT.settle("BAND_RANGES", ranges, FOUND)
    shown = some_of((f"{low:g} to {high:g}" for low, high in ranges), 16)
    return (
        f"The training images have {len(ranges)} bands. These values of each become 0 to 255: {shown}. "
        "INPUT.BAND_RANGES sets other ranges."
    )


def require_fitting_bands(cfg: Config, indexes: Sequence[Index]) -> None:
    """Refuses images whose headers show that the model does not take their bands."""
    tones = tones_of(cfg)
    if tones.alpha_is_band or not tones.reads_bands:  # the index counts no alpha
        return
    count = len(tones.band_ranges) or (len(cfg.MODEL.PIXEL_MEAN) if tones.deep_range else 0)
    for index in indexes:
        if len(odd := np.flatnonzero((index.bands > 0) & (index.bands != count))):
            raise UserError(f"{index.path(int(odd[0]))} {tones.describe_mismatch(int(index.bands[odd[0]]))}")
        if count not in (0, 1, 3) and len(odd := _without_bands(index)):
            raise UserError(f"{index.path(int(odd[0]))} is a grey or colour image, but the model takes {count} bands.")


def _require_one_count(training: Sequence[Index]) -> None:
    """Refuses training images that differ in their number of bands. Colour images go with those of three."""
    examples: dict[int, object] = {}
    for index in training:
        counts, positions = np.unique(index.bands, return_index=True)
        examples |= {
            count: index.path(at) for count, at in zip(counts.tolist(), positions.tolist(), strict=True) if count
        }
        if len(plain := _without_bands(index)):
            examples[0] = index.path(int(plain[0]))
    if len(examples) > 1 and examples.keys() not in ({0, 1}, {0, 3}):
        found = [
            f"{path} {f'has {count}' if count else 'is grey or colour'}" for count, path in sorted(examples.items())
        ]
        raise UserError(
            f"The training images differ in their number of bands: {some_of(found)}. Give them all the same bands. "
            "To read only each TIFF's first page and its colours, set INPUT.BAND_RANGES []."
        )


def _without_bands(index: Index) -> NDArray[np.intp]:
    """Returns the positions of the grey and colour images. A missing file has no signature."""
    return np.setdiff1d(np.flatnonzero((index.bands == 0) & (index.signatures != 0)), index.damaged)


def _is_range(ends: Sequence[float]) -> bool:
    return len(ends) == 2 and ends[0] < ends[1]


def _is_unsettled(cfg: Config, name: str) -> bool:
    return is_open(cfg, f"INPUT.{name}") and cfg.INPUT.file_of(name) != RESUMED


def _sample(indexes: Sequence[Index], among: Iterable[NDArray[Any]], reads_bands: bool = True) -> Iterator[Any]:
    for index, positions in zip(indexes, among, strict=True):
        for position in positions[:: len(positions) // _MEASURED + 1].tolist():
            with suppress(UserError):  # it is named when it is loaded
                yield read_image(index.path(position), index.size(position), reads_bands=reads_bands)
