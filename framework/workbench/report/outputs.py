"""Writes a comparison as the kinds of file that `report` makes, and logs its verdicts."""

from pathlib import Path
from typing import TYPE_CHECKING

from framework.errors import UserError
from framework.io.files import has_mark, require_ours, write_text
from framework.runtime.log import logger

if TYPE_CHECKING:
    from framework.workbench.report.comparison import Comparison

# By suffix, what shows that a file is an earlier report.
_MARKS = {
    ".html": rb"Visionrig report</title>",
    ".htm": rb"Visionrig report</title>",
    ".csv": rb'\A"setting","seeds",',
    ".md": rb"\A<!-- Visionrig report -->.*(?:\r?\n)+(?:\|.*\n)+\r?\n.*\n?\Z",
    ".tex": rb"(?s)\A% Visionrig report(?:(?!\\end\{table\}).)*\\end\{table\}\s*\Z",
}


def check_output(file: Path) -> None:
    """Refuses a file of an unknown kind, or one that is there and is not a report."""
    if file.suffix.lower() not in _MARKS or file.is_dir():
        raise UserError(
            f"--output: {file} is a folder, or its name does not end in .html, .csv, .md or .tex. Try report.html."
        )
    if not (folder := next(each for each in file.parents if each.exists())).is_dir():
        raise UserError(f"--output: {file} cannot be written: {folder} is not a folder.")
    require_ours(file, lambda each: has_mark(each, _MARKS[file.suffix.lower()]), "Give another --output.")


def write_output(file: Path, comparison: "Comparison", with_images: bool = True) -> None:
    """Writes the page or the table that the file's suffix stands for."""
    from framework.workbench.report.page import render
    from framework.workbench.report.paper_table import as_csv, as_latex, as_markdown

    as_table = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}.get(file.suffix.lower())
    text = as_table(comparison) if as_table else render(comparison, with_images)
    try:
        write_text(file, text.encode(errors="replace").decode())  # a folder's name need not be UTF-8
    except OSError as error:
        raise UserError(f"--output: {file} cannot be written: {error.strerror}.") from None


def log_verdicts(comparison: "Comparison") -> None:
    for verdict in comparison.verdicts:
        for note in verdict.notes:
            logger.warning(f"{verdict.run.name}: {note}")
        logger.info(verdict.sentence)
