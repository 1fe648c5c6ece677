"""Reading a COCO annotation file into the index."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from framework.annotations import coco_fields as fields
from framework.annotations.coco_fields import Record
from framework.annotations.coco_shapes import ShapeReader
from framework.annotations.image_files import find_images
from framework.annotations.index import ImageId, Index, pack_ids, pack_names, starts_of
from framework.errors import UserError, some_of
from framework.log import logger

T = TypeVar("T")


def read_coco(file: Path, image_folder: Path | None, shapes: ShapeReader | None = None) -> Index:
    """Without `shapes`, only the objects' categories are read. With it, the file may have no annotations."""
    document = fields.read_json(file, shapes.on_parsed if shapes else _without_mask)
    try:
        return _index(document, file, image_folder, shapes)
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None


def _without_mask(record: Record) -> Record:
    # Polygons are most of the file. Dropping each as it is parsed keeps gigabytes out of memory.
    record.pop("segmentation", None)
    return record


def _index(document: Any, file: Path, image_folder: Path | None, shapes: ShapeReader | None) -> Index:
    ids, names, sizes = zip(*_each(document, "images", lambda record: _image(record, image_folder)), strict=True)
    positions = _positions(ids)
    categories = _categories(_each(document, "categories", _category))
    if shapes:
        shapes.start(document)

    def read_object(record: Record) -> tuple[int, int]:
        category_id = fields.whole(fields.field(record, "category_id"), "category_id")
        if category_id not in categories:
            raise ValueError(
                f"has category_id {category_id}, which the file does not define. "
                f"Its ids are {some_of(sorted(categories), 20)}."
            )
        if shapes:
            shapes.read(record)
        return positions.get(str(fields.image_id(record, "image_id")), -1), category_id

    objects = [] if shapes and not document.get("annotations") else _each(document, "annotations", read_object)
    owners, category_ids = np.array(objects, dtype=np.int64).reshape(-1, 2).T
    orphans = int((owners < 0).sum())
    if objects and orphans == len(objects):
        raise ValueError(
            "no annotation belongs to a listed image: the first has image_id "
            f"{document['annotations'][0]['image_id']!r}, and the images' ids are {some_of(positions)}."
        )
    if orphans:
        logger.warning(f"{file}: {orphans} annotations belong to images that it does not list, and were left out.")
    rows = np.argsort(owners, kind="stable")[orphans:]
    return Index(
        source=file,
        folder=image_folder,
        files=pack_names(find_images(list(names), image_folder, file) if image_folder else names),
        image_ids=pack_ids(ids),
        sizes=np.array(sizes, dtype=np.int32),
        starts=starts_of(owners[rows], len(names)),
        category_ids=category_ids[rows],
        categories=categories,
        headings=_headings(document["categories"], set(np.unique(category_ids).tolist())),
        shapes=shapes.finish(rows, file) if shapes else None,
    )


def _each(document: Any, name: str, read: Callable[[Record], T]) -> list[T]:
    records = document.get(name) if isinstance(document, dict) else None
    if not records or not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError(f"it has no list of `{name}`. A COCO instances file has images, annotations and categories.")
    values: list[T] = []
    try:
        values.extend(map(read, records))
    except ValueError as error:
        raise ValueError(f"{name}[{len(values)}] {error}") from None
    return values


def _image(record: Record, folder: Path | None) -> tuple[ImageId, str, list[int]]:
    size = [fields.whole(record.get(side) or 0, side, 2**31) for side in ("height", "width")]
    image_id = fields.image_id(record, "id")
    name = fields.field(record, "file_name") if folder else record.get("file_name", f"image {image_id}")
    return image_id, str(name), size


def _positions(ids: Sequence[ImageId]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, image_id in enumerate(ids):
        if positions.setdefault(str(image_id), position) != position:
            raise ValueError(f"images[{position}] repeats the image id {image_id}. Give each image its own.")
    return positions


def _category(record: Record) -> tuple[int, str]:
    return fields.whole(fields.field(record, "id"), "id"), fields.class_name(fields.field(record, "name"))


def _categories(listed: list[tuple[int, str]]) -> dict[int, str]:
    categories: dict[int, str] = {}
    for category_id, name in listed:
        if categories.setdefault(category_id, name) != name:
            raise ValueError(f"the category id {category_id} is both {categories[category_id]!r} and {name!r}.")
    return categories


def _headings(records: list[Record], used: set[int]) -> frozenset[int]:
    """Roboflow declares the project's name as a category, and as the supercategory of all the others."""
    parents = {_category(record)[0]: fields.class_name(record.get("supercategory")) for record in records}
    return frozenset(
        category_id
        for category_id, name in map(_category, records)
        if category_id not in used
        and len(parents) > 1
        and all(parent == name for other, parent in parents.items() if other != category_id)
    )
