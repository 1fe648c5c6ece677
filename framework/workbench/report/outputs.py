"""Writes a comparison as the kinds of file that `report` makes, and logs its verdicts."""

from pathlib import Path
from typing import TYPE_CHECKING

from framework.errors import UserError
from framework.io.edits import has_content, is_replaceable, numbered, require_replaceable, write_editable
from framework.io.files import has_mark
from framework.runtime.log import logger

if TYPE_CHECKING:
    from framework.workbench.report.comparison import Comparison

_PAGES, _TABLES = (".html", ".htm"), (".csv", ".md", ".tex")


def check_output(file: Path) -> None:
    """Refuses a file of an unknown kind, or in a place that cannot hold one."""
    if file.suffix.lower() not in (*_PAGES, *_TABLES) or file.is_dir():
        raise UserError(
            f"--output: {file} is a folder, or its name does not end in .html, .csv, .md or .tex. Try report.html."
        )
    if not (folder := next(each for each in file.parents if each.exists())).is_dir():
        raise UserError(f"--output: {file} cannot be written: {folder} is not a folder.")


def write_outputs(files: list[Path], comparison: "Comparison", with_images: bool = True) -> None:
    """Writes the page or the table that each file's suffix stands for, or none if any file has a user's text."""
    contents = {file: _render(file, comparison, with_images) for file in files}
    for file, content in contents.items():
        if not has_content(file, content):
            require_replaceable(file, _is_page)
    try:
        for file, content in contents.items():
            write_editable(file, content)
    except OSError as error:
        raise UserError(f"--output: {file} cannot be written: {error.strerror}.") from None


def avoid_edited(file: Path) -> Path:
    """Returns the file or, if that may have a user's text, another name beside it."""
    if is_replaceable(file, _is_page):
        return file
    other = next(filter(is_replaceable, numbered(file, "new")))
    logger.warning(f"{file} may have been edited, and is left as it is. The new one is {other.name}.")
    return other


def adopt_tables(files: list[Path], comparison: "Comparison") -> None:
    """Records as unedited each table that is just what `comparison` gives. Earlier releases kept no digest."""
    for file in files:
        if has_content(file, content := _render(file, comparison)):
            write_editable(file, content)


def log_verdicts(comparison: "Comparison") -> None:
    for verdict in comparison.verdicts:
        for note in verdict.notes:
            logger.warning(f"{verdict.run.name}: {note}")
        logger.info(verdict.sentence)


def _render(file: Path, comparison: "Comparison", with_images: bool = True) -> bytes:
    from framework.workbench.report.page import render
    from framework.workbench.report.paper_table import as_csv, as_latex, as_markdown

    as_table = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}.get(file.suffix.lower())
    text = as_table(comparison) if as_table else render(comparison, with_images)
    return text.encode(errors="replace")  # a folder's name need not be UTF-8


def _is_page(file: Path) -> bool:
    return file.suffix.lower() in _PAGES and has_mark(file, rb"Visionrig report</title>")
