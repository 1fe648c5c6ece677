"""Reading a COCO annotation file into the index."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from framework.data.image_files import find_images
from framework.data.index import Index, PackedPaths
from framework.errors import UserError, some_of
from framework.log import logger


def read_coco(file: Path, image_folder: Path) -> Index:
    document = _parse(file)
    try:
        names, sizes, positions = _images(_records(document, "images"))
        categories = _categories(_records(document, "categories"))
        annotations = _records(document, "annotations")
        owners, category_ids = _objects(annotations, positions, categories)
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None
    if orphans := len(annotations) - len(owners):
        logger.warning(f"{file}: {orphans} annotations belong to images that it does not list, and were left out.")
    return Index(
        folder=image_folder,
        files=PackedPaths(find_images(names, image_folder, file)),
        sizes=np.array(sizes, dtype=np.int32),
        starts=np.cumsum([0, *np.bincount(owners, minlength=len(names))], dtype=np.int64),
        category_ids=np.array(category_ids, dtype=np.int64)[np.argsort(owners, kind="stable")],
        categories=categories,
    )


def _parse(file: Path) -> Any:
    def without_mask(record: dict[str, Any]) -> dict[str, Any]:
        # Polygons are most of the file. Dropping each as it is parsed keeps gigabytes out of memory.
        record.pop("segmentation", None)
        return record

    try:
        return json.loads(file.read_bytes(), object_hook=without_mask)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text at byte {error.start}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def _records(document: Any, name: str) -> list[dict[str, Any]]:
    records = document.get(name) if isinstance(document, dict) else None
    if not records or not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError(f"it has no list of `{name}`. A COCO instances file has images, annotations and categories.")
    return records


def _field(record: dict[str, Any], name: str, where: str) -> Any:
    if record.get(name) is None or isinstance(record[name], list | dict):
        raise ValueError(f"{where} has no `{name}`.")
    return record[name]


def _whole(value: Any, name: str, where: str, limit: int) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1.0
    if not (number.is_integer() and 0 <= number < limit):
        raise ValueError(f"{where} has {name} {value!r}, which is not a whole number from 0 to {limit - 1:,}.")
    return int(number)


def _image_id(value: Any) -> str:
    """Ids are opaque, and matched by their text. A table tool turns 7 into 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _images(records: list[dict[str, Any]]) -> tuple[list[str], list[list[int]], dict[str, int]]:
    names, sizes, positions = [], [], {}
    for position, record in enumerate(records):
        where = f"images[{position}]"
        image_id = _image_id(_field(record, "id", where))
        if image_id in positions:
            raise ValueError(f"{where} repeats the image id {image_id}. Give each image its own.")
        positions[image_id] = position
        names.append(str(_field(record, "file_name", where)))
        sizes.append([_whole(record.get(side) or 0, side, where, 2**31) for side in ("height", "width")])
    return names, sizes, positions


def _categories(records: list[dict[str, Any]]) -> dict[int, str]:
    categories: dict[int, str] = {}
    for position, record in enumerate(records):
        where = f"categories[{position}]"
        category_id = _whole(_field(record, "id", where), "id", where, 2**53)
        name = str(_field(record, "name", where))
        if categories.setdefault(category_id, name) != name:
            raise ValueError(f"the category id {category_id} is both {categories[category_id]!r} and {name!r}.")
    return categories


def _objects(
    records: list[dict[str, Any]], positions: dict[str, int], categories: dict[int, str]
) -> tuple[list[int], list[int]]:
    owners, category_ids = [], []
    for position, record in enumerate(records):
        where = f"annotations[{position}]"
        category_id = _whole(_field(record, "category_id", where), "category_id", where, 2**53)
        if category_id not in categories:
            raise ValueError(
                f"{where} has category_id {category_id}, which the file does not define. "
                f"Its ids are {some_of(sorted(categories), 20)}."
            )
        owner = positions.get(_image_id(_field(record, "image_id", where)))
        if owner is not None:
            owners.append(owner)
            category_ids.append(category_id)
    if not owners:
        raise ValueError(
            f"no annotation belongs to a listed image: the first has image_id {records[0]['image_id']!r}, "
            f"and the images' ids are {some_of(positions)}."
        )
    return owners, category_ids
