"""Fetching the public datasets that the recipes use."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from framework.io.archives import extract
from framework.io.http import Checksum, fetch
from framework.runtime.log import logger


@dataclass(frozen=True)
class Remote:
    """A file on a dataset's server. `unpacks_to` is the one folder inside it, if it is an archive."""

    path: str
    md5: str
    unpacks_to: str = ""


@dataclass(frozen=True)
class Source:
    base_url: str
    files: tuple[Remote, ...]


# The checksums of MNIST and CIFAR-10 are torchvision's. Those of COCO are PaddleDetection's.
SOURCES = {
    "coco": Source(
        "http://images.cocodataset.org",
        (
            Remote("annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c", "annotations"),
            Remote("zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80", "val2017"),
            Remote("zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2", "train2017"),
        ),
    ),
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (
            Remote("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
            Remote("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
            Remote("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
            Remote("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
        ),
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz",
        (Remote("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a", "cifar-10-batches-py"),),
    ),
}


def download(source: Source, folder: Path, mirror: str = "") -> None:
    """Puts a dataset into `folder`. A file or an unpacked folder gets its name only once it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".download.lock"):
        for remote in source.files:
            if remote.unpacks_to and (folder / remote.unpacks_to).exists():
                logger.info(f"{folder / remote.unpacks_to} is there already. Delete it to fetch it again.")
                continue
            file = folder / Path(remote.path).name
            was_there = file.exists()
            fetch(f"{(mirror or source.base_url).rstrip('/')}/{remote.path}", file, Checksum("md5", remote.md5))
            if remote.unpacks_to:
                _unpack(file, folder / remote.unpacks_to)
                if not was_there:
                    file.unlink()


def _unpack(archive: Path, target: Path) -> None:
    staging = target.with_name(f".{target.name}.unpacking")
    shutil.rmtree(staging, ignore_errors=True)
    extract(archive, staging)
    (staging / target.name).rename(target)
    shutil.rmtree(staging)
