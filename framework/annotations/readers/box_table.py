"""Reads a CSV or TSV table with a row for each box, as TensorFlow, Roboflow and Open Images have it."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from pathlib import Path

from framework.annotations.builder import IndexBuilder
from framework.annotations.class_names import distinct_names
from framework.annotations.folder import IMAGE_SUFFIXES
from framework.annotations.image_lookup import image_stems, stem_key
from framework.annotations.readers.coco.fields import class_name, flag, number
from framework.annotations.readers.csv_text import ROWS_LOOKED_AT, Row, heading, read_rows, stream_rows
from framework.annotations.readers.geometry import rectangle, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader
from framework.errors import UserError
from framework.registry import READERS

# The column headings that each field may have, in order of preference, without spaces or underscores.
_HEADINGS = {
    "file": ("filename", "filepath", "imagepath", "path", "file", "imagename", "image", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
}
_OPTIONAL = {
    "split": ("split", "set", "subset"),
    "width": ("width",),
    "height": ("height",),
    "crowd": ("isgroupof", "iscrowd"),
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_WITH_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@READERS.register("box_table", task="detection", tracks_files=True, fallback=True)
class BoxTable(ToolReader):
    """a CSV or TSV file with the columns `filename`, `class`, `xmin`, `ymin`, `xmax` and `ymax`, or Open Images'"""

    def files(self) -> list[Path]:
        return [file for file in self.data.files(".csv", ".tsv") if self._columns(self._first_rows(file))]

    def splits_in(self, file: Path) -> list[str]:
        if "split" not in self._columns(self._first_rows(file)):
            return []
        return sorted({record["split"].lower() for _, record in self._records(file)} - {""})

    def images_in(self, file: Path, index: IndexBuilder) -> Iterator[AnnotatedImage]:
        # Open Images stores fractions of the image's size, and class ids whose names are in another file.
        self.in_fractions = any(
            {"imageid", "labelname"} <= set(map(heading, cells)) for _, cells in self._first_rows(file)
        )
        if not self.in_fractions:
            return iter(self._images(file, lambda image: True, None))
        # Its tables have millions of images, of which most users fetch a part.
        stems, absent = image_stems(self.data, index.wanted.images), set()

        @functools.lru_cache(1)  # an image's rows are adjacent
        def is_here(image: str) -> bool:
            if image and stem_key(image) not in stems:
                absent.add(image)
            return image not in absent

        names = self._class_names()
        images = self._images(file, is_here, names)
        if absent and not images:
            raise ValueError(
                f"none of its {len(absent):,} images is here, such as {min(absent)}. Fetch some, or move it away"
            )
        if absent:
            index.repair(
                f"{file}: {len(absent):,} of its {len(absent) + len(images):,} images are not here, and were left out, "
                f"such as {min(absent)}."
            )
        if names:
            names = distinct_names(names, file, index.findings, {each.label for one in images for each in one.shapes})
            for image in images:
                image.shapes = [replace(each, label=names[each.label]) for each in image.shapes]
        return iter(images)

    def _images(
        self, file: Path, keeps: Callable[[str], bool], class_ids: Container[str] | None
    ) -> list[AnnotatedImage]:
        """Returns the images that `keeps` accepts by name, with their boxes. Each label has to be among `class_ids`."""

        @functools.cache
        def has_decimal_commas() -> bool:
            cells = (record[name] for _, record in self._records(file) for name in _CORNERS)
            return any(_WITH_COMMA.fullmatch(each) and not _MAYBE_THOUSANDS.fullmatch(each) for each in cells)

        def read_number(record: dict[str, str], name: str, default: str = "") -> float:
            text = record.get(name) or default
            # In pixels, 1,500 or 1.500 is a decimal number only if its mark is the one that the other numbers have.
            if not self.in_fractions and _MAYBE_THOUSANDS.fullmatch(text) and ("," in text) != has_decimal_commas():
                raise ValueError(
                    f"has the {name} {text!r}, which may be decimals or thousands. Save the table's numbers with "
                    "decimal points, and with no separator of thousands"
                )
            return number(text.replace(",", ".") if _WITH_COMMA.fullmatch(text) else text, name)

        images: dict[tuple[str, str], AnnotatedImage] = {}
        for line, record in self._records(file, keeps):
            try:
                image, split = record["file"], record.get("split", "").lower()
                if not image or ("split" in record and not split):
                    raise ValueError(f"has no {'split' if image else 'file'}")
                if (image, split) not in images:
                    found = None if image.lower().endswith(IMAGE_SUFFIXES) else self.image_named(image, file)
                    height, width = (round(read_number(record, side, "0")) for side in ("height", "width"))
                    images[image, split] = AnnotatedImage(found or image, size=(height, width), split=split)
                if any(record[name] for name in _CORNERS):  # else the image has no objects
                    corners = rectangle(*(read_number(record, name) for name in _CORNERS))
                    is_crowd = record.get("crowd") != "-1" and flag(record.get("crowd"), "crowd flag")  # -1: unknown
                    if class_ids is not None and record["class"] not in class_ids:
                        raise ValueError(f"has the class {record['class']!r}, which the class descriptions lack")
                    images[image, split].shapes.append(shape(record["class"], corners, crowd=is_crowd))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
        return list(images.values())

    def _first_rows(self, file: Path) -> list[Row]:
        try:
            return _add_headings(read_rows(self.data.sample(file, 4096).decode(errors="replace"))[:ROWS_LOOKED_AT])
        except csv.Error:
            return []

    def _columns(self, rows: list[Row]) -> dict[str, int]:
        """Returns each field's column, from the first row that has all the headings. A title may come before it."""
        for _, cells in rows:
            headings = list(map(heading, cells))
            found = {
                field: next((headings.index(name) for name in names if name in headings), -1)
                for field, names in (_HEADINGS | _OPTIONAL).items()
            }
            if min(found[field] for field in _HEADINGS) >= 0:
                return {field: column for field, column in found.items() if column >= 0}
        return {}

    def _records(
        self, file: Path, keeps: Callable[[str], bool] = lambda image: True
    ) -> Iterator[tuple[int, dict[str, str]]]:
        rest = stream_rows(self.data, file)
        rows = _add_headings(list(itertools.islice(rest, ROWS_LOOKED_AT)))
        first = next((place for place, row in enumerate(rows) if self._columns([row])), None)
        if first is None:
            raise UserError(f"{file} has no row of headings that its other rows fit.")
        columns, titles = self._columns([rows[first]]), rows[first][1]
        for line, cells in itertools.chain(rows[first + 1 :], rest):
            if len(cells) > len(titles):
                raise UserError(f"{file}:{line}: the row has {len(cells)} cells, under {len(titles)} headings.")
            padded = cells + [""] * (len(titles) - len(cells))
            if cells != titles and keeps(padded[columns["file"]]):
                yield line, {field: padded[column] for field, column in columns.items()}

    def _class_names(self) -> dict[str, str] | None:
        files = [each for each in self.data.files(".csv") if "classdescriptions" in heading(each.stem)]
        rows = (cells for file in files for _, cells in stream_rows(self.data, file) if len(cells) > 1)
        return {class_name(cells[0]): class_name(cells[1]) for cells in rows} if files else None


def _add_headings(rows: list[Row]) -> list[Row]:
    """Adds headings to a Keras RetinaNet table, which has none. Its rows are an image, two corners and a class."""
    cells = next((cells for _, cells in rows[:ROWS_LOOKED_AT] if len(cells) > 1), [""])
    is_retinanets = len(cells) == 6 and cells[0].lower().endswith(IMAGE_SUFFIXES)
    if is_retinanets and all(re.fullmatch(r"-?[\d.,]+", each) for each in cells[1:5]):
        return [(0, ["file", *_CORNERS, "class"]), *rows]
    return rows
