"""Reads YOLO datasets in Ultralytics' and Darknet's layouts: a text file of labels for each image."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath

from framework.annotations import limits
from framework.annotations.boxes import describe_rotated
from framework.annotations.builder import IndexBuilder
from framework.annotations.class_names import distinct_names
from framework.annotations.folder import DataFolder
from framework.annotations.image_lookup import moved_images
from framework.annotations.readers.yolo_project import Project, project_files, read_project
from framework.annotations.readers.yolo_rows import is_oriented_box, look_like_poses, parse_row
from framework.annotations.splits import is_role_name, role_of, split_of_folder
from framework.errors import UserError, some_of
from framework.registry import READERS

IMAGE_FOLDERS = ("images", "jpegimages")

_NOT_LABELS = ("classes", "labels", "readme", "license")
_POLYGONS_LOOKED_AT = 200


@READERS.register("yolo", task="detection", tracks_files=True, version=2)
class Yolo:
    """a YAML file with `names`, or obj.names, classes.txt or labels.txt, with a .txt file of labels for each image"""

    def __init__(self, data: DataFolder) -> None:
        self._data = data
        self.splits: dict[str, Path] = {}
        self._sources: dict[str, list[Path]] = defaultdict(list)
        self._missing_entries: dict[str, str] = {}
        files = project_files(data)
        if not files or not (data.file or _has_label_files(data)):
            return
        projects = [read_project(data, file) for file in files]
        self._project = project = projects[0]
        if any((other.names, other.entries) != (project.names, project.entries) for other in projects):
            raise UserError(f"{data.root} has YOLO files that differ: {some_of(files)}. Name one of them as --data.")
        for name, entries in project.entries.items():
            places = {entry: self._find(project, entry) for entry in entries}
            if any(places.values()) or role_of(name) == "train":
                self._sources[name] = [place for place in places.values() if place]
            self._missing_entries |= {entry: name for entry, place in places.items() if place is None}
        for folder, listing in () if project.entries else data.walk(data.root):
            if listing.images:
                self._sources[split_of_folder(folder, data.root)].append(folder)
        if not project.entries and list(self._sources) == ["all"]:
            self._sources = _split_lists(data) or self._sources
        self.splits = dict.fromkeys(self._sources or ["all"], project.file)

    def read(self, split: str, index: IndexBuilder) -> None:
        project, data = self._project, self._data
        index.folder, index.in_fractions = data.root, True
        index.keypoint_names = _keypoint_names(project)
        names = distinct_names(project.names, project.file, index.findings)
        for class_id, name in sorted(names.items()):
            index.add_class(name, class_id)
        if blanks := project.blank_ids:
            index.findings.reread(
                f"{project.file}: the ids {some_of(blanks)} have blank lines among the names. Each later name keeps "
                "its own line's id.",
                since=4,
            )
        for entry in project.entries.get(split, ()):
            named, found = project.file.parent / project.path / entry, self._find(project, entry)
            if project.path and found and os.path.exists(named) and not found.samefile(named):
                index.repair(f"{project.file}: its `path` leads to {named}, but {found} is beside it, and is read.")
        for entry, name in self._missing_entries.items():
            if name == split or (name not in self.splits and role_of(split) == "train"):
                report = index.error if name == split else index.repair
                report(f"{project.file}: its `{name}` is {entry}, which is not in {project.file.parent}.")
        labels, unlabelled = _LabelFiles(data), []
        polygons: list[list[float]] = []
        oriented = 0
        images = list(dict.fromkeys(image for source in self._sources[split] for image in self._images(source)))
        paths = [os.path.join(labels.from_root(folder), name) for folder, name in images]
        moved = moved_images(paths, data, split)
        # An image that a list names has been looked at, and one that only lies in the folder may not have been.
        is_listed = any(not source.is_dir() for source in self._sources[split])
        folders = () if is_listed else {folder for folder, _ in images}
        uncorrected = {
            each for each in folders if any(map(Path(os.path.abspath(each)).is_relative_to, data.uncorrected))
        }
        for (folder, name), path in zip(images, paths, strict=True):
            file = labels.of(folder, name)
            if file is None and path in moved:
                file = labels.of((data.root / moved[path]).parent, os.path.basename(moved[path]))
            if file is None and folder in uncorrected:
                continue
            index.add_image(path)
            if file:
                with index.findings.collecting():
                    found_here = self._read_labels(file, names, index)
                    oriented += sum(map(is_oriented_box, found_here))
                    polygons += found_here[: _POLYGONS_LOOKED_AT - len(polygons)]
            else:
                unlabelled.append(name)
        self._report_polygons(polygons, oriented, split, index)
        if labels.from_outer_folder:
            index.findings.reread(
                f"{project.file}: {labels.from_outer_folder} images are in a folder `images` within another, and have "
                "their labels beside the outer one."
            )
        for file, sharing in labels.shared():
            index.error(f"{file} would be the labels of each of {some_of(sharing)}. Give each image a name of its own.")
        if images and len(unlabelled) == len(images) and role_of(split) != "test":
            index.error(
                f"{project.file}: none of the {len(images)} images of `{split}` has a label file. That of "
                "images/a.jpg is labels/a.txt, or a.txt beside it."
            )
        elif unlabelled:
            index.repair(
                f"{project.file}: {len(unlabelled)} images of `{split}` have no label file, and count as having no "
                f"objects: {some_of(unlabelled)}."
            )
        if orphans := labels.without_an_image():
            index.repair(
                f"{project.file}: {len(orphans)} label files have no image, and were left out: {some_of(orphans)}."
            )

    def _report_polygons(self, polygons: list[list[float]], oriented: int, split: str, index: IndexBuilder) -> None:
        file = self._project.file
        if oriented and not index.wanted.contours:
            index.repair(f"{file}: in `{split}`, {describe_rotated(oriented)}, or as masks.")
        if self._project.keypoint_shape == (0, 3) and look_like_poses(polygons):
            index.error(
                f"{file}: the rows of `{split}` look like a box and its keypoints. Give `kpt_shape` in the YAML file, "
                "as [points, 2 or 3]. If they are polygons, give `kpt_shape: [0, 2]`."
            )

    def _find(self, project: Project, entry: str) -> Path | None:
        """Resolves a folder or list that the project file names, or returns None.

        Places beside the project file come first, since its `path` may be another machine's, or another copy of the
        data.
        """
        home, written = project.file.parent, PurePosixPath(entry.replace("\\", "/"))
        base = Path(os.path.normpath(home / project.path.replace("\\", "/")))
        parts = [part for part in written.parts if part not in ("..", "/")]
        is_inside = Path(os.path.abspath(base)).is_relative_to(os.path.abspath(home))
        near = [home.joinpath(*parts[start:]) for start in range(len(parts) or 1)]
        own_role = role_of("/".join(parts[-2:]))
        # Do not shorten train/images to `images`, which could hold another split or all of them.
        near = [place for place in near if not own_role or role_of(place.relative_to(home).as_posix())]
        tail = [part for part in project.path.replace("\\", "/").split("/") if part not in ("", "..")]
        inside = [home.joinpath(*tail[start:], *parts) for start in range(len(tail))]
        places = [*near[:1], base / written, home / written, *inside, *near[1:]]
        if is_inside:
            places.insert(0, base.joinpath(*parts))
        return next((Path(os.path.normpath(place)) for place in places if self._exists(place)), None)

    def _exists(self, path: Path) -> bool:
        self._data.listing(path.parent)  # so that the cached index goes stale if the path appears
        return os.path.exists(path)

    def _images(self, source: Path) -> list[tuple[Path, str]]:
        if source.is_dir():
            depth = None if self._project.entries else 0
            return [(folder, name) for folder, listing in self._data.walk(source, depth) for name in listing.images]
        lines = [line.replace("\\", "/").rpartition("/") for line in self._data.read_lines(source)]
        listing = Project(source, {}, path=os.path.relpath(self._project.file.parent, source.parent))
        folders = {
            written: self._find(listing, written or ".")
            or self._find(self._project, written)
            or source.parent / written
            for written in {written for written, *_ in lines}
        }
        return [(folders[written], name) for written, _, name in lines]

    def _read_labels(self, file: Path, names: dict[int, str], index: IndexBuilder) -> list[list[float]]:
        """Adds the file's objects, and returns their polygons."""
        polygons = []
        for number, line in enumerate(self._data.read_text(file, limits.LABEL_FILE_BYTES).splitlines(), 1):
            if line.strip():
                try:
                    row = parse_row(line, names, self._project.keypoint_shape)
                    index.add_object(names[row.class_id], row.corners, row.polygon, row.keypoints)
                    if row.polygon:
                        polygons.append(row.polygon)
                except ValueError as error:
                    index.error(f"{file}:{number}: {error}")
        return polygons


