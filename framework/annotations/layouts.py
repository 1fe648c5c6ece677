"""Finding a split of a detection dataset in its folder."""

import re
from pathlib import Path

from framework.annotations.coco_json import read_coco
from framework.annotations.coco_shapes import ShapeReader
from framework.annotations.index import Index
from framework.annotations.voc_xml import read_voc
from framework.errors import UserError, some_of

_VALIDATION = ("val", "valid", "validation")


def read_split(root: Path, split: str, images: Path | None, masks: bool, keypoints: bool) -> Index:
    """`split` is `train`, `val` or any other name. In COCO's layout it may leave out the year, to mean the latest."""
    if not root.is_dir():
        raise UserError(
            f"There is no data folder {root}. --data names one, and `visionrig download coco` fetches COCO."
        )
    names = _VALIDATION if split.lower() in _VALIDATION else (split,)
    pattern = "|".join(map(re.escape, names))
    kind = "person_keypoints" if keypoints else "instances"
    coco_files = _files(root / "annotations", ".json")
    for prefix in (kind, "instances", "image_info"):
        if found := _matching(coco_files, rf"{prefix}_({pattern})(\d{{4}})?"):
            file = found[-1]
            folder = images or _coco_images(root, file.stem[len(prefix) + 1 :])
            return read_coco(file, folder, ShapeReader(masks, keypoints))
    voc_files = _files(root / "ImageSets" / "Main", ".txt")
    if found := _matching(voc_files, pattern):
        return read_voc(found[-1], _folder(root / "Annotations"), _folder(images or root / "JPEGImages"))
    present = some_of(file.relative_to(root) for file in coco_files + voc_files or sorted(root.iterdir()))
    raise UserError(
        f"{root} has no split {split!r}: neither COCO's annotations/{kind}_{split}*.json nor Pascal VOC's "
        f"ImageSets/Main/{split}.txt. It has: {present or 'nothing'}. The dataset's ARGS may name another `split`, "
        "or a COCO file and its folder as `annotations` and `images`."
    )


def _files(folder: Path, suffix: str) -> list[Path]:
    return sorted(file for file in folder.glob("*") if file.suffix.lower() == suffix)


def _matching(files: list[Path], pattern: str) -> list[Path]:
    return [file for file in files if re.fullmatch(pattern, file.stem, re.IGNORECASE)]


def _coco_images(root: Path, split: str) -> Path:
    """test-dev2017's images are in test2017."""
    name = split.replace("-dev", "")
    for folder in (root / "images" / name, root / name):
        if folder.is_dir():
            return folder
    shared = root / "images" if (root / "images").is_dir() else root
    # Images are also found by their base names, which here would take training's for this split's.
    if not name.lower().startswith("train") and any(folder.is_dir() for folder in shared.glob("train*")):
        own = [folder for folder in shared.iterdir() if folder.is_dir() and folder.name[:3].lower() == name[:3].lower()]
        if len(own) != 1:
            raise UserError(f"There is no image folder {shared / name}. The dataset's `images` may name another.")
        return own[0]
    return shared


def _folder(folder: Path) -> Path:
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}, which a Pascal VOC dataset has.")
    return folder
