"""Warns of a validation split that is in the data's folder, but from which no reader gets labels."""

import re

from framework.annotations.findings import Findings
from framework.annotations.folder import DataFolder
from framework.errors import some_of

_VALIDATION = re.compile(r"(val|valid|validation)\d*([-_.]|$)", re.IGNORECASE)
_NOT_DATA = (".py", ".ipynb", ".sh", ".md", ".log", ".cache")


def warn_of_unread_validation(data: DataFolder, findings: Findings) -> None:
    """Names the files and folders that are called a validation split, for data that is read as having none."""
    found = [
        folder / name
        for folder, listing in (() if data.file else data.walk(data.root, 2))
        for name in (*listing.folders, *(() if listing.images and folder != data.root else listing.others))
        if _VALIDATION.match(name) and not name.lower().endswith(_NOT_DATA)
    ]
    if found:
        findings.repair(
            f"No labels were read from {some_of(found)}, so the data counts as having no validation split. Is a file "
            "missing, empty or in another format?"
        )
