"""Caches indexes on disk, outside the dataset's folder.

A cache file is a zip of a JSON header and each array's bytes. The zip's CRCs reveal a damaged file.
"""

import dataclasses
import hashlib
import json
import os
import re
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from framework.annotations.findings import Findings
from framework.annotations.folder import DataFolder
from framework.annotations.index import FieldTable, Index, PackedBytes, Shapes
from framework.io.files import atomic_write
from framework.runtime.log import logger
from framework.version import __version__

CACHE_VARIABLE = "VISIONRIG_CACHE"

_FORMAT = 5  # raise it when the file format, or a check or repair that all readers share, changes
_CACHE_FILE_NAME = re.compile(r"\.?[0-9a-f]{32}\.(zip|pixels|npy|pack)(\.partial)?")
_UNUSED_SECONDS = 30 * 24 * 3600

Reading = tuple[Index | None, Findings]


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or os.path.join(base, "visionrig")))


def cache_file(kind: str, key: object, suffix: str) -> Path:
    """Returns the path of the cache entry for `key`, in the subfolder `kind`."""
    return cache_folder() / kind / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}{suffix}"


def load_or_read(key: str, data: DataFolder, read: Callable[[], Reading]) -> Reading:
    """Returns the cached index if it is up to date. Otherwise calls `read` and caches the result.

    One process reads while the others that share the cache wait. A result with errors is not cached.
    """
    file = cache_file("indexes", (_FORMAT, __version__, key), ".zip")
    if found := _load(file, data):
        return found
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
            if found := _load(file, data):
                return found
        index, findings = read()
        if index is not None and not findings.error_count:
            try:
                _save(file, index, findings, data)
                drop_unused(file.parent)
            except OSError as error:
                logger.info(
                    f"The index is not cached: {file.parent}: {error.strerror}. {CACHE_VARIABLE} names another."
                )
        return index, findings


def _save(file: Path, index: Index, findings: Findings, data: DataFolder) -> None:
    def serialize(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return {"array": serialize(value.tobytes()), "type": value.dtype.str, "shape": value.shape}
        if isinstance(value, bytes):
            archive.writestr(name := str(len(archive.filelist)), value)
            return name
        if isinstance(value, PackedBytes):
            return {"buffer": serialize(value.buffer), "starts": serialize(value.starts)}
        if dataclasses.is_dataclass(value):
            return {each.name: serialize(getattr(value, each.name)) for each in dataclasses.fields(value)}
        if isinstance(value, dict | frozenset):
            return list(value.items() if isinstance(value, dict) else value)
        return str(value) if isinstance(value, Path) else value

    with atomic_write(file) as partial, zipfile.ZipFile(partial, "w") as archive:
        header = {"format": _FORMAT, "stamps": data.stamps, "repairs": findings.repairs, "index": serialize(index)}
        archive.writestr("header.json", json.dumps(header))


def _load(file: Path, data: DataFolder) -> Reading | None:
    def deserialize(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return np.frombuffer(archive.read(value["array"]), value["type"]).reshape(value["shape"])
        if "buffer" in value:
            return PackedBytes.of(archive.read(value["buffer"]), deserialize(value["starts"]))
        return {name: deserialize(item) for name, item in value.items()}

    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("header.json"))
            if not data.is_unchanged(header["stamps"]):
                return None
            fields = deserialize(header["index"])
        for pack in map(Path, fields["packs"]):
            if pack.suffix == ".pack":
                os.utime(pack)  # so that it is kept. If it is gone, the data is read again
        if shapes := fields["shapes"]:
            table = shapes["fields"] and FieldTable(**shapes["fields"])
            fields["shapes"] = Shapes(**shapes | {"keypoint_names": tuple(shapes["keypoint_names"]), "fields": table})
        paths = {name: Path(fields[name]) for name in ("source", "folder")}
        index = Index(
            **fields | paths | {"categories": dict(fields["categories"]), "headings": frozenset(fields["headings"])}
        )
    except Exception:  # what a damaged file raises depends on the byte at which it goes wrong
        return None
    with suppress(OSError):
        os.utime(file)
    return index, Findings([(text, is_warning) for text, is_warning in header["repairs"]])


def drop_unused(folder: Path) -> None:
    """Deletes cache files unused for 30 days, including those that killed processes left half written."""
    for file in folder.iterdir():
        with suppress(OSError):
            if _CACHE_FILE_NAME.fullmatch(file.name) and file.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                file.unlink()
                file.with_suffix(".lock").unlink()