class _LabelFiles:
    """Finds each image's label file, and remembers which files were used."""

    def __init__(self, data: DataFolder) -> None:
        self._data = data
        self._by_folder: dict[Path, dict[str, Path]] = {}
        self._from_root: dict[Path, str] = {}
        self._in_outer_folder: set[Path] = set()
        self._used: dict[Path, dict[str, None]] = defaultdict(dict)  # the images that use each label file

    def from_root(self, folder: Path) -> str:
        if folder not in self._from_root:
            self._from_root[folder] = "" if (path := os.path.relpath(folder, self._data.root)) == "." else path
        return self._from_root[folder]

    def of(self, folder: Path, image: str) -> Path | None:
        if folder not in self._by_folder:
            outer, usual = self._places(folder)
            files = [(place, name) for place in (*outer, *usual) for name in self._data.listing(place).others]
            texts = [(name[:-4], place / name) for place, name in files if name.lower().endswith(".txt")]
            self._in_outer_folder.update(file for _, file in texts if outer and file.parent in outer)
            self._by_folder[folder] = {stem.lower(): file for stem, file in texts} | dict(texts)
        files_here, stem = self._by_folder[folder], os.path.splitext(image)[0]
        if file := files_here.get(stem) or files_here.get(image) or files_here.get(stem.lower()):
            self._used[file][image] = None
        return file

    @property
    def from_outer_folder(self) -> int:
        return len(self._in_outer_folder & self._used.keys())

    def shared(self) -> list[tuple[Path, list[str]]]:
        """Returns the label files that match several images, each with those images."""
        return [(file, list(images)) for file, images in self._used.items() if len(images) > 1]

    def without_an_image(self) -> list[str]:
        """Returns the label files that have no image. An image that the split's list omits still counts."""
        orphans = set()
        for folder, files in self._by_folder.items():
            stems = {os.path.splitext(name)[0] for name in self._data.listing(folder).images}
            unused = (file for file in files.values() if file not in self._used)
            orphans |= {file.name for file in unused if file.stem not in stems and _is_label_file(file.name)}
        return sorted(orphans)

    def _places(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """Returns the outer and the usual folders for the labels of the images in `folder`, lowest priority first.

        The usual ones are the folder itself, its subfolder `labels`, and its path with the last `images` replaced by
        `labels`. The outer ones have an earlier `images` within the data replaced.
        """

        def labels_in(parent: Path, rest: Path) -> list[Path]:
            return [parent / name / rest for name in self._data.listing(parent).folders if name.lower() == "labels"]

        folder, root = Path(os.path.abspath(folder)), Path(os.path.abspath(self._data.root))
        tops = [each for each in (folder, *folder.parents) if each.name.lower() in IMAGE_FOLDERS]
        outer, last = (
            [place for top in some for place in labels_in(top.parent, folder.relative_to(top))]
            for some in ([top for top in tops[:0:-1] if root in top.parents], tops[:1])
        )
        return outer, [folder, *labels_in(folder, Path()), *last]


def _is_label_file(name: str) -> bool:
    stem = name.lower().partition(".")[0]
    return name.lower().endswith(".txt") and stem not in _NOT_LABELS and not is_role_name(stem)


def _has_label_files(data: DataFolder) -> bool:
    """Returns whether any .txt file is named after an image. Other layouts have class lists and text files too."""
    names = {each for name in data.image_names() for each in (name.lower(), _stem(name).lower())}
    # With no images here, accept any label file: `path` may lead to the images, or reading will report them missing.
    return any(file.stem.lower() in names if names else _is_label_file(file.name) for file in data.files(".txt"))


def _split_lists(data: DataFolder) -> dict[str, list[Path]]:
    """Returns Darknet's train.txt and valid.txt by split, for data in which no obj.data names them."""
    lists = defaultdict(list)
    for file in data.files(".txt"):
        if is_role_name(file.stem) and file.stem not in map(_stem, data.listing(file.parent).images):
            lists[file.stem.lower()].append(file)
    return lists if "train" in map(role_of, lists) else {}


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _keypoint_names(project: Project) -> tuple[str, ...]:
    """Names the keypoints `left N` and `right N` as `flip_idx` pairs them, since flipping goes by name."""
    flips = project.flips if len(project.flips) == project.keypoint_shape[0] else range(project.keypoint_shape[0])
    return tuple(
        str(point) if point == other else f"{'left' if point < other else 'right'} {min(point, other)}"
        for point, other in enumerate(flips)
    )
