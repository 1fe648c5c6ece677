"""Checks every image by reading its header, without decoding it."""

import io
import os
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagesize
import numpy as np

from framework.annotations import limits
from framework.annotations.findings import Findings
from framework.annotations.folder import DataFolder
from framework.annotations.image_files import DamagedImage, Header, is_deep, opened, shown_size
from framework.annotations.index import Index
from framework.annotations.packs import Member
from framework.annotations.rasters import NPY_SIGNATURE, TIFF_SIGNATURES, RasterFile
from framework.errors import UserError, some_of
from framework.runtime.log import progress_bar

_SIGNATURE_BYTES, _HEADER_BYTES = 4096, 1 << 16
_MAYBE_DEEP = (*TIFF_SIGNATURES, NPY_SIGNATURE, b"P2", b"P5", b"Pf")  # the last are the grey kinds of Netpbm
_HAS_ALPHA = (
    "TIFFs tag a channel as alpha, so it is transparency and no band: {}. By default GDAL and tifffile tag a fourth "
    "band so. If it is one, set INPUT.TRANSPARENCY band."
)
_HAS_PAGES = "TIFFs have several pages in colour or in black and white, and only the first is read: {}."


def check_headers(index: Index, missing: set[int], data: DataFolder, findings: Findings) -> Index:
    """Returns the index with its `signatures`, `damaged`, `deep` and `bands` filled in.

    If the index has objects, sizes that were not recorded are filled in too. Positions in `missing` are skipped.
    """
    sizes, signatures, damaged, measured = index.sizes.copy(), np.zeros(len(index), np.uint64), [], 0
    folder, deep = os.path.join(index.folder or "", ""), []
    bands, partly_read = np.zeros(len(index), np.int16), defaultdict(list)
    with progress_bar("Checking images", len(index), unit="image") as bar:
        for position, (height, width) in enumerate(index.sizes.tolist()):
            bar.update()
            if position in missing:
                continue
            path = index.path(position) if index.packs else os.path.join(folder, index.name(position))
            recorded = (height, width) if height and width else None
            signatures[position], stored = _read_header(path)
            needs_size = recorded is None and index.shapes is not None
            if stored and not needs_size and recorded in (None, stored) and stored[0] * stored[1] <= limits.PIXELS:
                continue
            try:
                if not isinstance(path, Member):
                    data.watch(path)  # the index now depends on this file's content
                with opened(path) as image:
                    size = shown_size(image, recorded, path)
                    if is_deep(image):
                        deep.append(position)
                    bands[position] = image.bands if isinstance(image, RasterFile) else 0
                    if image.format == "TIFF" and (text := _describe_unread(image)):
                        partly_read[text].append(index.name(position))
                if needs_size:
                    sizes[position], measured = size, measured + 1
            except DamagedImage:
                damaged.append(position)
            except UserError as error:
                findings.error(str(error))
    if measured > 0 and index.sizes.any():
        findings.note(f"{index.source}: {measured} images have no recorded size, so it was read from their files.")
    for text, names in partly_read.items():
        findings.repair(f"{index.source}: {len(names)} {text.format(some_of(names, 3))}")
    index = replace(index, damaged=np.array(damaged, dtype=np.int64), deep=np.array(deep, dtype=np.int64))
    return replace(index, sizes=sizes, signatures=signatures, bands=bands)


def _describe_unread(tiff: Header) -> str | None:
    """Returns the warning for a TIFF with content that might be taken for bands, and that is not read as bands."""
    if isinstance(tiff, RasterFile):
        return None if tiff.alpha is None else _HAS_ALPHA
    return _HAS_PAGES if getattr(tiff, "is_animated", False) else _HAS_ALPHA if "A" in tiff.getbands()[-1] else None


def _read_header(path: str | Path | Member) -> tuple[int, tuple[int, int] | None]:
    """Returns a file's signature, and its stored (height, width) if it is an image of 8 bits a channel.

    Identical files have the same signature. This is several times faster than opening the file with Pillow.
    """
    signature = 0
    with suppress(Exception):
        source: Any
        if isinstance(path, Member):
            start = replace(path, length=min(path.length, _HEADER_BYTES)).read_bytes()
            signature, source = path.content_hash % 2**64, io.BytesIO(start)
        elif os.path.isfile(path):  # opening a FIFO would wait for ever
            with open(path, "rb") as file:
                start = file.read(_SIGNATURE_BYTES)
                signature = os.fstat(file.fileno()).st_size % 2**32 << 32 | zlib.crc32(start)
            # imagesize cannot mistake a bytes path for a URL, and is faster with a path than with an open file.
            source = os.fsencode(path)
        else:
            return signature, None
        width, height = imagesize.get(source, exif_rotation=False)
        is_deep_png = start.startswith(b"\x89PNG") and start[24] == 16
        if width > 0 and height > 0 and not (is_deep_png or start.startswith(_MAYBE_DEEP)):
            return signature, (height, width)
    return signature, None
