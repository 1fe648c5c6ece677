"""Splits the text of a CSV or TSV file into rows."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

Row = tuple[int, list[str]]  # a line number, and the cells

ROWS_LOOKED_AT = 50


def heading(text: str) -> str:
    """Returns a column's title in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.lower())


def read_rows(text: str) -> list[Row]:
    """Returns the rows that are not empty, with their cells stripped."""
    return list(_rows(text, _delimiter(text)))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        if stripped:
            yield reader.line_num, stripped


def _delimiter(text: str) -> str:
    """Returns the delimiter that splits the most rows. A comma loses ties, being the likeliest to be in a label."""

    def split_rows(delimiter: str) -> int:
        return sum(len(cells) > 1 for _, cells in itertools.islice(_rows(text[:100_000], delimiter), ROWS_LOOKED_AT))

    return max("\t;,", key=split_rows)
