"""Reads Create ML's JSON: one file for the dataset or, as labelImg writes it, one for each image."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from framework.annotations.readers.geometry import rectangle, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader
from framework.registry import READERS

_KEYS_OF_OTHERS = re.compile(rb'"(result|images|categories|category_id)"\s*:')


class _Box(msgspec.Struct):
    """A box whose `x` and `y` are its centre."""

    x: float
    y: float
    width: float
    height: float


class _Object(msgspec.Struct):
    label: str | int
    coordinates: _Box


class _Record(msgspec.Struct):
    """One image's record. Apple's documentation uses both spellings of each key."""

    image: str = ""
    imagefilename: str = ""
    annotations: list[_Object] = []
    annotation: list[_Object] = []


@READERS.register("createml", task="detection", tracks_files=True, fallback=True)
class CreateMl(ToolReader):
    """Create ML's JSON, with `coordinates`"""

    def files(self) -> list[Path]:
        if not self.sniff([".json"], b'"image', b'"annotation', b'"coordinates"'):
            return []
        # A file with no objects has no `coordinates`. Label Studio's and COCO's files have the other two words too.
        alike = self.sniff([".json"], b'"image', b'"annotation')
        return [
            file
            for file, sample in zip(alike, map(self.data.sample, alike), strict=True)
            if b'"coordinates"' in sample or not _KEYS_OF_OTHERS.search(sample)
        ]

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        records: list[_Record] = self.read_json(file, list[_Record])
        for record in records:
            item = AnnotatedImage(record.image or record.imagefilename)
            for each in (*record.annotations, *record.annotation):
                x, y, width, height = msgspec.structs.astuple(each.coordinates)
                item.shapes.append(
                    shape(each.label, rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2))
                )
            yield item
