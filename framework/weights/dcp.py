"""Reads and writes torch.distributed.checkpoint's (DCP) format, without running any code in its metadata."""

import pickle
import warnings
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from framework.errors import UserError

_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
_ALLOWED = {
    *((f"{_PACKAGE}.metadata", name) for name in (*_RECORDS, "TensorProperties", "_MEM_FORMAT_ENCODING")),
    (f"{_PACKAGE}.filesystem", "_StorageInfo"),
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}


def write_shards(tensors: dict[str, Tensor], folder: Path, process_group: Any) -> None:
    """Writes each rank's shards. It is collective, and an error on any rank is raised on all."""
    try:
        # Copying ahead would use the first GPU, whichever is this process's, for tensors that are on the CPU already.
        dcp.save(tensors, storage_writer=_Writer(folder, per_thread_copy_ahead=0), process_group=process_group)
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


def read_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fills unsharded `tensors` in place from all ranks' files. It needs no process group."""
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns about reading without a process group
            dcp.load(tensors, storage_reader=_Reader(folder), no_dist=True)
    except (dcp.CheckpointException, Exception) as failure:
        error = next(iter(failure.failures.values()))[0] if isinstance(failure, dcp.CheckpointException) else failure
        raise UserError(f"The shards in {folder} cannot be read: {error or type(error).__name__}") from None


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *arguments: Any) -> Any:
        try:
            return super().write_data(*arguments)
        except (OSError, RuntimeError) as error:
            # torch's writer fails again as it closes, which hides a full disk.
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError):
                raise OSError(cause.errno, cause.strerror, str(self.path)) from None
            raise


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # the folder's original path, which is not used
            return PurePath
        if (module, name) not in _ALLOWED:
            raise ValueError(f".metadata holds a Python object ({module}.{name}), and loading that could run any code.")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self._metadata = metadata = _Unpickler(file).load()
        # An entry of any other kind would be unpickled in full.
        if not all(type(entry) is dcp.TensorStorageMetadata for entry in metadata.state_dict_metadata.values()):
            raise ValueError(".metadata lists something other than tensors.")
        if any(Path(entry.relative_path).name != entry.relative_path for entry in metadata.storage_data.values()):
            raise ValueError(".metadata names a file outside its folder.")

    def read_metadata(self, *arguments: Any, **options: Any) -> dcp.Metadata:
        return self._metadata
