"""Reads a CSV or TSV table that gives each image's label."""

import csv
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from framework.annotations.builder import IndexBuilder, in_natural_order
from framework.annotations.class_names import distinct_names
from framework.annotations.folder import ARRAY_SUFFIX, IMAGE_SUFFIXES, PHOTO_SUFFIXES, DataFolder
from framework.annotations.readers.coco.fields import class_name
from framework.annotations.readers.csv_text import ROWS_LOOKED_AT, Row, heading, read_rows
from framework.annotations.readers.damaged import with_damaged
from framework.annotations.readers.tags import split_tags, tag_separator
from framework.annotations.splits import is_role_name, name_splits, role_of
from framework.errors import UserError, some_of
from framework.registry import READERS

# Column headings in order of preference, without spaces or underscores.
_FILE_HEADINGS = (
    *("filepath", "imagepath", "filepaths", "path", "filename", "filenames", "file", "imagefile", "imagename"),
    *("image", "img", "imageid", "imgid", "idcode", "fname", "name", "id"),
)
_LABEL_HEADINGS = (
    *("label", "labels", "labelname", "class", "classname", "category", "categoryname", "choice", "target"),
    *("classid", "labelid", "categoryid", "classes", "categories", "tags", "tag"),
)
_SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "isvalid")
_SPLIT_OF_FLAG = {"false": "train", "0": "train", "true": "val", "1": "val"}  # for fastai's `is_valid`
_BOX_HEADINGS = {"xmin", "x1", "bbox", "bboxx", "xcenter", "regionshapeattributes"}
_MIN_ROWS_FOR_ID_WARNING = 10
_EXAMPLE = "A table has the columns `file` and `label`, and may have `split`."


@dataclass(frozen=True)
class _Columns:
    """Where a table's fields are. If there is no `label` column, `one_hot` maps column numbers to class names."""

    first_row: int
    width: int
    file: int
    label: int | None
    split: int | None
    is_split_a_flag: bool
    one_hot: dict[int, str]
    label_heading: str


