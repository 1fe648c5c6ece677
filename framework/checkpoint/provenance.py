"""Computes and keeps a run's provenance.json."""

import functools
import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from framework.checkpoint.provenance_file import (
    Digests,
    Provenance,
    digest_of_plugins,
    hidden_keys,
    leaves,
    read_provenance,
    training_values,
    write_provenance,
)
from framework.checkpoint.record import RunRecord
from framework.config.node import Config
from framework.data.datasets.digests import digest_test_set, digest_training_set
from framework.data.datasets.joined import Dataset
from framework.distributed import comm
from framework.distributed.keep_alive import wait_for_slow_hosts
from framework.errors import UserError
from framework.weights.sources import is_local, locate

_WEIGHT_SUFFIXES = (".pth", ".pt", ".safetensors", ".bin", ".ckpt", ".pkl")


def describe_data(training: Dataset | None, tests: Mapping[str, Dataset]) -> Provenance:
    """Returns the digests of a training set, and of test sets by their prefix. Only rank 0 computes and needs them."""
    with wait_for_slow_hosts():  # it may read every test image
        if comm.rank():
            return Provenance()
        return Provenance(
            training=digest_training_set(training) if training else {},
            test_sets={prefix: digest_test_set(each) for prefix, each in tests.items()},
            seeded=[prefix for prefix, each in tests.items() if any(part.is_seeded for part in each.parts)],
        )


def record_start(folder: Path, cfg: Config, record: RunRecord, length: int, is_resumed: bool) -> None:
    """Writes provenance.json. A resumed run keeps the inputs of its first start, since those files may have changed."""
    if is_resumed:
        first = read_provenance(folder) or Provenance()
    else:
        first = Provenance(inputs=digest_inputs(cfg, record.config, record.optional_hooks))
    provenance = replace(
        record.provenance,
        inputs=first.inputs,
        plugins=digest_of_plugins(record.plugins.values()),
        lengths=first.lengths if first.lengths[-1:] == [length] else [*first.lengths, length],
        optional_hooks=record.optional_hooks,
    )
    write_provenance(folder, provenance)


def digest_inputs(cfg: Config, recorded: Mapping[str, Any], optional_hooks: Collection[str]) -> Digests:
    """Returns digests of what affects training, and config.yaml does not show: masked values, and files' content."""
    given = dict(leaves(cfg.to_dict()))
    hidden = [key for key in hidden_keys(recorded, optional_hooks) if key in given]
    digests = {key: _digest_secret(key, given[key]) for key in hidden}
    for key in training_values(recorded, optional_hooks):
        if isinstance(source := given.get(key), str) and not key.startswith("DATASETS."):
            with suppress(OSError, ValueError, UserError):
                if files := _files_named(key, source):
                    digests[key] = " ".join(_digest_file(each, each.stat().st_ctime_ns) for each in files)
    return digests


def _files_named(key: str, source: str) -> list[Path]:
    """Returns the file that a value names, or the weight files in its folder."""
    if key == "MODEL.WEIGHTS" and not is_local(source):
        return [locate(source).absolute()]
    if not (path := Path(os.path.expanduser(source))).is_absolute():  # a resolved config's paths all are
        return []
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.suffix in _WEIGHT_SUFFIXES and file.is_file())
    may_be_output = "HOOKS" in key.partition(".")[0] and path.suffix not in _WEIGHT_SUFFIXES
    return [path] if path.is_file() and not may_be_output else []


@functools.lru_cache(maxsize=64)
def _digest_file(file: Path, version: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _digest_secret(key: str, value: object) -> str:
    """Returns a digest that is slow to compute and only 32 bits long, so that it does not give the value away."""
    return hashlib.scrypt(ascii(value).encode(), salt=ascii(key).encode(), n=2**14, r=8, p=1, dklen=4).hex()
