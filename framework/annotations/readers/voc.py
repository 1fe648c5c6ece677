"""Reads Pascal VOC: an XML file for each image, with or without ImageSets."""

import functools
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

from framework.annotations import limits
from framework.annotations.boxes import box_polygon, describe_rotated, rotated_extent
from framework.annotations.builder import IndexBuilder
from framework.annotations.folder import IMAGE_SUFFIXES, DataFolder
from framework.annotations.object_fields import ATTRIBUTES, key_of
from framework.annotations.readers.coco.fields import class_name, flag, number
from framework.annotations.readers.damaged import with_damaged
from framework.annotations.readers.xml_file import read_xml
from framework.annotations.splits import split_of_folder
from framework.errors import UserError, some_of
from framework.registry import READERS

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CLASS_LIST_ROW = re.compile(rb"\S+ +(-1|0|1)\s*$", re.MULTILINE)
_ANNOTATION_FOLDERS = ("annotations", "annotation", "annots", "labels", "xml", "xmls")
_IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img")


@dataclass(frozen=True)
class _Annotation:
    """One XML file's content.

    `size` is a height and width, or zeros. Each object is a class name, corners, the difficult flag, a rotated
    box's polygon, and its further fields. `rotated` counts the rotated boxes.
    """

    file_name: str
    size: list[int]
    objects: list[tuple[str, list[float], bool, list[float], dict[str, Any] | None]]
    rotated: int


@READERS.register("voc", task="detection", tracks_files=True)
class Voc:
    """an XML file for each image, in Annotations/ with ImageSets/Main/train.txt, or beside the images"""

    def __init__(self, data: DataFolder) -> None:
        self._data, self.splits = data, {}
        self._folders: dict[str, list[Path]] = defaultdict(list)
        if data.file and _is_image_set(data.file):
            self.splits[data.file.stem] = data.file
            return
        in_folders = defaultdict(list)
        for file in data.files(".xml"):
            in_folders[file.parent].append(file)
        folders = [
            folder
            for folder, files in in_folders.items()
            if any(re.search(rb"<annotation[\s>]", data.sample(file, 4096)) for file in files[:20])
        ]
        sets = [
            file for file in data.files(".txt") if folders and _is_image_set(file) and not self._is_class_list(file)
        ]
        sets = [file for file in sets if file.parent.name.lower() == "main"] or sets
        is_one_set = len({file.parent for file in sets}) == 1
        for file in sets:
            base = Path(os.path.relpath(_base_of(file), data.root)).as_posix()
            self.splits[file.stem if is_one_set else f"{base}/{file.stem}"] = file
        if folders and not sets:
            stems = {os.path.splitext(name)[0] for name in data.image_names()}
            files = with_damaged(data, [file for folder in folders for file in in_folders[folder]], stems)
            folders = list(dict.fromkeys(file.parent for file in files))
        for folder in () if sets else folders:
            name = split_of_folder(folder, data.root)
            self._folders[name].append(folder)
            self.splits[name] = Path(os.path.commonpath(self._folders[name]) or ".")

    def read(self, split: str, index: IndexBuilder) -> None:
        """Adds a split's images and objects. Classes get ids from 1, in alphabetical order."""
        source = self.splits[split]
        files = self._xml_in(self._folders[split]) if split in self._folders else self._listed_xml(source, index)
        annotations = {}
        for file in files:
            with index.findings.collecting():
                annotations[file] = _read_annotation(self._data, file, index)
        for name in sorted({name for annotation in annotations.values() for name, *_ in annotation.objects}):
            index.add_class(name)
        index.declares_classes = False
        images = _ImageMatcher(self._data, index.wanted.images)
        index.folder = index.wanted.images or (images.folder_for(files[0].parent) if files else None)
        for file, annotation in annotations.items():
            index.add_image(images.name_for(file, annotation, index), size=annotation.size)
            for name, corners, is_difficult, polygon, fields in annotation.objects:
                index.add_object(
                    name, corners, polygon if index.wanted.contours else (), difficult=is_difficult, fields=fields
                )
        if not index.wanted.contours and (rotated := sum(each.rotated for each in annotations.values())):
            index.findings.reread(f"{source}: {describe_rotated(rotated)}.", since=4)
        if split in self._folders and len(annotations) == len(files) and (unlabelled := images.unclaimed()):
            index.repair(
                f"{source}: {len(unlabelled)} images have no XML file, and were left out: {some_of(unlabelled)}."
            )

    def _is_class_list(self, file: Path) -> bool:
        """Returns whether it is a per-class list such as `cat_train.txt`, which has a flag after each name."""
        return "_" in file.stem and bool(_CLASS_LIST_ROW.match(self._data.sample(file, 256)))

    def _xml_in(self, folders: list[Path]) -> list[Path]:
        names = ((folder, name) for folder in folders for name in self._data.listing(folder).others)
        return [folder / name for folder, name in names if name.lower().endswith(".xml")]

    def _listed_xml(self, image_set: Path, index: IndexBuilder) -> list[Path]:
        base = _base_of(image_set)
        folder = _subfolder(self._data, base, _ANNOTATION_FOLDERS) or base / "Annotations"
        split = map(os.path.splitext, self._data.read_lines(image_set))
        listed = [stem if suffix.lower() in (*IMAGE_SUFFIXES, ".xml") else stem + suffix for stem, suffix in split]
        stems = list(dict.fromkeys(listed))
        if not stems:
            raise UserError(f"{image_set} is empty. It lists the split's images, one a line.")
        if len(stems) < len(listed):
            index.repair(f"{image_set}: {len(listed) - len(stems)} lines repeat an image, and were left out.")
        files = self._xml_in([each for each, _ in self._data.walk(folder)])
        on_disk = {file.stem: file for file in files if file.parent == folder}
        on_disk |= {file.relative_to(folder).as_posix()[:-4]: file for file in files if file.parent != folder}
        found = {stem: on_disk.get(stem) or on_disk.get(PureWindowsPath(stem).name) for stem in stems}
        if missing := [f"{stem}.xml" for stem, file in found.items() if file is None]:
            index.error(
                f"{image_set}: {len(missing)} of its {len(stems)} images have no file in {folder}: "
                f"{some_of(missing)}. An image with no objects needs one too."
            )
        return list(dict.fromkeys(filter(None, found.values())))


