"""Reading a split of a Pascal VOC folder into the index."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import numpy as np

from framework.annotations.boxes import from_corners
from framework.annotations.coco_fields import class_name, flag, number
from framework.annotations.image_files import IMAGE_SUFFIXES, find_images
from framework.annotations.index import Index, Shapes, pack_ids, pack_names
from framework.errors import UserError, some_of
from framework.log import logger

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class _Object:
    name: str
    corners: list[float]
    difficult: bool


@dataclass(frozen=True)
class _Page:
    """One XML file. `size` is a height and a width, or zeros."""

    file_name: str
    size: list[int]
    objects: list[_Object]


def read_voc(split_file: Path, annotation_folder: Path, image_folder: Path) -> Index:
    """Classes get ids from 1 in the order of their names, and an image's id is its line of `split_file`."""
    stems = _stems(split_file)
    on_disk = {os.path.splitext(name)[0]: name for name in os.listdir(annotation_folder) if name[-4:].lower() == ".xml"}
    xml_names = [on_disk.get(stem, f"{stem}.xml") for stem in stems]
    if missing := [name for name in xml_names if not os.path.isfile(annotation_folder / name)]:
        raise UserError(
            f"{split_file}: {len(missing)} of its {len(stems)} images have no file in {annotation_folder}: "
            f"{some_of(missing)}. An image with no objects needs one too."
        )
    pages = [_read_page(annotation_folder / name) for name in xml_names]
    objects = [item for page in pages for item in page.objects]
    ids = {name: number for number, name in enumerate(sorted({item.name for item in objects}), 1)}
    corners = np.array([item.corners for item in objects]).reshape(-1, 4)
    return Index(
        source=split_file,
        folder=image_folder,
        files=pack_names(find_images(_image_names(stems, pages, image_folder), image_folder, split_file)),
        image_ids=pack_ids(stems),
        sizes=np.array([page.size for page in pages], dtype=np.int32),
        starts=np.cumsum([0, *(len(page.objects) for page in pages)], dtype=np.int64),
        category_ids=np.array([ids[item.name] for item in objects], dtype=np.int64),
        categories={number: name for name, number in ids.items()},
        shapes=Shapes(
            boxes=from_corners(corners),
            areas=np.full(len(objects), np.nan),
            crowd=np.zeros(len(objects), dtype=bool),
            difficult=np.array([item.difficult for item in objects], dtype=bool),
        ),
    )


def _stems(split_file: Path) -> list[str]:
    try:
        lines = [line.strip() for line in split_file.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise UserError(f"{split_file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{split_file} is not UTF-8 text at byte {error.start}. Save it as UTF-8.") from None
    split = (os.path.splitext(line) for line in lines if line)
    listed = [stem if suffix.lower() in (*IMAGE_SUFFIXES, ".xml") else stem + suffix for stem, suffix in split]
    stems = list(dict.fromkeys(listed))
    if not stems:
        raise UserError(f"{split_file} is empty. It lists the split's images, one a line.")
    if len(stems) < len(listed):
        logger.warning(f"{split_file}: {len(listed) - len(stems)} lines repeat an image, and were left out.")
    return stems


def _read_page(file: Path) -> _Page:
    try:
        root = ElementTree.parse(file).getroot()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not valid XML: {error}. Is it saved as UTF-8?") from None
    if root.tag != "annotation":
        raise UserError(f"{file} starts with <{root.tag}>, and a Pascal VOC file with <annotation>.")
    objects: list[_Object] = []
    try:
        objects.extend(map(_object, root.findall("object")))
    except ValueError as error:
        raise UserError(f"{file}: object {len(objects) + 1} {error}") from None
    try:
        size = [number(_text(root, f"size/{side}") or 0, side) for side in ("height", "width")]
    except ValueError:
        size = [0, 0]
    return _Page(_text(root, "filename"), [round(side) if 0 < side < 2**30 else 0 for side in size], objects)


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _object(element: ElementTree.Element) -> _Object:
    for path in ("name", *(f"bndbox/{corner}" for corner in _CORNERS)):
        if not _text(element, path):
            raise ValueError(f"has no <{path.replace('/', '><')}>.")
    corners = [number(_text(element, f"bndbox/{corner}"), corner) for corner in _CORNERS]
    difficult = _text(element, "difficult")
    is_difficult = difficult.lower() != "unspecified" and flag(difficult, "difficult")
    return _Object(class_name(_text(element, "name")), corners, is_difficult)


def _image_names(stems: list[str], pages: list[_Page], folder: Path) -> list[str]:
    """The image that is named as its XML file is. <filename> goes stale on renaming, so it comes second."""
    by_stem = defaultdict(list)
    for name in sorted(os.listdir(folder)):
        stem, suffix = os.path.splitext(name)
        if suffix.lower() in IMAGE_SUFFIXES:
            by_stem[stem].append(name)
    names = []
    for stem, page in zip(stems, pages, strict=True):
        recorded, found = PureWindowsPath(page.file_name).name, by_stem[stem]
        names.append(found[0] if found and recorded not in found else recorded or f"{stem}.jpg")
    return names
