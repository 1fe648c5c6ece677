"""Splits the text of a CSV or TSV file into rows."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from framework.annotations import limits
from framework.annotations.folder import DataFolder
from framework.errors import UserError

Row = tuple[int, list[str]]  # a line number, and the cells

ROWS_LOOKED_AT = 50

_CHARACTERS_LOOKED_AT = 100_000


def heading(text: str) -> str:
    """Returns a column's title in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.lower())


def read_rows(text: str) -> list[Row]:
    """Returns the rows that are not empty, with their cells stripped."""
    return list(_rows(io.StringIO(text, newline=""), _delimiter(text[:_CHARACTERS_LOOKED_AT])))


def stream_rows(data: DataFolder, file: Path) -> Iterator[Row]:
    """Yields a file's rows as `read_rows` gives them, without holding the file in memory."""
    if data.watch(file) > limits.TABLE_BYTES:
        raise UserError(f"{file} is larger than {limits.TABLE_BYTES:,} bytes, the limit for a file of its kind.")
    try:
        with file.open(encoding="utf-8-sig", newline="") as opened:
            delimiter = _delimiter(opened.read(_CHARACTERS_LOOKED_AT))
            opened.seek(0)
            yield from _rows(opened, delimiter)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (csv.Error, OSError) as error:
        raise UserError(f"{file} cannot be read as a table: {error}.") from None


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped:
            yield reader.line_num, stripped


def _delimiter(text: str) -> str:
    """Returns the delimiter that splits the most rows. A comma loses ties, being the likeliest to be in a label."""

    def split_rows(delimiter: str) -> int:
        rows = _rows(io.StringIO(text, newline=""), delimiter)
        return sum(len(cells) > 1 for _, cells in itertools.islice(rows, ROWS_LOOKED_AT))

    return max("\t;,", key=split_rows)
