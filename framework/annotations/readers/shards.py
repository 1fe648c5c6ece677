"""The base class of the readers for shards: files that each hold many images with their labels."""

import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from framework.annotations import limits
from framework.annotations.builder import IndexBuilder
from framework.annotations.cache import CACHE_VARIABLE, cache_file, drop_unused
from framework.annotations.folder import DataFolder
from framework.annotations.packs import Member, short_hash
from framework.annotations.readers.hf_records import label_of, shapes_of
from framework.annotations.readers.tool_reader import AnnotatedImage, add_to_index
from framework.annotations.splits import name_splits, role_of
from framework.errors import UserError
from framework.io.files import atomic_write
from framework.runtime.log import progress_bar

Store = Callable[[bytes], tuple[str, int]]  # stores an image's bytes, and returns the pack's path and the offset

_NUMBERING = re.compile(r"[-_.]?\d+(?:-of-(\d+).*)?$")


class ShardReader:
    """Groups numbered shards into splits and reads them. A subclass implements `fits` and `records`.

    Attributes:
        suffixes: the shards' file suffixes.
        reads_objects: the records hold objects, as opposed to image labels.
        names: the class names that the current shard declares, by class number.
    """

    suffixes: tuple[str, ...] = ()
    reads_objects = False

    def __init__(self, data: DataFolder) -> None:
        self.data = data
        self.names: Sequence[str] = ()
        groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for file in data.files(*self.suffixes):
            name = _NUMBERING.sub("", stem := self._stem(file))
            groups[file.parent, name if role_of(name) or "-of-" in stem else "all"].append(file)
        fitting = [(name, files) for (_, name), files in groups.items() if any(map(self.fits, files[:3]))]
        self._shards = {files[0]: files for _, files in fitting}
        self.splits = name_splits(((name, files[0]) for name, files in fitting), data.root)

    def fits(self, file: Path) -> bool:
        """Returns whether the file is a shard with the kind of labels that this reader reads."""
        raise NotImplementedError

    def records(self, file: Path) -> Iterator[tuple[Member, Mapping[str, Any]]]:
        """Yields each image with its other fields. A faulty shard raises a ValueError."""
        raise NotImplementedError

    def read(self, split: str, index: IndexBuilder) -> None:
        source, declared, unlabelled = self.splits[split], dict[str, None](), 0
        files, index.may_be_corners = self._shards[source], True
        with progress_bar("Reading shards", len(files), unit="shard") as bar:
            for file in files:
                self.data.watch(file)
                try:
                    unlabelled += self._read_shard(file, index)
                except (ValueError, OSError, msgspec.MsgspecError) as error:
                    index.error(f"{file}: {str(error).rstrip('.')}.")
                declared |= dict.fromkeys(filter(None, self.names))
                bar.update()
        index.sort_classes(list(declared))
        if unlabelled:
            index.repair(f"{source}: {unlabelled} images of `{split}` have no label, and were left out.")
        if (numbering := _NUMBERING.search(self._stem(source))) and int(numbering[1] or 0) > len(files):
            index.repair(f"{source}: only {len(files)} of its {int(numbering[1])} shards are here.")

    def member(self, file: Path, name: str, content: bytes, place: tuple[str, int]) -> Member:
        """Returns the reference to an image in a shard. `place` is its pack's path and its offset there."""
        name = f"{file.relative_to(self.data.root).as_posix()}/{name}"
        return Member(name, *place, len(content), short_hash(hashlib.sha256(content)))

    @contextmanager
    def unpacking(self, file: Path) -> Iterator[Store]:
        """Yields a function that copies a compressed shard's images into a cached pack, for random access.

        If the pack already exists, the function only returns each image's place in it.
        """
        size, end = self.data.watch(file), 0
        pack = cache_file("packs", (os.path.abspath(file), self.data.stamps[os.path.abspath(file)]), ".pack").absolute()

        def store(content: bytes) -> tuple[str, int]:
            nonlocal end
            if output:
                output.write(content)
            end += len(content)
            return str(pack), end - len(content)

        with ExitStack() as stack:
            output = None
            try:
                pack.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(pack.with_suffix(".lock")))
                if not pack.exists():
                    drop_unused(pack.parent)
                    if shutil.disk_usage(pack.parent).free < size:
                        raise OSError(0, f"it has less than the {size / 2**20:,.0f} MiB free")
                    output = stack.enter_context(stack.enter_context(atomic_write(pack)).open("wb"))
            except OSError as error:
                raise UserError(
                    f"The images of {file} cannot be copied into {pack.parent}: {error.strerror}. Name a folder on "
                    f"another disk in {CACHE_VARIABLE}."
                ) from None
            yield store

    def _read_shard(self, file: Path, index: IndexBuilder) -> int:
        """Adds the shard's images to the index, and returns how many were left out for having no label."""
        unlabelled = 0
        for number, (member, record) in enumerate(self.records(file), 1):
            require_within_limit(number)
            item = AnnotatedImage(member.name, member=member)
            try:
                if self.reads_objects:
                    item.shapes = shapes_of(record, self.names)
                else:
                    item.label = label_of(record, self.names)
            except (ValueError, msgspec.MsgspecError) as error:
                raise ValueError(f"{member}: {error}") from None
            if self.reads_objects or item.label is not None:
                add_to_index(item, index)
            else:
                unlabelled += 1
        return unlabelled

    def _stem(self, file: Path) -> str:
        return next(file.name[: -len(suffix)] for suffix in self.suffixes if file.name.lower().endswith(suffix))


def require_within_limit(images: int) -> None:
    if images > limits.SHARD_RECORDS:
        raise ValueError(f"it has more than {limits.SHARD_RECORDS:,} images, the limit for a shard")
