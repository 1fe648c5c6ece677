"""Lists and reads a dataset's files, and records what was read so that a stale cached index can be detected."""

import copy
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG

from framework.annotations import limits
from framework.errors import UserError

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
ARRAY_SUFFIX = ".npy"  # an image, unless it only goes with other images, as their features or a cache of them do
IMAGE_SUFFIXES = (*PHOTO_SUFFIXES, ARRAY_SUFFIX)

# By path: a file's size and times, or the hash of a folder's listing. A folder's path ends in a slash.
Stamps = dict[str, str]

_IGNORED_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin")
_CLOCK_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


@dataclass(frozen=True)
class Listing:
    """The sorted names in a folder, without hidden files and those that file browsers leave behind."""

    folders: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


class DataFolder:
    """The folder or file that `--data` names.

    Attributes:
        root: that folder, or the folder of that file.
        file: that file, or None.
        stamps: the state of each file and folder that has been read through this object.
        hidden: the absolute paths of files that are left out of every listing.
        uncorrected: folders of images whose predicted labels are hidden. No label there does not mean no objects.
    """

    def __init__(self, path: Path) -> None:
        if not os.path.exists(path):
            raise UserError(
                f"There is no data folder {path}. --data names one, and `visionrig download coco` fetches COCO."
            )
        self.file = None if path.is_dir() else path
        self.root = path.parent if self.file else path
        self.stamps: Stamps = {}
        self.hidden: frozenset[Path] = frozenset()
        self.uncorrected: tuple[Path, ...] = ()
        self._listings: dict[str, tuple[Listing, str]] = {}
        self._visible: dict[str, Listing] = {}

    def without(self, files: Iterable[Path], uncorrected: Iterable[Path] = ()) -> "DataFolder":
        """Returns a view of the same folder in which these files are hidden too."""
        view = copy.copy(self)
        view.hidden, view.uncorrected = self.hidden.union(files), (*self.uncorrected, *uncorrected)
        view.stamps, view._visible = dict(self.stamps), {}
        return view

    def files(self, *suffixes: str) -> list[Path]:
        """Returns the files, other than images, at any depth that end in one of the lower-case `suffixes`.

        If `--data` names a file, only that file is considered.
        """
        if self.file:
            return [self.file] if self.file.name.lower().endswith(suffixes) else []
        found = ((folder, name) for folder, listing in self.walk(self.root) for name in listing.others)
        return [folder / name for folder, name in found if name.lower().endswith(suffixes)]

    def listing(self, folder: Path) -> Listing:
        """Lists a folder. A folder that does not exist gives an empty listing."""
        key = os.path.join(os.path.abspath(folder), "")
        if key not in self._listings:
            listing = _list(key)
            names = "\0".join([*listing.folders, "/", *listing.images, *listing.others])
            self._listings[key] = listing, hashlib.sha256(names.encode(errors="surrogatepass")).hexdigest()
        listing, self.stamps[key] = self._listings[key]
        if self.hidden and key not in self._visible:
            images, others = (
                [name for name in names if Path(key, name) not in self.hidden]
                for names in (listing.images, listing.others)
            )
            self._visible[key] = Listing(listing.folders, images, others)
        return self._visible.get(key, listing)

    def subfolders(self, folder: Path) -> list[str]:
        """Returns the names of the subfolders, except those that hold only Visionrig's own output."""

        def is_output(place: Path) -> bool:
            if _is_output(place):
                return True
            inside = self.listing(place)
            return bool(inside.folders) and not inside.images and all(_is_output(place / n) for n in inside.folders)

        return [name for name in self.listing(folder).folders if not is_output(folder / name)]

    def image_names(self) -> Iterator[str]:
        """Yields the base name of every image, at any depth."""
        return (name for _, listing in self.walk(self.root) for name in listing.images)

    def walk(self, top: Path, depth: int | None = None) -> Iterator[tuple[Path, Listing]]:
        """Yields `top` and the folders under it, down to `depth`, each with its listing.

        It follows symbolic links unless they form a cycle, and skips Visionrig's output folders.
        """
        pending: list[tuple[Path, tuple[str, ...]]] = [(top, ())]
        while pending:
            folder, ancestors = pending.pop()
            real = os.path.realpath(folder)
            if ancestors and (any(Path(each).is_relative_to(real) for each in ancestors) or _is_output(folder)):
                continue
            if len(ancestors) > limits.FOLDER_DEPTH:
                raise UserError(f"{folder} is nested more than {limits.FOLDER_DEPTH} deep, the limit for a dataset.")
            yield folder, (listing := self.listing(folder))
            if depth is None or len(ancestors) < depth:
                pending += [(folder / name, (*ancestors, real)) for name in reversed(listing.folders)]

    def watch(self, file: Path | str) -> int:
        """Records that the index depends on a file, and returns the file's size. Call it before reading."""
        try:
            status = os.stat(file)
        except (OSError, ValueError) as error:
            raise UserError(f"{file} cannot be read: {getattr(error, 'strerror', error)}.") from None
        if not S_ISREG(status.st_mode):
            raise UserError(f"{file} is not a file.")
        # Wait out the file system's current clock tick: a second write within it would leave the same timestamps.
        changed = max(status.st_mtime_ns, status.st_ctime_ns)
        tick = clock_tick_ns(changed)
        if 0 <= (age := time.time_ns() - changed) < tick:
            time.sleep((tick - age) / 1e9)
        self.stamps[os.path.abspath(file)] = _stamp(status)
        return status.st_size

    def read_bytes(self, file: Path, limit: int = limits.TABLE_BYTES) -> bytes:
        if self.watch(file) > limit:
            raise UserError(f"{file} is larger than {limit:,} bytes, the limit for a file of its kind.")
        try:
            return file.read_bytes()
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}.") from None

    def read_text(self, file: Path, limit: int = limits.TABLE_BYTES) -> str:
        try:
            return self.read_bytes(file, limit).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{file} is not UTF-8 text at byte {error.start}. Save it as UTF-8.") from None

    def read_lines(self, file: Path, limit: int = limits.TABLE_BYTES) -> list[str]:
        """Returns the file's non-blank lines, stripped."""
        return list(filter(None, map(str.strip, self.read_text(file, limit).splitlines())))

    def sample(self, file: Path, length: int = 1 << 16) -> bytes:
        """Returns the first and last `length` bytes of a file, for recognising its format.

        Zero bytes are removed, so that ASCII patterns match UTF-16 text too.
        """
        try:
            size = self.watch(file)
            with file.open("rb") as opened:
                start = opened.read(length)
                opened.seek(max(length, size - length))
                return (start + opened.read(length)).replace(b"\0", b"")
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}.") from None

    def is_unchanged(self, stamps: Stamps) -> bool:
        """Returns whether every file and folder is unchanged since `stamps` was recorded."""
        for path, stamp in stamps.items():
            if path.endswith(os.sep):
                self.listing(Path(path))
            try:
                if stamp != (self.stamps[path] if path.endswith(os.sep) else _stamp(os.stat(path))):
                    return False
            except OSError:
                return False
        return True


