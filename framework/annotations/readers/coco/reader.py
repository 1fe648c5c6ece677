"""Finds COCO's JSON files anywhere under the folder, and groups them into splits."""

import re
from pathlib import Path

from framework.annotations.builder import IndexBuilder
from framework.annotations.folder import DataFolder
from framework.annotations.index import Index
from framework.annotations.readers.coco.json_file import read_coco
from framework.annotations.readers.coco.shapes import ShapeReader
from framework.annotations.readers.damaged import with_damaged
from framework.annotations.splits import name_splits
from framework.registry import READERS

# The kinds of file that a split may have, in order of preference.
_KINDS = ("instances", "image_info", "person_keypoints")
_STANDARD = re.compile(rf"({'|'.join(_KINDS)})_(.+)", re.IGNORECASE)
_OTHER_TASKS = ("captions_", "panoptic_", "stuff_")
_KEYS = re.compile(rb'"(images|annotations|categories|file_name|category_id)"\s*:')


@READERS.register("coco", task="detection", tracks_files=True, keeps_duplicates=True)
class Coco:
    """JSON files with images, annotations and categories"""

    def __init__(self, data: DataFolder) -> None:
        self._data = data
        self._siblings: dict[tuple[Path, str], dict[str, Path]] = {}
        # Any JSON file that is named as the data is read as COCO if nothing else fits, to say what it lacks.
        self.is_guess = bool(data.files(".json") and data.file and not _is_coco(data.sample(data.file)))
        files = [file for file in data.files(".json") if data.file or not file.name.lower().startswith(_OTHER_TASKS)]
        files = [file for file in files if data.file or _STANDARD.fullmatch(file.stem) or _is_coco(data.sample(file))]
        for file in with_damaged(data, files):
            kind, name = _kind_and_name(file)
            self._siblings.setdefault((file.parent, name), {})[kind] = file
        self.splits = name_splits(
            ((name, next(filter(None, map(kinds.get, _KINDS)))) for (_, name), kinds in self._siblings.items()),
            data.root,
        )

    def read(self, split: str, index: IndexBuilder) -> Index:
        file, wanted = self.splits[split], index.wanted
        if wanted.keypoints:
            file = self._siblings[file.parent, _kind_and_name(file)[1]].get("person_keypoints", file)
        self._data.watch(file)
        shapes = ShapeReader(wanted.masks, wanted.keypoints, wanted.contours, wanted.fields) if wanted.shapes else None
        return read_coco(file, shapes, index.findings, needs_files=True)


def _kind_and_name(file: Path) -> tuple[str, str]:
    standard = _STANDARD.fullmatch(file.stem)
    return (standard[1].lower(), standard[2]) if standard else (_KINDS[0], file.stem)


def _is_coco(sample: bytes) -> bool:
    """Tells a COCO file by its keys. A results file has only category_id, and Label Studio's notes only categories."""
    keys = set(_KEYS.findall(sample))
    # The sample misses the middle of a large file, so it may have only some of the top-level keys.
    has_objects = keys >= {b"annotations", b"category_id"}
    is_datumaro = b'"label_id"' in sample and b"category_id" not in keys
    if is_datumaro or sample.lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n").startswith(b"["):
        return False
    return has_objects or (len(keys) > 1 and bool(keys & {b"images", b"categories"}))
