"""Reduces each image to a sketch, a few kilobytes by which its near copies are found. Sketches are cached."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from framework.annotations.cache import cache_file, drop_unused
from framework.annotations.content import Hashes
from framework.annotations.image_files import read_image
from framework.annotations.packs import Member
from framework.annotations.rasters import Raster
from framework.annotations.tones import Tones
from framework.distributed.cores import usable_cores
from framework.errors import UserError
from framework.io.files import atomic_write
from framework.runtime.log import progress_bar

SIDE = 48  # of the grey thumbnail that a sketch is made from
VECTOR_NORM = 127

_FORMAT = 1
_FREQUENCIES = 8
_FAINT = 2.0  # grey levels. Every edge that is much stronger counts the same
_CHUNK, _MOST_THREADS = 64, 8

_SKETCH = np.dtype(
    [
        ("hash", "<i8"),  # of the image's content
        ("outline", "i1", _FREQUENCIES**2),  # its coarse shape, which a pan hardly changes
        ("pattern", "i1", _FREQUENCIES**2),  # the layout of its edges, which an object that crosses it hardly changes
        ("texture", "i1", (SIDE, SIDE)),  # its fine structure, partly whitened so that no border or long edge dominates
        ("detail", "<f4"),  # about how many independent features that has: 30 in a digit, and over 100 in most photos
    ]
)

Sketches = NDArray[Any]


def sketch_images(hashes: Hashes, path_of: Callable[[int], Path | Member], name: object) -> Sketches:
    """Returns the sketch of each image. One process decodes those that the cache lacks, while the others wait.

    Args:
        hashes: of the images' content, in ascending order.
        path_of: returns an image's file, given its place in `hashes`.
        name: tells this set of images from others in the cache.
    """
    file = cache_file("sketches", (_FORMAT, name), ".npy")
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        known: Sketches = np.zeros(0, _SKETCH)
        with suppress(OSError, ValueError, EOFError, TypeError):
            known = np.asarray(np.load(file, mmap_mode="r")).astype(_SKETCH, casting="no", copy=False)
            os.utime(file)
        if np.array_equal(known["hash"], hashes):
            return known
        sketches, is_known = np.zeros(len(hashes), _SKETCH), np.isin(hashes, known["hash"])
        sketches[is_known] = known[np.searchsorted(known["hash"], hashes[is_known])]
        _fill(sketches, np.flatnonzero(~is_known), path_of)
        sketches["hash"] = hashes
        with suppress(OSError), atomic_write(file) as partial, partial.open("wb") as opened:
            np.save(opened, sketches)
            drop_unused(file.parent)
    return sketches


def _fill(sketches: Sketches, rows: NDArray[np.intp], path_of: Callable[[int], Path | Member]) -> None:
    def fill_chunk(chunk: NDArray[np.intp]) -> int:
        sketches[chunk] = _sketch(np.stack([_thumbnail(path_of(row)) for row in chunk.tolist()]))
        return len(chunk)

    threads = min(usable_cores(), _MOST_THREADS)
    size = min(_CHUNK, len(rows) // threads + 1)
    with ThreadPoolExecutor(threads) as pool, progress_bar("Finding near copies", len(rows), unit="image") as bar:
        for count in pool.map(fill_chunk, (rows[start : start + size] for start in range(0, len(rows), size))):
            bar.update(count)


def _thumbnail(path: Path | Member) -> NDArray[np.float32]:
    """Returns (SIDE, SIDE) grey levels. An image that cannot be read is blank, and so a copy of nothing."""
    try:
        image = read_image(path, reduction=lambda size: min(size) // SIDE)
        if isinstance(image, Raster):
            image = _mean_of_bands(image)
        is_deep = image.mode.startswith(("I", "F"))
        image = image.convert("F") if is_deep else Tones().convert(image, "L")
    except (UserError, ValueError):
        return np.zeros((SIDE, SIDE), np.float32)
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4), np.float32)
    if is_deep:
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
        return (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
    return pixels


def _mean_of_bands(raster: Raster) -> Image.Image:
    """Returns a grey image in which each band counts the same, whatever its range."""
    ranges = tuple(map(tuple, Tones().measure_bands([raster])))
    return Image.fromarray(Tones(band_ranges=ranges).pixels(raster, len(ranges)).mean(2, np.float32))


def _sketch(thumbnails: NDArray[np.float32]) -> Sketches:
    sketches = np.zeros(len(thumbnails), _SKETCH)
    thumbnails = thumbnails - thumbnails.mean((1, 2), keepdims=True)
    edges = _blur(thumbnails, 0.6) - _blur(thumbnails, 1.5)
    edges /= np.sqrt(edges**2 + _FAINT**2)
    sketches["outline"] = _cosine_vectors(thumbnails, first=0)
    sketches["pattern"] = _cosine_vectors(edges, first=_FREQUENCIES // 2)

    spectra = np.fft.rfft2(edges)
    magnitudes = np.abs(spectra)
    # The number of frequencies that share the power, times the share of the pixels that are on edges.
    powers = np.concatenate([magnitudes, magnitudes[..., 1:-1]], axis=2) ** 2  # with the half that rfft2 leaves out
    frequencies = powers.sum((1, 2)) ** 2 / ((powers**2).sum((1, 2)) + 1e-6)
    sketches["detail"] = frequencies * (edges**2).mean((1, 2))
    textures = np.fft.irfft2(spectra / np.sqrt(magnitudes + 1e-3))
    sketches["texture"] = np.rint(textures * 127 / (np.abs(textures).max((1, 2), keepdims=True) + 1e-6))
    return sketches


def _cosine_vectors(images: NDArray[np.float32], first: int) -> NDArray[np.float64]:
    """Returns a square of each image's cosine transform, from the frequency `first`, as a vector of VECTOR_NORM."""
    frequencies = np.arange(first, first + _FREQUENCIES)
    cosines = np.cos(np.pi / SIDE * np.outer(frequencies, np.arange(SIDE) + 0.5)).astype(np.float32)
    weights = np.sqrt(np.hypot.outer(frequencies, frequencies))  # the lowest would decide alone
    vectors = (cosines @ images @ cosines.T * weights).reshape(len(images), -1)
    return np.rint(vectors * VECTOR_NORM / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-3))


def _blur(thumbnails: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    kernel = np.exp(-0.5 * (np.subtract.outer(range(SIDE), range(SIDE)) / sigma) ** 2)
    kernel[kernel < 1e-6] = 0  # denormal numbers are slow
    kernel = (kernel / kernel.sum(1, keepdims=True)).astype(np.float32)
    return kernel @ thumbnails @ kernel.T
