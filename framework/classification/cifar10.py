"""CIFAR-10, from its original pickle batches."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework import DATASETS, UserError, read_pickled_dict

from .in_memory import InMemory

_FOLDER = "cifar-10-batches-py"
_FILES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def _is_cifar10(root: Path, layout: str) -> bool:
    return (root / _FOLDER).is_dir() or any(path.is_file() for path in root.glob("*_batch*"))


@DATASETS.register("cifar10", recognises=_is_cifar10, alternative_to="classification", validation_split="test")
class Cifar10(InMemory):
    """The `train` or `test` split of the Python batches, in the folder or in its cifar-10-batches-py."""

    def __init__(self, root: Path, split: str = "train") -> None:
        if split not in _FILES:
            raise UserError(f"CIFAR-10 has the splits train and test, and no {split!r}.")
        folder = root / _FOLDER if (root / _FOLDER).is_dir() else root
        if missing := [name for name in _FILES[split] if not (folder / name).is_file()]:
            raise UserError(
                f"{folder} has no {', '.join(missing)}. --data names the folder that cifar-10-python.tar.gz was "
                "unpacked in, and `visionrig download cifar10` fetches it."
            )
        images, labels = zip(*(_read_batch(folder / name) for name in _FILES[split]), strict=True)
        super().__init__(np.concatenate(images), np.concatenate(labels), _class_names(folder / "batches.meta"), folder)


def _read_batch(path: Path) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    batch = read_pickled_dict(path)
    images, labels = batch.get("data"), batch.get("labels")
    if not (isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[1:] == (3072,)):
        raise UserError(f"{path} is no CIFAR-10 batch: its `data` is not rows of 3,072 bytes.")
    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    if not (isinstance(labels, list) and len(labels) == len(images) and all(type(each) is int for each in labels)):
        raise UserError(f"{path} is no CIFAR-10 batch: its `labels` are not an integer for each image.")
    return images.reshape(-1, 3, 32, 32), np.array(labels)


def _class_names(path: Path) -> list[str]:
    names = read_pickled_dict(path).get("label_names") if path.exists() else _CLASSES
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | bytes) for name in names):
        raise UserError(f"{path} has no list of `label_names`.")
    return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names]
