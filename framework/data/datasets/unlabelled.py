"""A folder of images that have no labels."""

import os
from pathlib import Path
from typing import Annotated

from framework.annotations.builder import Wanted
from framework.annotations.content import Hashes, image_hashes
from framework.annotations.folder import DataFolder
from framework.annotations.index import pack_names
from framework.annotations.layouts import recognise
from framework.annotations.reading import read_split
from framework.annotations.splits import is_role_name, role_of
from framework.data.datasets.holdout import HoldOut
from framework.data.images.image_file import ImageFile
from framework.errors import UserError
from framework.registry import DATASETS, Supplied
from framework.runtime.log import logger


@DATASETS.register("unlabelled", replaces_root="images")
class UnlabelledDataset:
    """Every image under a folder, with the target None: under `images` or, without that, under --data.

    It leaves out the data's validation and test splits, folders that are named as such, and the run's test sets.
    """

    is_unlabelled = True

    def __init__(
        self, root: Path, images: Path | None = None, holdout: Annotated[HoldOut | None, Supplied()] = None
    ) -> None:
        top = images or root
        if not top.is_dir():
            raise UserError(f"There is no image folder {top}.")
        found = [
            (folder / name, any(map(_is_for_evaluation, folder.relative_to(top).parts)))
            for folder, listing in DataFolder(top).walk(top)
            for name in listing.images
        ]
        files = [file for file, is_for_evaluation in found if not is_for_evaluation]
        if files:
            # The annotations that tell the splits may lie beside the folder of images.
            folders = {top, root if top.resolve().is_relative_to(root.resolve()) else top}
            reserved = [hashes for folder in folders for hashes in _hashes_of_evaluation_splits(folder)]
            files = [files[position] for position in (holdout or HoldOut()).exclude_evaluated(files, reserved)]
        count = len(found) - len(files)
        left_out = f" {count:,} images there are for evaluation, and are left out." if count else ""
        if not files:
            raise UserError(f"There are no images to train on in {top}.{left_out}")
        logger.info(f"{top}: {len(files):,} unlabelled images.{left_out}")
        self._names = pack_names(map(str, files))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, position: int) -> tuple[ImageFile, None]:
        return self.image_file(position), None

    def image_file(self, position: int) -> ImageFile:
        return ImageFile(Path(self.file_name(position)))

    def file_name(self, position: int) -> str:
        return os.fsdecode(self._names[range(len(self))[position]])


def _hashes_of_evaluation_splits(folder: Path) -> list[Hashes]:
    """Returns the hashes of the images in each validation and test split of the folder's layout, if it has one."""
    try:
        layout = recognise(folder)
    except UserError:
        return []
    names = [name for name in layout.splits if role_of(name) in ("val", "test")]
    indexes = [read_split(layout, name, Wanted(shapes=False))[0] for name in names]
    return [image_hashes(index) for index in indexes if index is not None]


def _is_for_evaluation(folder: str) -> bool:
    return is_role_name(folder) and role_of(folder) != "train"
