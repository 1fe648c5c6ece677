"""Reads a dataset that has a folder of images for each class."""

import os
from pathlib import Path

from framework.annotations.builder import IndexBuilder, in_natural_order
from framework.annotations.folder import DataFolder
from framework.annotations.readers.class_folder_checks import why_not_classes
from framework.annotations.readers.coco.fields import class_name
from framework.annotations.readers.split_lists import find_split_lists, listed_in
from framework.annotations.splits import is_role_name, role_of
from framework.errors import some_of
from framework.registry import READERS

# Folders with these names are parts of another layout, unless there is just one and it is among other classes.
_PARTS = {"images", "jpegimages", "imgs", "labels", "masks", "annotations", "segmentationclass", "segmentationobject"}


@READERS.register("folders", task="classification", tracks_files=True)
class ClassFolders:
    """a folder of images for each class, at the top or in train/ and val/"""

    def __init__(self, data: DataFolder) -> None:
        self._data = data
        self.splits: dict[str, Path] = {}
        self.objection: str | None = None
        self._has_split_lists = False
        if data.file:
            return
        top = self._skip_wrappers(data.root)
        nonempty = self._image_folders(top)
        splits = {name: self._skip_wrappers(top / name, keeps_a_class=True) for name in nonempty if role_of(name)}
        # A folder called `train` is a split only if it has class folders. Otherwise it is itself a class.
        self.splits = {name: folder for name, folder in splits.items() if self._has_classes(folder, 1)}
        self._top, self._extra = top, [name for name in nonempty if name not in self.splits]
        if not self.splits and self._has_classes(top, 2) and not all(map(role_of, nonempty)):
            self.objection = why_not_classes(data, top, nonempty)
            lists = find_split_lists(data, nonempty)
            self.splits, self._extra, self._has_split_lists = lists or {"all": top}, [], bool(lists)
        elif training := [folder for name, folder in self.splits.items() if role_of(name) == "train"]:
            self.objection = why_not_classes(data, training[0], self._image_folders(training[0]))

    def read(self, split: str, index: IndexBuilder) -> None:
        index.folder = folder = self._top if self._has_split_lists else self.splits[split]
        names = self._data.subfolders(folder)
        if self._has_split_lists:  # the lists may be in a folder of their own
            names = [name for name in names if folder / name != self.splits[split].parent]
        if len(list(filter(is_role_name, names))) > 1:  # reached only if the user has named this layout
            names = [name for name in names if not is_role_name(name)]
        labels: dict[str, str] = {}
        for name in in_natural_order(set(map(class_name, names))):
            index.add_class(name)
        empty, skipped, merged = [], [], []
        for name in names:
            listings = [(os.path.relpath(each, folder), listing) for each, listing in self._data.walk(folder / name)]
            files = [os.path.join(path, image) for path, listing in listings for image in listing.images]
            labels |= dict.fromkeys(files, name)
            parts = [path for path, listing in listings if listing.images]
            if len(parts) > 1:
                merged += parts
            if len(copies := set(self._data.listing(folder / name).folders).intersection(names) - {name}) > 1:
                index.error(
                    f"{folder / name} has the classes {some_of(sorted(copies))} inside it, so it looks like a second "
                    "copy of the data, and not a class. Name it as --data, or move it away."
                )
            if not files:
                empty.append(repr(name))
            skipped += [other for _, listing in listings for other in listing.others]
        for file in self._listed_images(split, list(labels), index) if self._has_split_lists else labels:
            index.add_image(file, labels[file])
        counted = {
            "class folders have no images, and stay as classes": empty,
            "folders of images are merged into the classes that they are in": merged,
            "files are not images by their names, and were left out": skipped,
            "images are in no class's folder, and were left out": self._data.listing(folder).images,
        }
        for text, items in counted.items():
            if items:
                index.repair(f"{folder}: {len(items)} {text}: {some_of(items)}.")
        if self._extra and role_of(split) == "train":
            index.repair(f"{self._top}: {len(self._extra)} folders are no split of classes: {some_of(self._extra)}.")

    def _listed_images(self, split: str, images: list[str], index: IndexBuilder) -> list[str]:
        file = self.splits[split]
        listed, lost = listed_in(self._data, file, split, images)
        index.findings.reread(
            f"{file} puts {len(listed)} of the {len(images)} images into the split `{split}`.", since=4
        )
        if lost:
            index.error(f"{file}: {len(lost)} of its images are not in {self._top}: {some_of(lost)}.")
        return listed

    def _image_folders(self, folder: Path) -> list[str]:
        def has_images(name: str) -> bool:
            return any(listing.images for _, listing in self._data.walk(folder / name))

        return list(filter(has_images, self._data.subfolders(folder)))

    def _skip_wrappers(self, folder: Path, keeps_a_class: bool = False) -> Path:
        """Descends through folders that only wrap another, as unpacking an archive often leaves."""
        while len(nonempty := self._image_folders(folder)) == 1 and not self._data.listing(folder).images:
            inner = folder / nonempty[0]
            is_a_class = self._data.listing(inner).images or (keeps_a_class and len(self._image_folders(inner)) < 2)
            if is_a_class or (is_role_name(inner.name) and not keeps_a_class):
                break
            folder = inner
        return folder

    def _has_classes(self, folder: Path, minimum: int) -> bool:
        nonempty, listing = self._image_folders(folder), self._data.listing(folder)
        parts = _PARTS.intersection(map(str.lower, listing.folders))
        is_other_layout = len(parts) > 1 or (parts and all(name.lower() in parts or role_of(name) for name in nonempty))
        is_wrapper = nonempty == [folder.name]  # train/train/, from an archive of images that a table labels
        return bool(nonempty) and len(self._data.subfolders(folder)) >= minimum and not (is_other_layout or is_wrapper)
