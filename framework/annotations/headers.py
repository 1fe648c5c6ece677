"""Checks every image by reading its header, without decoding it."""

import io
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagesize
import numpy as np

from framework.annotations import limits
from framework.annotations.findings import Findings
from framework.annotations.folder import DataFolder
from framework.annotations.image_files import DamagedImage, is_deep, opened, shown_size
from framework.annotations.index import Index
from framework.annotations.packs import Member
from framework.errors import UserError
from framework.runtime.log import progress_bar

_SIGNATURE_BYTES, _HEADER_BYTES = 4096, 1 << 16
_MAYBE_DEEP = (b"II", b"MM", b"P2", b"P5", b"Pf")  # TIFF, and the grey kinds of Netpbm


def check_headers(index: Index, missing: set[int], data: DataFolder, findings: Findings) -> Index:
    """Returns the index with its `signatures`, `damaged` and `deep` filled in.

    If the index has objects, sizes that were not recorded are filled in too. Positions in `missing` are skipped.
    """
    sizes, signatures, damaged, measured = index.sizes.copy(), np.zeros(len(index), np.uint64), [], 0
    folder, deep = os.path.join(index.folder or "", ""), []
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
                if needs_size:
                    sizes[position], measured = size, measured + 1
            except DamagedImage:
                damaged.append(position)
            except UserError as error:
                findings.error(str(error))
    if measured > 0 and index.sizes.any():
        findings.note(f"{index.source}: {measured} images have no recorded size, so it was read from their files.")
    index = replace(index, damaged=np.array(damaged, dtype=np.int64), deep=np.array(deep, dtype=np.int64))
    return replace(index, sizes=sizes, signatures=signatures)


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