@READERS.register("table", task="classification", tracks_files=True)
class Table:
    """a CSV or TSV file with the columns `file` and `label`"""

    def __init__(self, data: DataFolder) -> None:
        self._data = data
        files = data.files(".csv", ".tsv")
        files = [
            file for file in files if data.file or ("submission" not in file.name.lower() and self._is_table(file))
        ]
        self.splits = name_splits(((file.stem, file) for file in with_damaged(data, files)), data.root)
        self._split_values: dict[str, str] = {}  # for a split that is part of a file, its value in the split column
        for name, file in list(self.splits.items()):
            values = self._split_values_in(file)
            # With several tables, such a column may only record the images' source, so it must name two roles.
            if values and (len(files) == 1 or len({role_of(value) for value in values} - {None}) > 1):
                del self.splits[name]
                for value in values:
                    own = f"{name}/{value}" if value in self.splits else value
                    self.splits[own], self._split_values[own] = file, value

    def read(self, split: str, index: IndexBuilder) -> None:
        file, value = self.splits[split], self._split_values.get(split)
        rows, columns = self._parse(file)
        columns = replace(columns, one_hot=distinct_names(columns.one_hot, file, index.findings))
        separator = self._separator(file, rows, columns)
        has_tags = separator is not None or any(len(_one_hot_labels(cells, columns)) > 1 for _, cells in rows)
        labels: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
        classes, repeats = set(columns.one_hot.values()), 0
        for number, cells in rows:
            try:
                name, own = _file_and_labels(cells, columns, separator, has_tags)
                if value and not _split_of(cells, columns):
                    raise ValueError("has no split.")
            except ValueError as error:
                index.error(f"{file}:{number}: the row {error}")
                continue
            classes.update(own)
            if not value or _split_of(cells, columns) == value:
                repeats += labels[name].setdefault(own, number) != number
        for label in in_natural_order(classes):
            index.add_class(label)
        index.declares_classes = bool(columns.one_hot)
        for name, lines in labels.items():
            if len(lines) > 1:
                given = some_of(f"{' '.join(own)!r} on line {number}" for own, number in lines.items())
                index.error(f"{file}: {name} has several labels, {given}. An image has one row.")
            index.add_image(name, list(next(iter(lines))))
        if len(classes) == len(rows) >= _MIN_ROWS_FOR_ID_WARNING and not has_tags:
            index.repair(
                f"{file}: each of its {len(rows)} rows has a class of its own, such as {min(classes)[:40]!r}. "
                "Does that column hold ids or boxes, and not labels?"
            )
        if repeats:
            index.repair(f"{file}: {repeats} rows repeat another, and were left out.")

    def _separator(self, file: Path, rows: list[Row], columns: _Columns) -> str | None:
        """Returns the separator of tags, or None. All splits' labels decide it, so that all are read alike."""
        cells = {_cell(each, columns.label) for _, each in rows} - {""}
        for other in set(self.splits.values()) - {file} if re.search(r"[|;, \[]", "".join(cells)) else ():
            with suppress(UserError):
                other_rows, theirs = self._parse(other)
                cells |= {_cell(each, theirs.label) for _, each in other_rows} - {""}
        return tag_separator(cells, columns.label_heading)

    def _split_values_in(self, file: Path) -> list[str]:
        sample = self._data.sample(file, 4096)
        if not (_has_heading(sample, _SPLIT_HEADINGS) or any(map(is_role_name, _cells_in(sample)))):
            return []
        rows, columns = self._parse(file)
        return sorted({_split_of(cells, columns) for _, cells in rows} - {""})

    def _is_table(self, file: Path) -> bool:
        """Returns whether the file looks like a table of images and labels, and not of boxes or class names."""
        sample = self._data.sample(file, 4096)
        has_images = any(suffix.encode() in sample.lower() for suffix in PHOTO_SUFFIXES)
        if not has_images and ARRAY_SUFFIX.encode() in sample.lower():
            has_images = any(name.lower().endswith(ARRAY_SUFFIX) for name in self._data.image_names())
        has_ids = _has_heading(sample, _FILE_HEADINGS[:-2] + _FILE_HEADINGS[-1:]) and self._names_an_image(sample)
        has_columns = any(mark in sample for mark in (b",", b";", b"\t"))
        return has_columns and (has_images or has_ids) and not _has_heading(sample, tuple(_BOX_HEADINGS))

    def _names_an_image(self, sample: bytes) -> bool:
        cells = _cells_in(sample)
        return any(os.path.splitext(name)[0] in cells for name in self._data.image_names())

    def _parse(self, file: Path) -> tuple[list[Row], _Columns]:
        text = self._data.read_text(file)
        try:
            rows = read_rows(text)
            columns = _find_columns(rows)
        except (csv.Error, ValueError) as error:
            raise UserError(f"{file}: {str(error).rstrip('.')}. {_EXAMPLE}") from None
        titles = rows[columns.first_row - 1][1] if columns.first_row else None
        return [row for row in rows[columns.first_row :] if row[1] != titles], columns


def _cells_in(sample: bytes) -> set[str]:
    return set(re.split(r'\s*[,;\t\r\n"]\s*', sample.decode(errors="replace")))


def _has_heading(sample: bytes, headings: tuple[str, ...]) -> bool:
    """Returns whether the heading row has one of `headings`. Later rows do not count: a label may be any word."""
    for line in sample.decode(errors="replace").splitlines()[:ROWS_LOOKED_AT]:
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t]", line)]
        if any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
            break
        if not (found := set(map(heading, cells))).isdisjoint(headings):
            return True
        if len(cells) > 1 and not found.isdisjoint(_FILE_HEADINGS):
            break
    return False


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _split_of(cells: list[str], columns: _Columns) -> str:
    value = _cell(cells, columns.split).lower()
    return _SPLIT_OF_FLAG.get(value, value) if columns.is_split_a_flag else value


def _is_split_column(rows: list[Row], column: int) -> bool:
    return all(is_role_name(_cell(cells, column)) for _, cells in rows)


