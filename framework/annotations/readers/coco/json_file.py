"""Reads a COCO annotation file into an index."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from framework.annotations.class_names import distinct_names
from framework.annotations.findings import Findings
from framework.annotations.index import ImageId, Index, PackedBytes, pack_ids, pack_names, starts_of
from framework.annotations.object_fields import key_of
from framework.annotations.readers.coco import fields
from framework.annotations.readers.coco.fields import Record
from framework.annotations.readers.coco.shapes import ShapeReader
from framework.errors import UserError, some_of

T = TypeVar("T")

LVIS_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")


class _Annotation(TypedDict, total=False):
    image_id: Any
    category_id: Any
    bbox: Any
    bbox_mode: Any
    area: Any
    iscrowd: Any
    ignore: Any
    keypoints: Any
    attributes: Any
    # Left as text until it is wanted: as Python numbers, COCO's polygons take gigabytes.
    segmentation: msgspec.Raw


def _document_type(annotation: Any) -> Any:
    """Returns the type of a document whose annotations are of that type. The parser skips every other key."""
    keys = {"images": Any, "categories": Any, "annotations": list[annotation] | None}
    return TypedDict("Document", keys, total=False)  # type: ignore[operator]


def read_coco(file: Path, shapes: ShapeReader | None, findings: Findings, needs_files: bool = False) -> Index:
    """Reads a COCO file.

    Args:
        shapes: collects the objects' geometry, and allows a file with no annotations. With None, only classes are read.
        needs_files: every image record must name its file.
    """
    further = {key_of(name) for name in shapes.further.names} if shapes else set()
    keys = dict.fromkeys(further, Any) | _Annotation.__annotations__
    annotation = TypedDict("Annotation", keys, total=False)  # type: ignore[misc]
    document = fields.read_json(file, msgspec.json.Decoder(_document_type(annotation)).decode)
    try:
        return _build_index(_RecordLists(document, file, findings), shapes, needs_files)
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None


class _RecordLists:
    """A parsed COCO document, whose top-level lists are read record by record."""

    def __init__(self, document: Any, file: Path, findings: Findings) -> None:
        self.document, self.file, self.findings = document, file, findings

    def each(self, name: str, read: Callable[[Record], T]) -> list[T]:
        """Applies `read` to each record of the list `name`. A faulty record is reported as an error and left out."""
        records = self.document.get(name) if isinstance(self.document, dict) else None
        if not records or not isinstance(records, list) or set(map(type, records)) != {dict}:
            raise ValueError(
                f"it has no list of `{name}`. A COCO instances file has images, annotations and categories."
            )
        values: list[T] = []
        for place, record in enumerate(records):
            try:
                values.append(read(record))
            except ValueError as error:
                self.findings.error(f"{self.file}: {name}[{place}] {error}")
        if not values:
            raise ValueError(f"none of its `{name}` can be read.")
        return values


def _build_index(lists: _RecordLists, shapes: ShapeReader | None, needs_files: bool) -> Index:
    document, file = lists.document, lists.file
    ids, names, sizes = zip(*lists.each("images", lambda record: _image(record, needs_files)), strict=True)
    positions = _positions(ids)
    declared = lists.each("categories", _category)
    categories = _categories(declared)
    if shapes:
        shapes.start(document)

    def read_object(record: Record) -> tuple[int, int]:
        category_id = fields.whole(fields.field(record, "category_id"), "category_id")
        if category_id not in categories:
            raise ValueError(f"has category_id {category_id}, which the file does not define. Its ids are {known_ids}.")
        owner = positions.get(str(fields.image_id(record, "image_id")), -1)
        if shapes:
            shapes.read(record)
        return owner, category_id

    known_ids = some_of(sorted(categories), 20)
    objects = _read_objects_fast(document.get("annotations"), ids, categories, shapes)
    if objects is None:
        pairs = [] if shapes and not document.get("annotations") else lists.each("annotations", read_object)
        objects = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    owners, category_ids = objects
    orphans = int((owners < 0).sum())
    if len(owners) and orphans == len(owners):
        raise ValueError(
            "no annotation belongs to a listed image: the first has image_id "
            f"{document['annotations'][0].get('image_id')!r}, and the images' ids are {some_of(positions)}."
        )
    if orphans:
        lists.findings.repair(
            f"{file}: {orphans} annotations belong to images that it does not list, and were left out."
        )
    if shapes and not shapes.further.found.issuperset(map(key_of, shapes.further.names)):
        shapes.further.found |= _annotation_keys(file)
    rows = np.argsort(owners, kind="stable")[orphans:]
    headings = _headings(declared, set(np.unique(category_ids).tolist()))
    categories |= _namesakes([each for each in declared if each[0] not in headings], file, lists.findings)
    return Index(
        source=file,
        folder=None,
        files=pack_names(names),
        image_ids=pack_ids(ids),
        sizes=np.array(sizes, dtype=np.int32),
        starts=starts_of(owners[rows], len(names)),
        category_ids=category_ids[rows],
        categories=categories,
        headings=headings,
        shapes=shapes.finish(rows, file, lists.findings) if shapes else None,
        checked=_checked_categories(lists) if shapes else None,
    )


def _annotation_keys(file: Path) -> set[str]:
    """Returns every key of the file's annotations, so that a misspelt field gets a suggestion."""
    document = fields.read_json(file, msgspec.json.Decoder(_document_type(dict[str, msgspec.Raw])).decode)
    return set().union(*document.get("annotations") or ())


