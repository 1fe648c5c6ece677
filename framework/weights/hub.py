"""Downloads weights from the Hugging Face Hub."""

import json
import posixpath
from pathlib import Path, PurePosixPath

from framework.errors import UserError, is_disk_full

INDEX_SUFFIX = ".index.json"  # of the file that lists a sharded repository's shards

_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_OFFLINE_HINT = 'Run the command again or, without a network, give a path to the file, or "" for random weights.'


def download(address: str) -> Path:
    """Returns the file of `owner/repo[@revision][/file]`. An index comes with all its shards beside it."""
    from huggingface_hub import errors, hf_hub_download

    parts = address.strip("/").split("/", 2)
    if len(parts) < 2:
        raise UserError(f"hf://{address} lacks a part. Write hf://owner/repo, or hf://owner/repo@revision/file.")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    names = parts[2:] or _FILES
    reason = f"it has no file {' or '.join(names)}."
    for name in names:
        try:
            path = Path(hf_hub_download(repository, name, revision=revision or None))
            for shard in shard_names(path) if name.endswith(INDEX_SUFFIX) else ():
                hf_hub_download(repository, posixpath.join(posixpath.dirname(name), shard), revision=revision or None)
            return path
        except Exception as error:  # what a broken download raises depends on the Hub's HTTP library
            if isinstance(error, UserError) or is_disk_full(error):
                raise
            is_absent = isinstance(error, errors.EntryNotFoundError)
            if not is_absent or isinstance(error, errors.LocalEntryNotFoundError):
                reason = f"{(str(error).strip() or type(error).__name__).splitlines()[0]} {_OFFLINE_HINT}"
            if not is_absent:
                break
    raise UserError(f"hf://{address} could not be downloaded: {reason}")


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if all(PurePosixPath(name).name == name for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(f"{index} does not list the shards beside it, under `weight_map`.")
