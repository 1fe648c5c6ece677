"""Refers to images that are stored one after another in a larger file, called a pack."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Member:
    """An image stored at `offset` in the file `pack`. Messages call it `name`."""

    name: str
    pack: str
    offset: int
    length: int
    content_hash: int

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        with open(self.pack, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


def short_hash(digest: "hashlib._Hash") -> int:
    """Returns the first 64 bits of a SHA-256, which identify an image's content."""
    return int.from_bytes(digest.digest()[:8], signed=True)
