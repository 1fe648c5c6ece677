"""Looks for signs that folders of images are not classes, but splits, masks or parts of another layout."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from framework.annotations.folder import DataFolder
from framework.annotations.image_files import opened
from framework.annotations.rasters import RasterFile
from framework.annotations.splits import is_role_name, role_of
from framework.annotations.unread_formats import LIKE_CLASS_FOLDERS, describe_unread_format
from framework.errors import UserError, some_of

_PHOTO_WORDS = {"image", "images", "img", "imgs", "jpegimages", "photo", "photos", "original", "originals"}
_MASK_WORDS = {"label", "labels", "mask", "masks", "gt", "groundtruth", "truth", "seg", "segmentation", "annotation"}
_MAX_FOLDERS, _PAIRS_OPENED = 6, 4  # with more folders than this, none is taken for masks
_EXPORT = "If the other files are labels, export them as COCO JSON. If they are not, move them away."
_MASK_COLOURS, _PHOTO_COLOURS = 24, 100
_NAME_THE_LAYOUT = "give `folders` as DATASETS.FORMAT (for check-data, --format)"


def why_not_classes(data: DataFolder, top: Path, nonempty: list[str]) -> str | None:
    """Returns why the folders in `top` are not classes, or None. Those in `nonempty` have images.

    It advises reading them as classes anyway only where that reading can be right.
    """
    # A sequence, a city or a project of another format keeps its images in a folder further in.
    nested = [top / name for name in nonempty if not data.listing(top / name).images]
    if unread := describe_unread_format(data, nested) or describe_unread_format(data, formats=LIKE_CLASS_FOLDERS):
        return unread
    splits = list(filter(is_role_name, nonempty))
    if len(splits) > 1 or (splits and role_of(splits[0]) != "train"):  # `train` may be a class
        rest = some_of(set(nonempty).difference(splits))
        if len(splits) == 1:
            return (
                f"{top} has {splits[0]} beside the folders {rest}. If it is a split, move those into a folder train "
                "beside it. If it is a class, rename it."
            )
        return (
            f"{top} has the splits {some_of(splits)} beside the folders {rest}, so either could be the data. To read "
            f"those folders as classes, and leave the splits out, {_NAME_THE_LAYOUT}."
        )
    stems = {name: _by_stem(data.listing(top / name).images) for name in nonempty}
    for name in set(data.subfolders(top)).difference(nonempty):
        others = _by_stem(data.listing(top / name).others)
        # A folder of label files for one image folder. Files that cover several image folders do not count.
        if any(len(others.keys() & each.keys()) > 0.8 * max(1, len(others)) for each in stems.values()):
            return (
                f"{top} has a file for each image in folders such as {name}, so its folders are no classes. {_EXPORT}"
            )
    for photos, masks in itertools.permutations(nonempty if len(nonempty) <= _MAX_FOLDERS else (), 2):
        if _words(photos) and _words(photos) <= _PHOTO_WORDS and _words(masks) & _MASK_WORDS:
            return _PHOTOS_AND_MASKS.format(top / photos, top / masks)
        if _are_paired(stems[photos], stems[masks]):
            shared = sorted(stems[photos].keys() & stems[masks].keys())[:_PAIRS_OPENED]
            votes = [_is_mask_of(top / masks / stems[masks][key], top / photos / stems[photos][key]) for key in shared]
            if 2 * sum(votes) >= len(votes):  # some masks are empty
                return _PHOTOS_AND_MASKS.format(top / photos, top / masks)
    if len(nonempty) == 1 and any(
        data.listing(top / name).others for name in data.subfolders(top) if name != nonempty[0]
    ):
        return f"{top} has images only in {nonempty[0]}, so its folders are no classes. {_EXPORT}"
    return None


_PHOTOS_AND_MASKS = (
    "{} and {} look like photos and their masks, and not like two classes. Masks as images are not read: export the "
    "objects as COCO JSON."
)


def _words(name: str) -> set[str]:
    return {word for word in re.findall(r"[^\W\d_]+", name.lower()) if not is_role_name(word)}


def _by_stem(names: list[str]) -> dict[str, str]:
    return {re.sub(r"[_-](mask|seg|segmentation|gt|label)$", "", os.path.splitext(name)[0]): name for name in names}


def _are_paired(first: dict[str, str], second: dict[str, str]) -> bool:
    return len(first.keys() & second.keys()) > 0.8 * max(1, min(len(first), len(second)))


def _is_mask_of(mask: Path, photo: Path) -> bool:
    with suppress(UserError), opened(mask) as first, opened(photo) as second:
        if isinstance(first, RasterFile):
            return False
        if (first.width, first.height) == (second.width, second.height) and first.format != "JPEG":
            colours = first.convert("RGB").getcolors(_MASK_COLOURS)
            is_photo = isinstance(second, RasterFile) or not second.convert("RGB").getcolors(_PHOTO_COLOURS)
            return colours is not None and len(colours) > 1 and is_photo
    return False
