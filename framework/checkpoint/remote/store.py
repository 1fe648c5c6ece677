"""Reads and writes the storage that CHECKPOINT.REMOTE names. It is laid out as an OUTPUT_DIR, plus run.json."""

import functools
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.checkpoint.provenance_file import PROVENANCE
from framework.checkpoint.record import BEST_WEIGHTS, FINAL_WEIGHTS, RunRecord
from framework.checkpoint.store import SHARD_FOLDER, step_of
from framework.credentials.masking import without_credentials
from framework.errors import UserError, some_of
from framework.tasks.vocabulary import Vocabulary
from framework.weights.sharded_folder import STATE
from framework.weights.torch_file import check_format

CHECKPOINTS, EVENTS = "checkpoints", "tensorboard"
# With these, a run that moves to a new machine keeps its history and its best weights.
RUN_FILES = (
    *("config.yaml", "log.txt", "metrics.jsonl", "results.json", "directions.json", "timing.json"),
    *(PROVENANCE, BEST_WEIGHTS),
)
_OTHER_FILES = re.compile(rf"model_(final|step_\d{{8}})\.pth|{EVENTS}/events\.out\.tfevents\.[\d.]+\.visionrig")

_RECORD, _RECORD_FORMAT = "run.json", 2
# In these a write is atomic, there are no folders, and a rename is a copy.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}


class Remote:
    """Wraps an fsspec file system. Names are paths relative to `url`. An outage raises the library's own errors."""

    def __init__(self, url: str) -> None:
        self.url = url

    def files(self, folder: str = "", depth: int = 0) -> set[str]:
        """Lists a folder's files, `depth` folders down. fsspec's `find` would take an unreachable folder for empty."""
        self._fs.invalidate_cache()
        try:
            entries = self._fs.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return set()
        found = set()
        for entry in entries:
            name = posixpath.join(folder, posixpath.basename(entry["name"].rstrip("/")))
            if entry["type"] != "directory":
                found.add(name)
            elif depth:
                found |= self.files(name, depth - 1)
        return found

    def checkpoint_files(self) -> set[str]:
        return self.files(CHECKPOINTS, depth=2)

    def get(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._path(name), str(file))

    def put(self, file: Path, name: str) -> None:
        self._write(name, functools.partial(self._fs.put_file, str(file)))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._fs.rm_file(self._path(name))
            if not self._is_object_store:
                self._remove_empty_folders(posixpath.dirname(name))

    def probe(self) -> None:
        """Writes and deletes a small file, to fail early if the storage is not writable."""
        self._write(".visionrig_probe", lambda path: self._fs.pipe_file(path, b"0"))
        self.remove([".visionrig_probe"])

    def record(self) -> RunRecord | None:
        """Returns the stored run's record, or None if no run has saved a checkpoint or weights here."""
        files, checkpoints = self.files(), complete_checkpoints(self.checkpoint_files())
        if _RECORD not in files:
            taken = {
                *filter(is_run_file, files | self.files(EVENTS)),
                *(f"{CHECKPOINTS}/{n}" for n in checkpoints.values()),
            }
            if taken:
                raise UserError(
                    f"{self.url} holds files that were not mirrored there, and would be overwritten: "
                    f"{some_of(sorted(taken))}. "
                    "If they are a run's, copy them into OUTPUT_DIR to continue it. Give another CHECKPOINT.REMOTE."
                )
            return None
        content = self._fs.cat_file(self._path(_RECORD))
        try:
            stored = json.loads(content)
            check_format(stored, _RECORD_FORMAT, f"{self.url}/{_RECORD}")
            record = RunRecord(stored["config"], stored["first_world_size"], Vocabulary(), stored["data"])
        except (ValueError, KeyError, AttributeError):
            raise UserError(
                f"{self.url} has a {_RECORD} that is not a run's. Give another CHECKPOINT.REMOTE."
            ) from None
        record = replace(record, format=1) if stored["format"] == 1 else record  # whose fingerprints are of format 1
        return record if checkpoints or files & {FINAL_WEIGHTS, BEST_WEIGHTS} else None

    def put_record(self, record: RunRecord) -> None:
        stored = {"format": _RECORD_FORMAT, "first_world_size": record.first_world_size, "data": record.data}
        content = json.dumps(stored | {"config": record.config}).encode()
        self._write(_RECORD, lambda path: self._fs.pipe_file(path, content))

    def describe(self, error: Exception) -> str:
        """Returns the error as text, without any credentials that the library's message quotes."""
        import fsspec

        settings = [item for options in fsspec.config.conf.values() for item in options.items()]
        return without_credentials(f"{type(error).__name__}: {error}", settings)

    def _write(self, name: str, write: Any) -> None:
        path = self._path(name)
        if self._is_object_store:
            write(path)
            return
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        write(f"{path}.partial")
        self._fs.mv(f"{path}.partial", path)

    def _remove_empty_folders(self, folder: str) -> None:
        while folder.startswith(f"{CHECKPOINTS}/") and not self._fs.ls(self._path(folder)):
            self._fs.rmdir(self._path(folder))
            folder = posixpath.dirname(folder)

    def _path(self, name: str) -> str:
        return posixpath.join(self._location[1], name).rstrip("/")

    @property
    def _fs(self) -> Any:
        return self._location[0]

    @property
    def _is_object_store(self) -> bool:
        protocols = self._fs.protocol
        return bool(_OBJECT_STORES.intersection([protocols] if isinstance(protocols, str) else protocols))

    @functools.cached_property
    def _location(self) -> tuple[Any, str]:
        import fsspec

        options, protocol = {}, self.url.partition("://")[0] if "://" in self.url else "file"
        try:
            fsspec.get_filesystem_class(protocol.rpartition("::")[2])
        except (ImportError, ValueError) as error:
            advice = "Install it with: pip install s3fs" if protocol == "s3" else ""
            raise UserError(f"CHECKPOINT.REMOTE: {self.url} cannot be opened: {error}. {advice}".strip()) from None
        if protocol == "s3" and "AWS_MAX_ATTEMPTS" not in os.environ:
            # We retry ourselves, and say so. botocore's own silent tries would take most of a minute.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 2}} | configured
        return fsspec.url_to_fs(self.url, **options)


def is_run_file(name: str) -> bool:
    """Tells whether a run mirrors a file of this path, beside its checkpoints."""
    return name in RUN_FILES or bool(_OTHER_FILES.fullmatch(name))


def is_checkpoint_file(name: str) -> bool:
    """Tells whether a path from the checkpoints folder is one that a checkpoint, or its upload, has."""
    first, *inner = name.removesuffix(".partial").split("/")
    fits = first.endswith(".pth") if not inner else inner == [STATE] or bool(SHARD_FOLDER.fullmatch(inner[0]))
    return fits and step_of(first) is not None


def complete_checkpoints(files: Collection[str]) -> dict[int, str]:
    """Returns the names of the fully uploaded checkpoints among `files`, by step, oldest first."""
    names = (name.removeprefix(f"{CHECKPOINTS}/") for name in files)
    entries = (name.removesuffix(f"/{STATE}") for name in names if name.endswith(".pth"))
    return dict(sorted((step, name) for name in entries if (step := step_of(name)) is not None))
