"""Digests of a run's datasets, by which a report knows whether two runs had the same pixels and labels.

`fingerprint` is the dataset's own, which checkpoints have too. It also depends on the model's classes and on which
fields were read, and leaves out the labels of a dataset that has neither an index nor a `fingerprint`. `content` has
neither fault. A test set's `masks` and `keypoints` are apart from it, since only some models read those.
A cross-validation's `folds` is of the images of all folds together, and so the same for each.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image

from framework.annotations.content import file_hashes
from framework.data.datasets.indexed import IndexedDataset
from framework.data.datasets.joined import Dataset, Part, hashes_of_files

_MOST_BYTES = 2**28  # of one array. A larger one is sampled by rows
_MOST_DEPTH = 8


def digest_training_set(dataset: Dataset) -> dict[str, str]:
    """Returns digests that are the same for every SEED: of a part that depends on it, only what it draws from."""
    parts = [part for each in dataset.with_streams for part in each.parts]
    content = _digest(
        fact
        for part in parts
        for fact in (*(each.fingerprint for each in part.indexed), *(() if part.is_seeded else _unindexed(part)))
    )
    is_seeded = any(part.is_seeded for part in parts)
    digests = {"content": content} | ({} if is_seeded else {"fingerprint": dataset.fingerprint})
    if folds := [each.drawn for part in parts for each in part.holdouts if each.folds and len(each.drawn.held_out)]:
        digests["folds"] = _digest(np.union1d(each.trained, each.held_out) for each in folds)
    return digests


def digest_test_set(dataset: Dataset) -> dict[str, str]:
    facts = {"content": [fact for part in dataset.parts for fact in _unindexed(part, reads_images=True)]}
    for index, hashes in zip(dataset.indexes, dataset.hashes, strict=True):
        facts["content"] += [hashes, index.starts, index.category_ids, sorted(index.categories.items())]
        if shapes := index.shapes:
            facts["content"] += [shapes.boxes, shapes.crowd, shapes.difficult, index.checked and index.checked.buffer]
            if shapes.masks is not None:
                facts.setdefault("masks", []).append(shapes.masks.buffer)
            if shapes.keypoints is not None:
                facts.setdefault("keypoints", []).append(shapes.keypoints)
    return {"fingerprint": dataset.fingerprint} | {name: _digest(each) for name, each in facts.items()}


def _unindexed(part: Part, reads_images: bool = False) -> Iterator[Any]:
    """Yields what identifies the datasets in a part that have no index. No sample is loaded.

    With `reads_images`, the paths in a dataset that has no `file_name` count by their files' content too.
    """
    datasets = (part.samples, *part.nested)
    for samples in datasets:
        if isinstance(samples, IndexedDataset):
            continue
        if fingerprint := getattr(samples, "fingerprint", ""):
            yield fingerprint
        else:
            held, hashes = list(_attributes(samples, set(map(id, datasets)), 0)), hashes_of_files(samples)
            yield len(samples)
            yield _hash_named_images(samples, held) if reads_images and not len(hashes) else hashes
            yield from (os.path.basename(each) if isinstance(each, str) else each for each in held)  # data may move


def _hash_named_images(samples: Any, held: list[Any]) -> Any:
    """Returns the hashes of the image files among `held`. Their paths may start from a folder that the dataset has."""
    from framework.annotations.folder import PHOTO_SUFFIXES

    names = [each for each in held if isinstance(each, str) and each.lower().endswith(PHOTO_SUFFIXES)]
    folders = [each for each in getattr(samples, "__dict__", {}).values() if isinstance(each, str | PurePath)]
    for folder in (*folders, "") if names else ():
        if os.path.isfile(first := os.path.join(folder, names[0])):
            return file_hashes([os.path.abspath(os.path.join(folder, name)) for name in names], first)
    return b""


def _attributes(samples: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Yields the data in a dataset's arrays, lists and dicts. Its single values are options, which the config has."""
    for value in getattr(samples, "__dict__", {}).values():
        if not isinstance(value, str | PurePath | int | float):
            yield from _held(value, seen, depth)


def _held(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    if isinstance(value, int | float | bytes | np.generic):
        yield value
    elif isinstance(value, str | PurePath):
        yield str(value)
    elif depth > _MOST_DEPTH or id(value) in seen:
        return
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and value.is_cpu and value.numel():
            yield _sampled(torch.atleast_1d(value.detach())).contiguous().flatten().view(torch.uint8).numpy()
    elif isinstance(value, Image.Image):
        yield getattr(value, "filename", "") or value.tobytes()
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        yield _sampled(np.atleast_1d(value))
    elif isinstance(value, np.ndarray) or hasattr(type(value), "iloc"):  # of text or objects, or pandas'
        yield from _held(np.asarray(value).tolist(), seen, depth + 1)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held(item, seen, depth + 1)
    elif hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__"):  # a dataset that it wraps
        seen.add(id(value))
        yield from _attributes(value, seen, depth + 1)


def _sampled(array: Any) -> Any:
    return array[:: 1 + array.nbytes // _MOST_BYTES]


def _digest(facts: Any) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        if isinstance(fact, np.ndarray):
            digest.update(np.ascontiguousarray(fact).reshape(-1).view(np.uint8).data)
        else:
            digest.update(fact if isinstance(fact, bytes) else f"{fact!a},".encode())
    return digest.hexdigest()
