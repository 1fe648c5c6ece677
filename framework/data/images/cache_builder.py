"""Finding a dataset's image cache, and building it if it is missing or out of date."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from filelock import FileLock, Timeout

from framework.annotations.cache import CACHE_VARIABLE, cache_file, drop_unused
from framework.annotations.image_files import opened, shown_size
from framework.annotations.packs import Member
from framework.data.datasets.joined import Dataset
from framework.data.images import cache as image_cache
from framework.data.images.cache import ImageCache
from framework.data.images.decoder import Decoder
from framework.data.loader.packing import unpack_targets
from framework.data.loader.workers import Workers
from framework.data.sampler import BatchPlan, evaluation_plans
from framework.distributed.cores import usable_cores
from framework.errors import UserError
from framework.io.files import atomic_write, partial_path
from framework.runtime.log import logger, progress_bar
from framework.structures import Batch

_LABEL = "Caching images"
_SPARE_BYTES = 2**30  # left free, for checkpoints
_PIECE_BYTES = 2**22  # about what a worker hands over at a time
_DEFAULT_SHARE = 0.25  # of the free disk, which a cache may take without being asked for
_SAMPLED = 1000  # images, from which its size is estimated
_POLL_SECONDS = 0.2


def cache_if_it_fits(dataset: Dataset, decoder: Decoder, purpose: str, may_fork: bool) -> ImageCache | None:
    """Returns the cache if it takes under a quarter of the free disk and can be written, and logs the outcome."""
    file, sampled = _file_of(dataset, decoder), range(0, len(dataset), -(-len(dataset) // _SAMPLED))
    needed = sum(_bytes_of(dataset, index, decoder) for index in sampled) * len(dataset) / len(sampled)
    free = shutil.disk_usage(next(filter(os.path.exists, file.absolute().parents))).free
    size, is_off = f"{needed / 2**30:,.2f} GiB", f"The image cache is off for {purpose}"
    # One that is there already, or that another process is building, has had its room.
    if needed >= _DEFAULT_SHARE * free and not any(map(os.path.exists, (file, partial_path(file)))):
        logger.info(
            f"{is_off}: its {size} are over a quarter of the {free / 2**30:,.1f} GiB that are free in {file.parent}. "
            f"Set DATALOADER.CACHE true, or name a folder on a larger disk in {CACHE_VARIABLE}."
        )
        return None
    try:
        cache = cache_of(dataset, decoder, purpose, may_fork)
    except UserError as error:
        logger.info(f"{is_off}. {error}")
        return None
    logger.info(f"The image cache is on for {purpose}: {size} in {file.parent}. DATALOADER.CACHE false turns it off.")
    return cache


def cache_of(dataset: Dataset, decoder: Decoder, purpose: str, may_fork: bool) -> ImageCache:
    """One process builds it, on all the host's cores if it may fork, while the others wait."""
    file, digest = _file_of(dataset, decoder), _digest(dataset)
    with suppress(OSError, ValueError):
        return ImageCache(file, digest, len(dataset))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _turn_to_build(file, len(dataset)):
            with suppress(FileNotFoundError, ValueError):
                return ImageCache(file, digest, len(dataset))
            _build(file, digest, dataset, decoder, purpose, may_fork)
            return ImageCache(file, digest, len(dataset))
    except OSError as error:
        raise UserError(f"DATALOADER.CACHE: {file.parent}: {error.strerror}. {_REMEDY}") from None


_REMEDY = f"Name a folder on another disk in {CACHE_VARIABLE}, or set DATALOADER.CACHE false."


def _file_of(dataset: Dataset, decoder: Decoder) -> Path:
    origins = [getattr(part.samples, "origin", part.name) for part in dataset.parts]
    return cache_file("images", (image_cache.FORMAT, origins, decoder.describe()), ".pixels")