class _ImageMatcher:
    """Finds each XML file's image: by the XML file's own name, or else by <filename>, which often goes stale."""

    def __init__(self, data: DataFolder, given: Path | None) -> None:
        self._data, self._given = data, given
        self._by_folder: dict[Path, tuple[Path | None, dict[str, list[str]]]] = {}
        self._claimed: set[tuple[Path, str]] = set()

    def folder_for(self, xml_folder: Path) -> Path | None:
        return self._images_for(xml_folder)[0]

    def name_for(self, file: Path, annotation: _Annotation, index: IndexBuilder) -> str:
        base, (folder, by_stem) = index.folder, self._images_for(file.parent)
        recorded, found = PureWindowsPath(annotation.file_name).name, by_stem.get(file.stem, ())
        if len(found) > 1 and recorded not in found:
            index.error(
                f"{file} could be for any of {some_of(found)}. Give its own as <filename>, or rename the others."
            )
        name = recorded if recorded in found else found[0] if found else self._name_to_search(file, recorded)
        if folder is None:
            return name
        self._claimed.add((folder, name))
        return name if folder == base else os.path.relpath(folder / name, base or self._data.root)

    def _name_to_search(self, file: Path, recorded: str) -> str:
        """Returns the name to search other folders for. An image with its own XML file is never given to another."""
        stem, namesake = os.path.splitext(recorded)[0], self._all_images.get(file.stem)
        is_usable = recorded and (stem == file.stem or not os.path.exists(file.with_name(stem + file.suffix)))
        if is_usable and (stem in self._all_images or not namesake):
            return recorded
        return namesake or f"{file.stem}.jpg"

    @functools.cached_property
    def _all_images(self) -> dict[str, str]:
        return {os.path.splitext(name)[0]: name for name in self._data.image_names()}

    def unclaimed(self) -> list[str]:
        """Returns the images that no XML file was matched to."""
        folders = dict.fromkeys(folder for folder, _ in self._by_folder.values() if folder)
        names = ((folder, name) for folder in folders for name in self._data.listing(folder).images)
        return [name for folder, name in names if (folder, name) not in self._claimed]

    def _images_for(self, xml_folder: Path) -> tuple[Path | None, dict[str, list[str]]]:
        """Returns the image folder that goes with a folder of XML files, and its images by stem."""
        if xml_folder not in self._by_folder:
            places = [self._given, xml_folder]
            for parent in (xml_folder, *xml_folder.parents[:2]):
                if parent.name.lower() in _ANNOTATION_FOLDERS:
                    sibling = _subfolder(self._data, parent.parent, _IMAGE_FOLDERS) or parent.parent
                    places += [sibling / xml_folder.relative_to(parent), sibling]
            folder = next((each for each in places if each and self._data.listing(each).images), None)
            by_stem = defaultdict(list)
            for name in self._data.listing(folder).images if folder else ():
                by_stem[os.path.splitext(name)[0]].append(name)
            self._by_folder[xml_folder] = folder, by_stem
        return self._by_folder[xml_folder]