def _read_objects_fast(
    records: Any, ids: Sequence[ImageId], categories: dict[int, str], shapes: ShapeReader | None
) -> NDArray[np.int64] | None:
    """Returns (2, M): each object's image position and category id. This fast path reads whole columns.

    It returns None unless every record is as well-formed as in COCO's own files.
    """
    if not records or not isinstance(records, list) or set(map(type, records)) != {dict}:
        return None
    positions = {image_id: position for position, image_id in enumerate(ids)}
    try:
        owners = [positions[image_id] for image_id in fields.column(records, "image_id", int)]
        category_ids = fields.column(records, "category_id", int)
    except (KeyError, ValueError):
        return None
    if not categories.keys() >= set(category_ids):
        return None
    # Reading the records in image order saves copying the masks to sort them later.
    order = np.argsort(owners, kind="stable")
    if shapes and not shapes.read_all_fast([records[row] for row in order.tolist()]):
        return None
    return np.array([owners, category_ids], dtype=np.int64)[:, order]


def _checked_categories(lists: _RecordLists) -> PackedBytes | None:
    """Returns `Index.checked`, if the images have LVIS's lists."""
    if not any(key in lists.document["images"][0] for key in LVIS_KEYS):
        return None

    def read(record: Record) -> bytes:
        try:
            return msgspec.json.encode(msgspec.convert([record.get(key) or [] for key in LVIS_KEYS], list[list[int]]))
        except msgspec.ValidationError:
            raise ValueError(f"needs {' and '.join(LVIS_KEYS)} as lists of ids.") from None

    lists.findings.note(
        f"{lists.file} lists the classes that each image was checked for, and is scored by LVIS's rule."
    )
    return PackedBytes(lists.each("images", read))


def _image(record: Record, needs_file: bool) -> tuple[ImageId, str, list[int]]:
    size = [fields.whole(record.get(side) or 0, side, 2**31) for side in ("height", "width")]
    image_id = fields.image_id(record, "id")
    if "file_name" not in record and isinstance(url := record.get("coco_url"), str):  # as LVIS has it
        return image_id, "/".join(url.split("/")[-2:]), size
    name = fields.field(record, "file_name") if needs_file else record.get("file_name", f"image {image_id}")
    return image_id, str(name), size


def _positions(ids: Sequence[ImageId]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, image_id in enumerate(ids):
        if positions.setdefault(str(image_id), position) != position:
            raise ValueError(f"images[{position}] repeats the image id {image_id}. Give each image its own.")
    return positions


def _category(record: Record) -> tuple[int, str, str]:
    """Returns a category's id, name and supercategory."""
    category_id, name = fields.whole(fields.field(record, "id"), "id"), fields.field(record, "name")
    return category_id, fields.class_name(name), fields.class_name(record.get("supercategory"))


def _categories(declared: list[tuple[int, str, str]]) -> dict[int, str]:
    categories: dict[int, str] = {}
    for category_id, name, _ in declared:
        if categories.setdefault(category_id, name) != name:
            raise ValueError(f"the category id {category_id} is both {categories[category_id]!r} and {name!r}.")
    return categories


def _namesakes(declared: list[tuple[int, str, str]], file: Path, findings: Findings) -> dict[int, str]:
    """Returns new names for the categories that share a name, but not a supercategory.

    Those that share both are one class, since VIA's export lists one category many times.
    """
    meanings = Counter(name for name, _ in {(name, parent) for _, name, parent in declared})
    listed = Counter(name for name, _ in {(name, key) for key, name, _ in declared})
    if repeated := [repr(name) for name, count in sorted(listed.items()) if count > 1 and meanings[name] == 1]:
        findings.repair(
            f"{file} lists {some_of(repeated)} under several ids, which are read as one class. If they are different "
            "classes, give each its own name or supercategory."
        )
    return distinct_names({key: name for key, name, _ in declared if meanings[name] > 1}, file, findings)


def _headings(declared: list[tuple[int, str, str]], used: set[int]) -> frozenset[int]:
    """Returns the unused categories that are the supercategory of all others, as Roboflow's project name is."""
    parents = {category_id: parent for category_id, _, parent in declared}
    children = Counter(parents.values())
    return frozenset(
        category_id
        for category_id, name, _ in declared
        if category_id not in used and 0 < children[name] - (parents[category_id] == name) == len(parents) - 1
    )