def _digest(dataset: Dataset) -> bytes:
    """Of all that the pixels depend on. A file's ctime gives away a copy that kept its size and its mtime."""
    digest = hashlib.sha256(ascii((PIL.__version__, torch.__version__, torchvision.__version__)).encode())
    for index in range(len(dataset)):
        source, stamp = dataset.file(index), None
        if source and isinstance(source[0], Member):
            digest.update(ascii((source[0].content_hash, source[1])).encode())
            continue
        path: Any = source and source[0]
        with suppress(OSError):
            stamp = source and ((status := os.stat(path)).st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(ascii((source and (os.path.abspath(path), source[1]), stamp)).encode())
    return digest.digest()


@contextmanager
def _turn_to_build(file: Path, images: int) -> Iterator[None]:
    """A process that waits shows the builder's progress, since the builder may be a rank that prints nothing."""
    lock = FileLock(file.with_suffix(".lock"))
    with progress_bar(_LABEL, images, unit="image") as bar:
        while not lock.is_locked:
            with suppress(Timeout):
                lock.acquire(_POLL_SECONDS)
            with suppress(OSError, ValueError), partial_path(file).open("rb") as partial:
                shapes = image_cache.read_shapes(partial.read(image_cache.pixels_start(images)), images)
                bar.update(np.count_nonzero(shapes[:, 0]) - bar.n)
    try:
        yield
    finally:
        lock.release()


def _build(file: Path, digest: bytes, dataset: Dataset, decoder: Decoder, purpose: str, may_fork: bool) -> None:
    images = len(dataset)
    # First, to make room. A run that has the old one mapped keeps it.
    for old in (file, partial_path(file)):
        old.unlink(missing_ok=True)
    drop_unused(file.parent)
    needed, free = (
        sum(_bytes_of(dataset, index, decoder) for index in range(images)),
        shutil.disk_usage(file.parent).free,
    )
    if needed + _SPARE_BYTES > free:
        raise UserError(
            f"DATALOADER.CACHE: the images of {purpose} take {needed / 2**30:,.1f} GiB, and 1 more is to stay "
            f"free, but {file.parent} has {free / 2**30:,.1f} GiB. {_REMEDY}"
        )
    logger.info(f"Decoding the {images:,} images of {purpose} into {file}, once: {needed / 2**20:,.0f} MiB.")
    plans = evaluation_plans([()] * images, max(1, _PIECE_BYTES * images // max(needed, _PIECE_BYTES)), 0)
    workers = Workers(_Piece(dataset, decoder), min(usable_cores(), len(plans)) if may_fork else 0)
    with (
        closing(workers),
        atomic_write(file) as partial,
        partial.open("wb") as output,
        progress_bar(_LABEL, images, unit="image") as bar,
    ):
        output.write(digest.ljust(image_cache.pixels_start(images), b"\0"))
        for plan, (_, pieces) in zip(plans, map(unpack_targets, workers.load(plans)), strict=True):
            output.seek(0, os.SEEK_END)
            output.writelines(each.numpy().data for each in pieces if each.numel())
            output.seek(image_cache.pixels_start(plan.first))
            output.write(np.array([each.shape for each in pieces], image_cache.SHAPE_TYPE).tobytes())
            bar.update(plan.size)


def _bytes_of(dataset: Dataset, index: int, decoder: Decoder) -> int:
    if (source := dataset.file(index)) is None:
        return 0
    if decoder.fixed_size:
        return decoder.channels * math.prod(decoder.fixed_size)
    path, size = source
    reduction = 1
    if size is None or decoder.shrinker:
        try:
            with opened(path) as image:
                size = shown_size(image, size, path)
                reduction = decoder.reduction(size) if image.format in ("JPEG", "MPO") else 1
        except UserError:
            return 0
    return decoder.channels * math.prod(-(-side // reduction) for side in size)


@dataclass(frozen=True)
class _Piece:
    """Some images, each (H, W, C), as a batch's targets: those travel in one buffer whatever their sizes."""

    dataset: Dataset
    decoder: Decoder

    def __call__(self, plan: BatchPlan) -> Batch:
        return Batch(None, list(map(self._pixels, plan.indices)), plan.size)

    def _pixels(self, index: int) -> torch.Tensor:
        with suppress(UserError):
            if source := self.dataset.file(index):
                return self.decoder(*source).permute(1, 2, 0)
        return torch.empty(0, 0, 0, dtype=torch.uint8)
