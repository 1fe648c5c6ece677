"""The base class of the readers for shards: files that each hold many images with their labels."""

import hashlib
import itertools
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock

from framework.annotations import limits
from framework.annotations.builder import IndexBuilder
from framework.annotations.cache import CACHE_VARIABLE, cache_file, drop_unused
from framework.annotations.class_names import distinct_names
from framework.annotations.folder import DataFolder
from framework.annotations.packs import Member, short_hash
from framework.annotations.readers.hf_records import label_of, with_objects
from framework.annotations.readers.tool_reader import AnnotatedImage, add_to_index
from framework.annotations.splits import name_splits, role_of
from framework.errors import UserError, some_of
from framework.io.files import atomic_write
from framework.runtime.log import progress_bar

Store = Callable[[bytes], tuple[str, int]]  # stores an image's bytes, and returns the pack's path and the offset

_NUMBERING = re.compile(r"[-_.]?(?P<number>\d+)(?:-of-(?P<count>\d+).*)?$")
_SHARDS_LOOKED_AT = 3


class ShardReader:
    """Groups numbered shards into splits and reads them. A subclass implements `fits`, `class_names` and `records`.

    Attributes:
        suffixes: the shards' file suffixes.
        reads_objects: the records hold objects, as opposed to image labels.
    """

    suffixes: tuple[str, ...] = ()
    reads_objects = False

    def __init__(self, data: DataFolder) -> None:
        self.data = data
        groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for file in data.files(*self.suffixes):
            name = _NUMBERING.sub("", stem := self._stem(file))
            groups[file.parent, name if role_of(name) or "-of-" in stem else "all"].append(file)
        states = [(name, files, self._state(files)) for (_, name), files in groups.items()]
        # Beside sound shards, damaged ones are kept, so that their split is an error and does not seem absent.
        kept = ("fits", "damaged") if any(state == "fits" for *_, state in states) else ()
        fitting = [(name, files) for name, files, state in states if state in kept]
        self._shards = {files[0]: files for _, files in fitting}
        self.splits = name_splits(((name, files[0]) for name, files in fitting), data.root)

    def fits(self, file: Path) -> bool:
        """Returns whether the file is a shard with the kind of labels that this reader reads.

        A damaged file raises a ValueError.
        """
        raise NotImplementedError

    def class_names(self, file: Path) -> dict[int, str]:
        """Returns the names that a shard's class numbers have, if it declares any."""
        raise NotImplementedError

    def records(self, file: Path) -> Iterator[tuple[Member, Mapping[str, Any]]]:
        """Yields each image with its other fields. A faulty shard raises a ValueError."""
        raise NotImplementedError

    def read(self, split: str, index: IndexBuilder) -> None:
        source, declared = self.splits[split], dict[str, None]()
        notes, rereadings = Counter[str](), Counter[str]()
        files, index.may_be_corners = self._shards[source], True
        with progress_bar("Reading shards", len(files), unit="shard") as bar:
            for file in files:
                self.data.watch(file)
                try:
                    names = distinct_names(self.class_names(file), source, index.findings)
                    declared |= dict.fromkeys(names.values())
                    for item in self._images_in(file, names):
                        rereadings.update(item.rereadings)
                        if self.reads_objects or item.label is not None:
                            add_to_index(item, index)
                        else:
                            notes[f"images of `{split}` have no label, and were left out"] += 1
                except (ValueError, OSError, msgspec.MsgspecError) as error:
                    index.error(f"{file}: {str(error).rstrip('.')}.")
                bar.update()
        index.sort_classes(list(declared))
        index.declares_classes = bool(declared)
        for text, count in notes.items():
            index.repair(f"{source}: {count} {text}.")
        for text, count in rereadings.items():
            index.findings.reread(f"{source}: {count} {text}.")
        if missing := self._describe_missing(source):
            index.repair(f"{source}: {missing}.")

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

    def _state(self, files: list[Path]) -> Literal["fits", "damaged", "other"]:
        """Judges a group by its first files. One that is not named as a split or numbered is never a damaged shard."""
        is_damaged = False
        for file in files[:_SHARDS_LOOKED_AT]:
            self.data.watch(file)
            try:
                if self.fits(file):
                    return "fits"
            except (ValueError, OSError):
                is_damaged = True
        has_role = role_of(files[0].relative_to(self.data.root).as_posix())
        return "damaged" if is_damaged and (has_role or "-of-" in files[0].name) else "other"

    def _images_in(self, file: Path, names: dict[int, str]) -> Iterator[AnnotatedImage]:
        for number, (member, record) in enumerate(self.records(file), 1):
            require_within_limit(number)
            item = AnnotatedImage(member.name, member=member)
            try:
                if self.reads_objects:
                    with_objects(item, record, names)
                else:
                    item.label = label_of(record, names)
            except (ValueError, msgspec.MsgspecError) as error:
                raise ValueError(f"{member}: {error}") from None
            yield item

    def _describe_missing(self, source: Path) -> str | None:
        """Says which of a split's shards are missing, as far as the others' names tell."""
        files, numbering = self._shards[source], _NUMBERING.search(self._stem(source))
        if numbering and int(numbering["count"] or 0) > len(files):
            return f"only {len(files)} of its {int(numbering['count'])} shards are here"
        own = self._numbers(files)
        others = {each for first, group in self._shards.items() if first != source for each in self._numbers(group)}
        # One series may be divided among the splits. It starts at 0 or 1, unless its numbers are years or the like.
        present = own | others if own.isdisjoint(others) else own
        start = 0 if numbering and numbering["number"].startswith("0") else min(own, default=0)
        edges = [start, *sorted(each for each in present if start < each <= max(own, default=0))]
        gaps = [(low + 1, high - 1) for low, high in itertools.pairwise(edges) if high - low > 1]
        spans = some_of(str(low) if low == high else f"{low} to {high}" for low, high in gaps)
        return f"its shards' numbers have gaps, so some may be missing: {spans}" if gaps else None

    def _numbers(self, files: list[Path]) -> set[int]:
        return {int(found["number"]) for file in files if (found := _NUMBERING.search(self._stem(file)))}

    def _stem(self, file: Path) -> str:
        return next(file.name[: -len(suffix)] for suffix in self.suffixes if file.name.lower().endswith(suffix))


def require_within_limit(images: int) -> None:
    if images > limits.SHARD_RECORDS:
        raise ValueError(f"it has more than {limits.SHARD_RECORDS:,} images, the limit for a shard")
