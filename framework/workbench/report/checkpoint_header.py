"""Reads the provenance of a run that has no provenance.json from its checkpoint, without torch."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.provenance_file import Provenance, digest_of_plugins


class _Ignored:
    """Stands in for every class and function that the pickle names, so that none of them runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Ignored

    def persistent_load(self, storage: Any) -> None:
        return None


def provenance_in_checkpoint(folders: Sequence[Path], prefixes: Sequence[str]) -> Provenance | None:
    """Returns what the newest readable checkpoint in the first of `folders` that has one says of its data and code.

    `prefixes` are those of the run's test sets, in order.
    """
    for path in (path for folder in folders for path in sorted(folder.glob("step_*"), reverse=True)):
        # What a damaged file raises depends on the byte at which it goes wrong.
        with suppress(Exception), zipfile.ZipFile(path / "state.pth" if path.is_dir() else path) as archive:
            with archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as file:
                checkpoint = _Unpickler(file).load()
            training = checkpoint["training"]
            kind = "fingerprint" if checkpoint["format"] >= 3 else "labels"  # earlier ones leave out the pixels
            trained, *tested = training["data"].split(" ")
            return Provenance(
                training={kind: trained},
                test_sets={prefix: {kind: each} for prefix, each in zip(prefixes, tested, strict=False)},
                plugins=digest_of_plugins(training["plugins"].values()) if "plugins" in training else "",
                optional_hooks=list(map(str, training.get("optional_hooks", ()))),
            )
    return None
