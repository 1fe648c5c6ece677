"""Finding a dataset's image cache, and building it if it is missing or out of date."""

import hashlib
import itertools
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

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
from framework.data.images.image_file import ImageFile
from framework.data.images.listing import Files, list_files
from framework.data.loader.packing import unpack_targets
from framework.data.loader.workers import Workers
from framework.data.mapper import Mapper
from framework.data.sampler import BatchPlan, evaluation_plans
from framework.data.shortcuts import offers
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


_REMEDY = f"Name a folder on another disk in {CACHE_VARIABLE}, or set DATALOADER.CACHE false."


def find_cache(dataset: Dataset, mapper: Mapper, purpose: str, is_required: bool, may_fork: bool) -> ImageCache | None:
    """Returns the cache of a dataset's image files, or None if it has none.

    Unless it `is_required`, it is used only if it takes under a quarter of the free disk, and can be written.
    """
    listed, is_whole = list_files(dataset, mapper, may_fork)
    for part, own in zip(dataset.parts, listed, strict=True):
        if is_required and not any(own) and not offers(part.samples, "get_batch", "__getitem__"):
            logger.warning(f"DATALOADER.CACHE leaves out the dataset {part.name!r}, which loads its images itself.")
    files, decoder = list(itertools.chain(*listed)), mapper.decoder if is_whole else mapper.shrinking_decoder
    if not any(files):
        return None
    identity = image_cache.FORMAT, [part.origin for part in dataset.parts], decoder.describe()
    source = _Source(files, decoder, cache_file("images", identity, ".pixels"), purpose)
    return _open_or_build(source, may_fork) if is_required else _open_if_it_fits(source, may_fork)


@dataclass(frozen=True)
class _Source:
    """What a cache is made from, and its `file`. Called with a plan, it decodes those images for a worker."""

    images: Files
    decoder: Decoder
    file: Path
    purpose: str

    def __call__(self, plan: BatchPlan) -> Batch:
        """Returns each image, (H, W, C), among a batch's targets: those travel in one buffer whatever their sizes."""
        return Batch(None, [self._decode(self.images[index]) for index in plan.indices], plan.size)

    def _decode(self, image: ImageFile | None) -> torch.Tensor:
        with suppress(UserError):
            if image:
                return self.decoder(image).permute(1, 2, 0)
        return torch.empty(0, 0, 0, dtype=torch.uint8)

    def count_bytes(self, images: Files) -> int:
        """Returns how much these take decoded. Of a decoder that transforms them, it is an estimate."""
        if [each.options["sets_scale"] for each in self.decoder.fixed] == [True]:
            first = next((image for image in images if image and self._decode(image).numel()), None)
            share = self._decode(first).numel() / self._bytes_of(first) if first else 0
            return round(share * sum(map(self._bytes_of, filter(None, images))))
        if self.decoder.fixed:
            decoded = filter(None, (self._decode(image).numel() for image in filter(None, images)))
            return next(decoded, 0) * sum(map(bool, images))
        return sum(map(self._bytes_of, filter(None, images)))

    def _bytes_of(self, file: ImageFile) -> int:
        size, reduction = file.recorded_size, 1
        if size is None or self.decoder.first:
            try:
                with opened(file.path) as image:
                    size = shown_size(image, size, file.path)
                    reduction = self.decoder.reduction(size) if image.format in ("JPEG", "MPO") else 1
            except UserError:
                return 0
        return self.decoder.channels * math.prod(-(-side // reduction) for side in size)


def _open_if_it_fits(source: _Source, may_fork: bool) -> ImageCache | None:
    file, sampled = source.file, source.images[:: -(-len(source.images) // _SAMPLED)]
    needed = source.count_bytes(sampled) * len(source.images) / len(sampled)
    free = shutil.disk_usage(next(filter(os.path.exists, file.absolute().parents))).free
    size, is_off = f"{needed / 2**30:,.2f} GiB", f"The image cache is off for {source.purpose}"
    # One that is there already, or that another process is building, has had its room.
    if needed >= _DEFAULT_SHARE * free and not any(map(os.path.exists, (file, partial_path(file)))):
        logger.info(
            f"{is_off}: its {size} are over a quarter of the {free / 2**30:,.1f} GiB that are free in {file.parent}. "
            f"Set DATALOADER.CACHE true, or name a folder on a larger disk in {CACHE_VARIABLE}."
        )
        return None
    try:
        cache = _open_or_build(source, may_fork)
    except UserError as error:
        logger.info(f"{is_off}. {error}")
        return None
    logger.info(
        f"The image cache is on for {source.purpose}: {size} in {file.parent}. DATALOADER.CACHE false turns it off."
    )
    return cache


def _open_or_build(source: _Source, may_fork: bool) -> ImageCache:
    """Returns the cache. One process builds it, on all the host's cores if it may fork, while the others wait."""
    file, digest = source.file, _digest(source.images)
    keys = np.fromiter(map(image_cache.key_of, source.images), np.int64)
    with suppress(OSError, ValueError):
        return ImageCache(file, digest, keys, source.decoder)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _turn_to_build(file, len(keys)):
            with suppress(FileNotFoundError, ValueError):
                return ImageCache(file, digest, keys, source.decoder)
            _build(source, digest, may_fork)
            return ImageCache(file, digest, keys, source.decoder)
    except OSError as error:
        raise UserError(f"DATALOADER.CACHE: {file.parent}: {error.strerror}. {_REMEDY}") from None


def _digest(files: Files) -> bytes:
    """Hashes all that the pixels depend on. A file's ctime gives away a copy that kept its size and its mtime."""
    digest = hashlib.sha256(ascii((PIL.__version__, torch.__version__, torchvision.__version__)).encode())
    for file in files:
        facts: object = image_cache.key_of(file)
        if file and not isinstance(file.path, Member):
            with suppress(OSError):
                status = os.stat(file.path)
                facts = (
                    os.path.abspath(file.path),
                    file.recorded_size,
                    status.st_size,
                    status.st_mtime_ns,
                    status.st_ctime_ns,
                )
        digest.update(ascii(facts).encode())
    return digest.digest()


@contextmanager
def _turn_to_build(file: Path, images: int) -> Iterator[None]:
    """Holds the lock. A process that waits shows the builder's progress, since that may be a rank that prints none."""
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


def _build(source: _Source, digest: bytes, may_fork: bool) -> None:
    file, images, purpose = source.file, len(source.images), source.purpose
    # First, to make room. A run that has the old one mapped keeps it.
    for old in (file, partial_path(file)):
        old.unlink(missing_ok=True)
    drop_unused(file.parent)
    needed, free = source.count_bytes(source.images), shutil.disk_usage(file.parent).free
    if needed + _SPARE_BYTES > free:
        raise UserError(
            f"DATALOADER.CACHE: the images of {purpose} take {needed / 2**30:,.1f} GiB, and 1 more is to stay "
            f"free, but {file.parent} has {free / 2**30:,.1f} GiB. {_REMEDY}"
        )
    logger.info(f"Decoding the {images:,} images of {purpose} into {file}, once: {needed / 2**20:,.0f} MiB.")
    plans = evaluation_plans([()] * images, max(1, _PIECE_BYTES * images // max(needed, _PIECE_BYTES)), 0)
    workers = Workers(source, min(usable_cores(), len(plans)) if may_fork else 0)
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
