"""A CSV or TSV table with a row for each box: TensorFlow's, Roboflow's and Open Images'."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from framework.annotations.folder import IMAGE_SUFFIXES
from framework.annotations.readers.coco.fields import flag, number
from framework.annotations.readers.csv_text import Row, heading, read_rows
from framework.annotations.readers.pages import Page, PageReader, rectangle, shape
from framework.errors import UserError
from framework.registry import READERS

# For each field, its headings in the order of preference, without spaces or underscores.
_HEADINGS = {
    "file": ("filename", "filepath", "imagepath", "path", "file", "imagename", "image", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category"),
    **{
        corner: (corner, short)
        for corner, short in zip(("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), strict=True)
    },
}
_OPTIONAL = {
    "split": ("split", "set", "subset"),
    "width": ("width",),
    "height": ("height",),
    "crowd": ("isgroupof", "iscrowd"),
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


@READERS.register("box_table", task="detection", tracks_files=True, fallback=True)
class BoxTable(PageReader):
    """a CSV or TSV file with the columns `filename`, `class`, `xmin`, `ymin`, `xmax` and `ymax`, or Open Images'"""

    def files(self) -> list[Path]:
        return [file for file in self.data.files(".csv", ".tsv") if self._columns(self._first_rows(file))]

    def splits_in(self, file: Path) -> list[str]:
        if "split" not in self._columns(self._first_rows(file)):
            return []
        return sorted({record["split"].lower() for _, record in self._records(file)} - {""})

    def pages(self, file: Path) -> Iterator[Page]:
        # Open Images has shares of the image's sides, and ids for the classes that another file names.
        self.in_fractions = any(
            {"imageid", "labelname"} <= set(map(heading, cells)) for _, cells in self._first_rows(file)
        )
        names = self._class_names() if self.in_fractions else None
        pages: dict[tuple[str, str], Page] = {}
        for line, record in self._records(file):
            try:
                image, split = record["file"], record.get("split", "").lower()
                if not image or ("split" in record and not split):
                    raise ValueError(f"has no {'split' if image else 'file'}")
                if (image, split) not in pages:
                    found = None if image.lower().endswith(IMAGE_SUFFIXES) else self.image_named(image, file)
                    height, width = (round(number(record.get(side) or 0, side)) for side in ("height", "width"))
                    pages[image, split] = Page(found or image, size=(height, width), split=split)
                if any(record[name] for name in _CORNERS):  # else the image has no objects
                    corners = rectangle(*(number(record[name], name) for name in _CORNERS))
                    is_crowd = record.get("crowd") != "-1" and flag(record.get("crowd"), "crowd flag")  # -1: unknown
                    if names is not None and record["class"] not in names:
                        raise ValueError(f"has the class {record['class']!r}, which the class descriptions lack")
                    label = names[record["class"]] if names else record["class"]
                    pages[image, split].shapes.append(shape(label, corners, crowd=is_crowd))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
        yield from pages.values()

    def _first_rows(self, file: Path) -> list[Row]:
        try:
            return _with_headings(read_rows(self.data.sample(file, 4096).decode(errors="replace"))[:50])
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
        first = next((place for place, row in enumerate(rows[:50]) if self._columns([row])), None)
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
            return _with_headings(read_rows(self.data.read_text(file)))
        except csv.Error as error:
            raise UserError(f"{file} cannot be read as a table: {error}.") from None


def _with_headings(rows: list[Row]) -> list[Row]:
    """Gives them to Keras RetinaNet's table, which has none: an image, two corners and a class."""
    cells = next((cells for _, cells in rows[:50] if len(cells) > 1), [""])
    is_retinanets = len(cells) == 6 and cells[0].lower().endswith(IMAGE_SUFFIXES)
    if is_retinanets and all(re.fullmatch(r"-?[\d.]+", each) for each in cells[1:5]):
        return [(0, ["file", *_CORNERS, "class"]), *rows]
    return rows