def _is_one_hot(rows: list[Row], columns: list[int]) -> bool:
    marks = (sorted(_cell(cells, each).removesuffix(".0") for each in columns) for _, cells in rows)
    expected = ["0"] * (len(columns) - 1) + ["1"]
    return len(columns) > 1 and all(each == expected for each in marks)


def _find_columns(all_rows: list[Row]) -> _Columns:
    """Works out which column is which. A title may come before the headings, and there may be no headings."""
    rows = all_rows[:ROWS_LOOKED_AT]
    has_photos = any(cell.lower().endswith(PHOTO_SUFFIXES) for _, cells in rows for cell in cells)
    is_image = [
        [cell.lower().endswith(PHOTO_SUFFIXES if has_photos else IMAGE_SUFFIXES) for cell in cells] for _, cells in rows
    ]
    first = next((place for place, marks in enumerate(is_image) if any(marks) and len(marks) > 1), None)
    above = range(len(rows) if first is None else first)
    named = [
        place for place in above if len(rows[place][1]) > 1 and set(map(heading, rows[place][1])) & {*_FILE_HEADINGS}
    ]
    place = named[0] if named else first - 1 if first and len(rows[first - 1][1]) >= len(rows[first][1]) else None
    if place is None and first is None:
        raise ValueError("no column has image files")
    start = first or 0 if place is None else place + 1
    titles = [""] * len(rows[start][1]) if place is None else rows[place][1]
    headings = list(map(heading, titles))
    if boxes := _BOX_HEADINGS.intersection(headings):
        raise ValueError(
            f"it has the column {min(boxes)}, but not all of a box's: filename, class, xmin, ymin, xmax and ymax"
        )

    def column(names: tuple[str, ...], among: list[int]) -> int | None:
        return next((each for name in names for each in among if _cell(headings, each) == name), None)

    all_columns = list(range(len(headings)))
    with_images = all_columns if first is None else [each for each, mark in enumerate(is_image[first]) if mark]
    file = next(each for each in (column(_FILE_HEADINGS, with_images), with_images[0]) if each is not None)
    split = column(_SPLIT_HEADINGS, all_columns)
    if split is None and len(all_columns) > 2:
        unnamed = (each for each in all_columns if headings[each] not in _LABEL_HEADINGS)
        split = next((each for each in unnamed if _is_split_column(all_rows[start:], each)), None)
    rest = [each for each in all_columns if each not in (file, split) and (headings[each] or place is None)]
    label = rest[0] if len(rest) == 1 else column(_LABEL_HEADINGS, rest)
    if label is not None and _is_one_hot(all_rows[start:], rest):
        label = None  # a class may be called `target`
    values = {_cell(cells, each) for _, cells in rows[start:] for each in rest}
    if label is None and not (rest and place is not None and values <= {"0", "1", "0.0", "1.0"}):
        raise ValueError(f"none of its columns is plainly the label: {some_of(map(repr, titles), 10)}")
    one_hot = {each: class_name(titles[each]) for each in rest} if label is None else {}
    return _Columns(
        start, len(headings), file, label, split, _cell(headings, split) == "isvalid", one_hot, _cell(headings, label)
    )


def _one_hot_labels(cells: list[str], columns: _Columns) -> list[str]:
    return [name for column, name in columns.one_hot.items() if _cell(cells, column) not in ("0", "0.0", "")]


def _file_and_labels(
    cells: list[str], columns: _Columns, separator: str | None, has_tags: bool
) -> tuple[str, tuple[str, ...]]:
    if len(cells) > columns.width:
        raise ValueError(
            f"has {len(cells)} cells, and the first has {columns.width}. Put a label with a comma in quotes."
        )
    name, text = _cell(cells, columns.file), class_name(_cell(cells, columns.label))
    labels = split_tags(text, separator) if separator else _one_hot_labels(cells, columns) or ([text] if text else [])
    if not (name and (labels or has_tags)):
        raise ValueError(f"has no {'label' if name else 'file'}. Fill it in, or remove the row.")
    if "\n" in text:
        raise ValueError("has a label of several lines. Is a closing quote missing?")
    return name, tuple(labels)
