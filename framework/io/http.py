"""Downloads a file over HTTP. It gets its final name only once it is complete."""

import base64
import hashlib
import http.client
import shutil
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from framework.errors import UserError

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Checksum:
    """Holds a file's expected hash. `digest` is in hexadecimal, and may be only a prefix."""

    algorithm: str
    digest: str

    def matches(self, path: Path) -> bool:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, lambda: hashlib.new(self.algorithm, usedforsecurity=False))
        return actual.hexdigest().startswith(self.digest)


def fetch(url: str, path: Path, checksum: Checksum | None = None) -> None:
    """Downloads to `path`, unless it is there already. With a checksum, a download that broke off is continued."""
    if path.is_file() and (checksum is None or checksum.matches(path)):
        return
    if path.exists():
        raise UserError(f"{path} is not the file at {url}, or is damaged. Move it away, and run the command again.")
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without a checksum, nothing would show that the two halves came from different files.
        _receive(url, partial, partial.stat().st_size if checksum and partial.exists() else 0)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise UserError(f"{url} could not be downloaded: {error}. Run the command again to retry.") from None
    if checksum and not checksum.matches(partial):
        partial.unlink()
        raise UserError(
            f"{url} does not have the {checksum.algorithm} checksum {checksum.digest}, and was discarded. "
            "Run the command again to retry."
        )
    partial.replace(path)


def _receive(url: str, partial: Path, offset: int) -> None:
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")  # urllib takes no name and password from a URL
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        secret = urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(secret).decode()}")
    if offset:
        request.add_header("Range", f"bytes={offset}-")
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if offset and error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to send
        raise
    offset = offset if response.status == http.client.PARTIAL_CONTENT else 0
    length = response.headers.get("Content-Length")
    total = offset + int(length) if length else None
    with (
        response,
        partial.open("ab" if offset else "wb") as file,
        tqdm.wrapattr(file, "write", total=total, initial=offset, desc=partial.stem) as counted,
    ):
        shutil.copyfileobj(response, counted, 1 << 20)
    if total is not None and partial.stat().st_size != total:
        raise OSError(f"the connection ended after {partial.stat().st_size:,} of {total:,} bytes")
