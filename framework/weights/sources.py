"""Turns a `WEIGHTS` value into a local file, downloading it if need be."""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import torch
from filelock import FileLock
from torchvision import models

from framework.errors import UserError, suggest
from framework.io.http import Checksum, fetch
from framework.weights.sharded_folder import STATE

_DETECTRON2_ZOO = "https://dl.fbaipublicfiles.com/detectron2"


def is_local(source: str) -> bool:
    return "://" not in source


def locate(source: str) -> Path:
    """Returns the local file of a path, an http(s) URL, `hf://owner/repo[@revision][/file]` or `torchvision://name`.

    `detectron2://path` is a file of Detectron2's model zoo, as in its configs.
    """
    if is_local(source):
        path = Path(os.path.expanduser(source))
        if not (path.is_file() or (path / STATE).is_file()):
            raise UserError(f"There is no weight file {path}.")
        return path
    scheme, _, rest = source.partition("://")
    if scheme == "hf":
        from framework.weights import hub

        return hub.download(rest)
    if scheme == "detectron2":
        return locate(f"{_DETECTRON2_ZOO}/{rest}")
    if scheme == "torchvision":
        url = torchvision_url(rest)
        # torchvision ends a file's name with the start of its SHA-256, and keeps it in this same folder.
        digest = re.search(r"-([0-9a-f]{8,})\.pth$", url)
        return _from_url(url, url.rpartition("/")[2], Checksum("sha256", digest[1]) if digest else None)
    if scheme in ("http", "https"):
        name = re.sub(r"[^\w.-]", "_", Path(urlsplit(source).path).name)[-100:]
        return _from_url(source, f"{hashlib.sha256(source.encode()).hexdigest()[:16]}-{name}", None)
    raise UserError(
        f"{source}: weights come from a path, an http(s) URL, hf://owner/repo, torchvision://name or detectron2://path."
    )


def torchvision_url(name: str) -> str:
    """Returns the URL of a model's default weights (`resnet50`), or of named ones (`ResNet50_Weights.DEFAULT`)."""
    try:
        return (models.get_weight(name) if "." in name else models.get_model_weights(name)["DEFAULT"]).url
    except (ValueError, KeyError):
        raise UserError(f"torchvision has no weights {name!r}. {suggest(name, models.list_models())}") from None


def _from_url(url: str, name: str, checksum: Checksum | None) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):  # one of a host's processes downloads it
            fetch(url, path, checksum)
    return path
