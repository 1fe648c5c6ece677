"""Finds the image files that annotations name, even if the recorded paths are wrong."""

import functools
import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from framework.annotations.findings import Findings
from framework.annotations.folder import IMAGE_SUFFIXES, DataFolder, Listing
from framework.annotations.index import Index, pack_names
from framework.annotations.splits import role_of
from framework.annotations.uploads import UPLOAD_PREFIX, uploaded_names
from framework.errors import some_of

_NAMES_TRIED = 200
_PARTS_COMPARED = 3


def locate_images(
    index: Index, data: DataFolder, split: str, given: Path | None, findings: Findings
) -> tuple[Index, set[int]]:
    """Returns the index with every file as a path from `index.folder`, and the positions of missing images.

    `given` is the folder of images, if the user has named one.
    """
    names = [index.name(position).replace("\\", "/") for position in range(len(index))]
    finder = _ImageFinder(data, split)
    folder = given or index.folder or finder.likeliest_folder(index.source, names)
    lost = finder.absent(names, folder)
    found = finder.match_by_name(lost, set(names) - lost, folder, given) if lost else {}
    missing = lost - found.keys()
    if missing:
        findings.error(
            f"{index.source}: {len(missing)} of its {len(names)} images are not in {folder}, by their path or by a "
            f"unique name: {some_of(sorted(missing))}. Check the folder, or remove them from the file."
        )
    if found:
        findings.repair(f"{index.source}: {len(found)} images are not at their recorded paths, and were found by name.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        findings.repair(
            f"{index.source}: {len(repeated)} images have several records, and each counts as an image with only its "
            f"own objects. Were two exports merged? {some_of(repeated)}."
        )
    positions = {position for position, name in enumerate(names) if name in missing} if missing else set()
    return replace(index, folder=folder, files=pack_names(found.get(name, name) for name in names)), positions


def moved_images(names: list[str], data: DataFolder, split: str) -> dict[str, str]:
    """Maps each name that is not a valid path from the root to the path where its image will be found."""
    finder = _ImageFinder(data, split)
    lost = finder.absent(names, data.root)
    return finder.match_by_name(lost, set(names) - lost, data.root, None) if lost else {}


def image_stems(data: DataFolder, given: Path | None) -> set[str]:
    """Returns the `stem_key` of every image that `locate_images` could find by name."""
    finder = _ImageFinder(data, "")
    return {
        stem_key(name) for _, listing in finder.walk(given or finder.search_root(), given) for name in listing.images
    }


def stem_key(path: str) -> str:
    """Returns an image's base name without its suffix, if it has one, in the form in which names are compared."""
    name = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


class _ImageFinder:
    def __init__(self, data: DataFolder, split: str) -> None:
        self._data, self._split, self._role = data, split, role_of(split)

    def absent(self, names: list[str], folder: Path) -> set[str]:
        """Returns the names that are not files under `folder`."""

        @functools.cache
        def present(parent: str) -> set[str]:
            # Listing each folder once is far faster than a stat for each file, above all on a network disk.
            listing = self._data.listing(folder / parent)
            return {*listing.images, *listing.others}

        return {name for name in names if (parts := name.rpartition("/"))[2] not in present(parts[0] + parts[1])}

    def likeliest_folder(self, source: Path, names: list[str]) -> Path:
        """Returns the usual place that has the most of the images. In a tie, the split's own folder wins."""
        home = source if source.is_dir() else source.parent
        is_inside = home != self._data.root or self._data.file
        tops = [home, Path(os.path.normpath(home / "..")), self._data.root] if is_inside else [home]
        shared = [place for top in tops for place in (top, *self._subfolders(top, ("images", "jpegimages", "data")))]
        own = [place / name for place in shared for name in self._data.listing(place).folders if self._is_split(name)]
        own.sort(key=lambda place: place.name.lower() != self._split.lower().replace("-dev", ""))
        own += [inner for place in own for inner in self._subfolders(place, ("images", "data"))]
        tried = names[:: len(names) // _NAMES_TRIED + 1]
        places = [home, *own, *shared] if role_of(home.name) else [*own, *shared]
        missed = {place: len(self.absent(tried, place)) for place in dict.fromkeys(places)}
        best = min(missed, key=missed.__getitem__)
        return best if missed[best] < len(set(tried)) else own[0] if own else self.search_root()

    def match_by_name(self, lost: set[str], taken: set[str], folder: Path, given: Path | None) -> dict[str, str]:
        """Maps each `lost` name to the one file whose path ends most like it, ignoring letter case.

        No file is matched to two names, or to a name if it is in `taken`.
        """
        uploads = {name: base for name in lost if UPLOAD_PREFIX.match(base := posixpath.basename(name))}
        for top in dict.fromkeys([folder] if given else [folder, self.search_root()]):
            on_disk, as_uploaded = defaultdict(list), defaultdict(list)
            for parent, listing in self.walk(top, given):
                path = Path(os.path.relpath(parent, folder)).as_posix()
                if self._role is None or role_of(parent.relative_to(top).as_posix()) in (None, self._role):
                    for name in listing.images:
                        file = name if path == "." else f"{path}/{name}"
                        for key in (*_path_endings(file), *_path_endings(posixpath.splitext(file)[0])):
                            on_disk[key].append(file)
                        for key in uploaded_names(name) if uploads else ():
                            as_uploaded[key].append(file)
            matches = {name: _unique_match(on_disk, name) or _unique_match(on_disk, unquote(name)) for name in lost}
            for name, base in uploads.items():
                if not matches[name] and len(files := as_uploaded[UPLOAD_PREFIX.sub("", unquote(base))]) == 1:
                    matches[name] = files[0]
            claims = Counter([*taken, *matches.values()])
            if found := {name: file for name, file in matches.items() if file and claims[file] == 1}:
                return found
        return {}

    def walk(self, top: Path, given: Path | None) -> Iterator[tuple[Path, Listing]]:
        """Walks a folder, but only a few levels of one that is outside the data and that the user has not named."""
        return self._data.walk(top, None if top.is_relative_to(self._data.root) or given else 3)

    def search_root(self) -> Path:
        """Returns the widest folder to search: the root, or its parent if `--data` is a file with no images near."""
        root = self._data.root
        if self._data.file and not any(listing.images for _, listing in self._data.walk(root)):
            return Path(os.path.normpath(root / ".."))
        return root

    def _subfolders(self, folder: Path, names: tuple[str, ...]) -> list[Path]:
        return [folder / name for name in self._data.listing(folder).folders if name.lower() in names]

    def _is_split(self, name: str) -> bool:
        return name.lower() == self._split.lower() or bool(self._role and role_of(name) == self._role)


def _path_endings(path: str) -> list[str]:
    """Returns the last three, two and one components of a path, in that order, case-folded."""
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return ["/".join(parts[-length:]) for length in range(min(len(parts), _PARTS_COMPARED), 0, -1)]


def _unique_match(on_disk: dict[str, list[str]], name: str) -> str | None:
    files = next(filter(None, map(on_disk.get, _path_endings(name.strip()))), [])
    return files[0] if len(files) == 1 else None
