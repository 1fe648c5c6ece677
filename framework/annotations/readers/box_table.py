"""Reads a CSV or TSV table with a row for each box, as TensorFlow, Roboflow and Open Images have it."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from framework.annotations.folder import IMAGE_SUFFIXES
from framework.annotations.readers.coco.fields import flag, number
from framework.annotations.readers.csv_text import ROWS_LOOKED_AT, Row, heading, read_rows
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


@READERS.register("box_table", task="detection", tracks_files=True, fallback=True)
class BoxTable(ToolReader):
    """a CSV or TSV file with the columns `filename`, `class`, `xmin`, `ymin`, `xmax` and `ymax`, or Open Images'"""

    def files(self) -> list[Path]:
        return [file for file in self.data.files(".csv", ".tsv") if self._columns(self._first_rows(file))]

    def splits_in(self, file: Path) -> list[str]:
        if "split" not in self._columns(self._first_rows(file)):
            return []
        return sorted({record["split"].lower() for _, record in self._records(file)} - {""})

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        # Open Images stores fractions of the image's size, and class ids whose names are in another file.
        self.in_fractions = any(
            {"imageid", "labelname"} <= set(map(heading, cells)) for _, cells in self._first_rows(file)
        )
        names = self._class_names() if self.in_fractions else None
        images: dict[tuple[str, str], AnnotatedImage] = {}
        for line, record in self._records(file):
            try:
                image, split = record["file"], record.get("split", "").lower()
                if not image or ("split" in record and not split):
                    raise ValueError(f"has no {'split' if image else 'file'}")
                if (image, split) not in images:
                    found = None if image.lower().endswith(IMAGE_SUFFIXES) else self.image_named(image, file)
                    height, width = (round(number(record.get(side) or 0, side)) for side in ("height", "width"))
                    images[image, split] = AnnotatedImage(found or image, size=(height, width), split=split)
                if any(record[name] for name in _CORNERS):  # else the image has no objects
                    corners = rectangle(*(number(record[name], name) for name in _CORNERS))
                    is_crowd = record.get("crowd") != "-1" and flag(record.get("crowd"), "crowd flag")  # -1: unknown
                    if names is not None and record["class"] not in names:
                        raise ValueError(f"has the class {record['class']!r}, which the class descriptions lack")
                    label = names[record["class"]] if names else record["class"]
                    images[image, split].shapes.append(shape(label, corners, crowd=is_crowd))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
        yield from images.values()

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

    def _records(self, file: Path) -> Iterator[tuple[int, dict[str, str]]]:
        rows = self._rows(file)
        first = next((place for place, row in enumerate(rows[:ROWS_LOOKED_AT]) if self._columns([row])), None)
        if first is None:
            raise UserError(f"{file} has no row of headings that its other rows fit.")
        columns, titles = self._columns([rows[first]]), rows[first][1]
        for line, cells in rows[first + 1 :]:
            if len(cells) > len(titles):
                raise UserError(f"{file}:{line}: the row has {len(cells)} cells, under {len(titles)} headings.")
            if cells != titles:
                yield line, {field: "".join(cells[column : column + 1]) for field, column in columns.items()}

    def _class_names(self) -> dict[str, str] | None:
        files = [each for each in self.data.files(".csv") if "classdescriptions" in heading(each.stem)]
        return (
            {cells[0]: cells[1] for file in files for _, cells in self._rows(file) if len(cells) > 1} if files else None
        )

    def _rows(self, file: Path) -> list[Row]:
        try:
            return _add_headings(read_rows(self.data.read_text(file)))
        except csv.Error as error:
            raise UserError(f"{file} cannot be read as a table: {error}.") from None


def _add_headings(rows: list[Row]) -> list[Row]:
    """Adds headings to a Keras RetinaNet table, which has none. Its rows are an image, two corners and a class."""
    cells = next((cells for _, cells in rows[:ROWS_LOOKED_AT] if len(cells) > 1), [""])
    is_retinanets = len(cells) == 6 and cells[0].lower().endswith(IMAGE_SUFFIXES)
    if is_retinanets and all(re.fullmatch(r"-?[\d.]+", each) for each in cells[1:5]):
        return [(0, ["file", *_CORNERS, "class"]), *rows]
    return rows
