"""Parses an XML annotation file, refusing entity declarations."""

from pathlib import Path
from xml.etree import ElementTree

from framework.annotations.folder import DataFolder
from framework.errors import UserError

# XML cannot hold most control characters, even escaped. These tables swap them with Unicode's pictures of them.
XML_SAFE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
FROM_XML_SAFE = {picture: code for code, picture in XML_SAFE.items()}


def read_xml(data: DataFolder, file: Path, limit: int) -> ElementTree.Element:
    """Returns the root element of a file of at most `limit` bytes."""
    content = data.read_bytes(file, limit)
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise UserError(f"{file} declares XML entities, and the limit is none. Write their text out.")
    try:
        return ElementTree.fromstring(content.lstrip(b" \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not valid XML: {error}. Is it saved as UTF-8?") from None
