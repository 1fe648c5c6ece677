"""Decides whether a table's cells hold several tags each, or one class name of several words."""

import re
from collections import Counter
from collections.abc import Collection

from framework.annotations.readers.coco.fields import class_name

_SEPARATORS = ("|", ";", ",", " ")
_TAG_HEADINGS, _CLASS_HEADINGS = ("tags", "tag"), ("class", "classname")


def split_tags(cell: str, separator: str) -> list[str]:
    """Returns a cell's tags. It may be a list as Python prints it."""
    parts = cell.removeprefix("[").removesuffix("]").split(separator)
    return list(filter(None, (class_name(re.sub(r"^\s*(['\"])(.*)\1\s*$", r"\2", part)) for part in parts)))


def tag_separator(cells: Collection[str], heading: str) -> str | None:
    """Returns the separator between tags, given a column's distinct cells, or None if each cell is one class."""
    if heading in _CLASS_HEADINGS:
        return None
    if cells and all(cell.startswith("[") and cell.endswith("]") for cell in cells):
        return "," if any("," in cell for cell in cells) else "|"
    counts = {each: sum(each in cell for cell in cells) for each in _SEPARATORS}
    separator = next((each for each, count in counts.items() if 3 * count > max(counts.values())), None)
    if separator is None:
        return None
    parts = [set(split_tags(cell, separator)) for cell in cells]
    uses = Counter(tag for tags in parts for tag in tags)
    several = [tags for tags in parts if len(tags) > 1]
    varies = len(set(map(len, parts))) > 1 and max(uses.values()) > 1
    if heading in _TAG_HEADINGS:
        return separator if separator != " " or varies else None
    if separator == "," and not varies:  # `apple, ripe` and `0,5`
        return None
    # `apple scab` shares words with other classes too, so a word is a tag only if it is also a label alone.
    alone = {tag for tags in parts if len(tags) == 1 for tag in tags} | set(filter(str.isdecimal, uses))
    known = alone if separator == " " else alone | {tag for tag, count in uses.items() if count > 1}
    composed = sum(tags <= known for tags in several)
    return separator if composed > max(len(several) / 2, separator == " " and len(cells) > 3) else None