def clock_tick_ns(file_time: int) -> int:
    """Estimates the resolution of a file system's clock from one of its timestamps, in nanoseconds."""
    return _CLOCK_TICK_NS if file_time % 10**9 else _COARSE_TICK_NS


def _stamp(status: os.stat_result) -> str:
    """Returns a file's size and times. The change time is included because no tool can set it back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_output(folder: Path) -> bool:
    """Returns whether the folder is a run's output folder, or holds only check-data's pictures."""
    if os.path.exists(folder / "classes.png"):
        listing = _list(os.path.join(folder, ""))
        if {*listing.folders, *listing.images} <= {"classes.png", "samples.png"}:
            return True
    return os.path.exists(folder / "log.txt") and any(os.path.exists(folder / n) for n in (".lock", "config.yaml"))


def _list(folder: str) -> Listing:
    listing = Listing()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name, lower = entry.name, entry.name.lower()
                if name[0] == "." or lower in _IGNORED_NAMES:
                    continue
                # Following each link of a folder of linked images would take long.
                if lower.endswith(PHOTO_SUFFIXES) and not entry.is_dir(follow_symlinks=False):
                    listing.images.append(name)
                else:
                    (listing.folders if entry.is_dir() else listing.others).append(name)
    except PermissionError as error:
        if not folder.endswith(f"lost+found{os.sep}"):
            raise UserError(f"{folder} cannot be read: {error.strerror}.") from None
    except (OSError, ValueError):
        pass
    if arrays := _array_images(listing):
        listing.images.extend(arrays)
        listing.others[:] = set(listing.others) - arrays
    for names in (listing.folders, listing.images, listing.others):
        names.sort()
    return listing


def _array_images(listing: Listing) -> set[str]:
    """Returns the arrays that are named after no image, if they outnumber the folders and the images but TIFFs."""
    if not (arrays := [name for name in listing.others if name.lower().endswith(ARRAY_SUFFIX)]):
        return set()
    taken = {*listing.images, *(os.path.splitext(name)[0] for name in listing.images)}
    own = {name for name in arrays if os.path.splitext(name)[0] not in taken}
    photos = sum(not name.lower().endswith((".tif", ".tiff")) for name in listing.images)
    return own if len(own) > photos + len(listing.folders) else set()
