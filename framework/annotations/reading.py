"""Reads one split: runs its reader, finds and checks the images, repairs the objects, and caches the index."""

import dataclasses
import hashlib
import inspect
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from framework.annotations import cache
from framework.annotations.boxes import box_polygon
from framework.annotations.builder import IndexBuilder, Wanted
from framework.annotations.findings import Findings
from framework.annotations.headers import check_headers
from framework.annotations.image_lookup import locate_images
from framework.annotations.index import Index, PackedBytes
from framework.annotations.layout import Layout
from framework.annotations.left_out import warn_of_unread_validation
from framework.annotations.masks import extent, pack_mask, rle_size, scaled_polygon
from framework.annotations.readers.tags import tag_separator
from framework.annotations.repairs import check_duplicates, detect_corner_boxes, repaired, warn_of_similar_classes
from framework.annotations.splits import matching_splits, role_of
from framework.runtime.garbage_collector import pause_gc

CROWD_OPTION = "the dataset the argument `crowd_as_instances: true`"

_FALLBACK_SIDE = 1000  # assumed for an unreadable image, so that its objects can still be counted


def read_split(layout: Layout, split: str, wanted: Wanted) -> tuple[Index | None, Findings]:
    """Returns a split's index and findings, from the cache if it is up to date. The index is None only after errors."""
    data, entry = layout.data, layout.entry
    data.stamps = dict(layout.stamps)
    if not entry.options["tracks_files"]:
        # The reader may open any file directly, and its author may forget to raise its version. So watch everything.
        for folder, listing in data.walk(data.root):
            for name in listing.others:
                with suppress(Exception):
                    data.watch(folder / name)
        with suppress(TypeError, OSError):
            data.watch(inspect.getfile(entry.target))
    path = data.file or data.root
    key = (entry.source, entry.options["version"], str(path), os.path.abspath(path), split, dataclasses.astuple(wanted))
    view = sorted(map(str, data.hidden)), data.uncorrected, layout.copies
    index, findings = cache.load_or_read(repr((key, view)), data, lambda: _read(layout, split, wanted))
    findings.repairs[:0] = layout.notes
    return index, findings


def _read(layout: Layout, split: str, wanted: Wanted) -> tuple[Index | None, Findings]:
    findings, index = Findings(), None
    builder = IndexBuilder(layout.splits[split], layout.data.root, wanted, findings)
    if others := layout.describe_others(split):
        findings.repair(others)
    if "val" not in map(role_of, layout.reader.splits) and role_of(split) != "test":
        warn_of_unread_validation(layout.data, findings)
    with findings.collecting(), pause_gc():
        # A reader may return a whole index, which is faster than filling the builder.
        index = layout.reader.read(split, builder) or builder.finish(layout.has_objects)
        missing: set[int] = set()
        if not index.packs:
            index, missing = locate_images(index, layout.data, split, wanted.images, findings)
        index = check_headers(index, missing, layout.data, findings)
        if index.shapes is not None:
            index = _scale_to_pixels(index) if builder.in_fractions else index
            if builder.may_be_corners:
                index = detect_corner_boxes(index, _training_had_corners(layout, split, wanted), findings)
            index = _with_box_contours(index) if wanted.contours else index
            index = repaired(index, wanted.crowd_as_instances, CROWD_OPTION, findings)
            index = check_duplicates(index, layout.entry.options["keeps_duplicates"], findings)
        elif not layout.has_objects and (separator := tag_separator(list(index.categories.values()), "label")):
            findings.repair(
                f"{index.source}: its class names look like tags joined by {separator!r}, and each is one class."
            )
        warn_of_similar_classes(index, findings)
        index = replace(index, digest=_digest(index), rereadings=list(findings.rereadings.items()))
    return index, findings


def _training_had_corners(layout: Layout, split: str, wanted: Wanted) -> bool:
    """Returns whether the training split stored corners. A small split may fit both forms, so it follows that."""
    training = next(iter(matching_splits(layout.splits, "train")), split)
    stamps, index = layout.data.stamps, None if training == split else read_split(layout, training, wanted)[0]
    layout.data.stamps |= stamps
    return bool(index and index.had_corners)


def _scale_to_pixels(index: Index) -> Index:
    """Scales coordinates from fractions of each image's size to pixels."""
    shapes = index.shapes
    assert shapes is not None
    scales = np.where(index.sizes > 0, index.sizes, _FALLBACK_SIDE)[index.owners(), ::-1].astype(np.float64)
    masks, points = shapes.masks, shapes.keypoints
    if masks is not None:
        masks = PackedBytes(scaled_polygon(masks[row], scale) for row, scale in enumerate(scales))
    if points is not None:
        points = np.concatenate([points[..., :2] * scales[:, None], points[..., 2:]], -1)
    return replace(
        index, shapes=replace(shapes, boxes=shapes.boxes * np.tile(scales, 2), masks=masks, keypoints=points)
    )


def _with_box_contours(index: Index) -> Index:
    """Gives each object that has no mask, or an RLE of no pixels, the corners of its box as one."""
    shapes = index.shapes
    assert shapes is not None
    given = (shapes.masks[row] if shapes.masks else b"" for row in range(len(shapes.boxes)))
    masks = PackedBytes(
        mask if mask and (not rle_size(mask) or extent(mask)[1]) else pack_mask([box_polygon(box)])[0]
        for mask, box in zip(given, shapes.boxes.tolist(), strict=True)
    )
    return replace(index, shapes=replace(shapes, masks=masks))


def _digest(index: Index) -> str:
    digest = hashlib.sha256(index.files.buffer)
    parts: list[Any] = [index.sizes, index.starts, index.category_ids]
    if shapes := index.shapes:
        parts += [shapes.boxes, shapes.crowd, shapes.difficult]
        if shapes.keypoints is not None:
            parts.append(shapes.keypoints)
        if table := shapes.fields:
            parts += [table.cells, table.texts.starts]
            digest.update(table.texts.buffer)
        # Masks can be hundreds of megabytes, and a CRC is several times faster than SHA-256.
        digest.update(b"" if shapes.masks is None else zlib.crc32(shapes.masks.buffer).to_bytes(4))
    for values in parts:
        digest.update(values.tobytes())
    digest.update(ascii(sorted(index.categories.items())).encode())
    return digest.hexdigest()