def _is_image_set(file: Path) -> bool:
    parts = [part.lower() for part in file.absolute().parts[-3:]]
    return parts[-1].endswith(".txt") and (parts[:2] == ["imagesets", "main"] or parts[-2] == "imagesets")


def _base_of(image_set: Path) -> Path:
    """Returns the folder that contains ImageSets."""
    above = "../.." if image_set.absolute().parent.name.lower() == "main" else ".."
    return Path(os.path.normpath(image_set.parent / above))


def _subfolder(data: DataFolder, folder: Path, names: tuple[str, ...]) -> Path | None:
    present = {name.lower(): name for name in data.listing(folder).folders}
    return next((folder / present[name] for name in names if name in present), None)


def _read_annotation(data: DataFolder, file: Path, index: IndexBuilder) -> _Annotation:
    root = read_xml(data, file, limits.LABEL_FILE_BYTES)
    if root.tag.lower() != "annotation":
        raise UserError(f"{file} starts with <{root.tag}>, and a Pascal VOC file with <annotation>.")
    for element in root.iter():
        element.tag = element.tag.lower()
    objects, rotated = [], 0
    for place, element in enumerate(root.iter("object"), 1):
        try:
            objects.append((*_parse_object(element), _fields(element, index.wanted.fields)))
            rotated += bool(_rotation(element))
        except ValueError as error:
            index.error(f"{file}: object {place} {error}")
    try:
        size = [number(_text(root, f"size/{side}") or 0, side) for side in ("height", "width")]
    except ValueError:
        size = [0, 0]
    pixels = [round(side) if 0 < side < 2**30 else 0 for side in size]
    return _Annotation(_text(root, "filename"), pixels, objects, rotated)


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    """Returns the attributes that CVAT writes for an object."""
    return {_text(each, "name"): _text(each, "value") for each in element.iterfind("attributes/attribute")}


def _rotation(element: ElementTree.Element) -> float:
    """Returns the rotation in degrees that CVAT writes for a rotated box, or 0."""
    return number(_attributes(element).get("rotation") or 0, "rotation") % 180


def _fields(element: ElementTree.Element, wanted: tuple[str, ...]) -> dict[str, Any] | None:
    """Returns an object's plain elements, such as <truncated>, with its <actions> and its attributes."""
    if not wanted:
        return None
    leaves = (each for path in ("*", "actions/*") for each in element.iterfind(path) if not len(each))
    texts = {each.tag: text for each in leaves if (text := (each.text or "").strip()).lower() != "unspecified"}
    # The tags are in lower case by now.
    as_wanted = {key: texts[key.lower()] for key in map(key_of, wanted) if key.lower() in texts}
    return texts | as_wanted | {ATTRIBUTES: _attributes(element)}


def _parse_object(element: ElementTree.Element) -> tuple[str, list[float], bool, list[float]]:
    texts = {path: _text(element, path) for path in ("name", *(f"bndbox/{corner}" for corner in _CORNERS))}
    for path, text in texts.items():
        if not text:
            raise ValueError(f"has no <{path.replace('/', '><')}>.")
    if len(element.findall("bndbox")) > 1:
        raise ValueError("has several <bndbox>. Give each its own <object>.")
    corners = [number(texts[f"bndbox/{corner}"], corner) for corner in _CORNERS]
    polygon = []
    if degrees := _rotation(element):
        x1, y1, x2, y2 = corners
        polygon = box_polygon([x1, y1, x2 - x1, y2 - y1], degrees)
        x, y, width, height = rotated_extent([x1, y1, x2 - x1, y2 - y1], degrees)
        corners = [x, y, x + width, y + height]
    difficult = _text(element, "difficult")
    is_difficult = difficult.lower() != "unspecified" and flag(difficult, "difficult")
    return class_name(texts["name"]), corners, is_difficult, polygon
