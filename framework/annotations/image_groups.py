"""Groups the images that no split may separate: copies, near copies, and the stretches of a long clip."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from framework.annotations.content import Hashes
from framework.annotations.index import Index
from framework.annotations.near_copies import Pairs, connected_sets, link_near_copies
from framework.annotations.sketches import sketch_images

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+\.\w+")
_SHORTEST_CLIP = 5  # photos
_LONG_CLIP_OF_DATA, _LONG_CLIP_OF_CLASS = 0.5, 0.8  # shares of the images
_MOST_STEP_RATIO = 0.75  # von Neumann's ratio, halved, is 1 for frames in a random order


@dataclass(frozen=True)
class Group:
    """Images that belong on one side of a split.

    Attributes:
        key: names the group, whatever its files are called. Only Roboflow's copies go by their photo's name.
        positions: of its images in the index.
        photos: how many of them are not copies of each other. More than one are near copies.
        stretch_of: the key of the long clip that the group is a stretch of, if any.
    """

    key: str
    positions: list[int]
    photos: int = 1
    stretch_of: str = ""

    @property
    def is_clip(self) -> bool:
        """Whether it is a clip or a stretch of one, and not just a few photos."""
        return self.photos >= _SHORTEST_CLIP or bool(self.stretch_of)


def group_images(index: Index, hashes: Hashes, stretches: int) -> list[Group]:
    """Returns groups that have each image once, so that a hold-out or K folds can be made of whole groups.

    Near copies, and their near copies in turn, are one group. A clip is long if it has most of the images, or nearly
    all of a class, so that neither side could do without it. A long clip becomes `stretches` groups, in order of time.
    """
    photos = group_copies(index, hashes)
    unique, firsts, rows = np.unique(hashes, return_index=True, return_inverse=True)
    sketches = sketch_images(unique, lambda row: index.path(firsts[row]), os.path.abspath(index.source))
    if not len(links := link_near_copies(sketches)):
        return photos
    photo_of = np.zeros(len(index), np.intp)
    for number, photo in enumerate(photos):
        photo_of[photo.positions] = number
    links = photo_of[firsts[links]]
    sets = connected_sets(links, len(photos))
    members = defaultdict(list)
    for number, each in enumerate(sets.tolist()):
        members[each].append(number)

    groups, class_sizes = [], _count_classes(index, list(range(len(index))))
    for numbers in members.values():
        clip = [photos[number] for number in numbers]
        whole = _join(clip, min(photo.key for photo in clip))
        if whole.photos == 1 or not _is_long(whole, index, class_sizes):
            groups.append(whole)
            continue
        outlines = sketches["outline"][rows[[photo.positions[0] for photo in clip]]].astype(np.float32)
        own_links = np.searchsorted(numbers, links[sets[links[:, 0]] == sets[numbers[0]]])
        frames = [clip[number] for number in _order_in_time(index, clip, outlines, own_links)]
        groups += _cut(index, frames, stretches, whole.key)
    return groups


def group_copies(index: Index, hashes: Hashes) -> list[Group]:
    """Returns each photo's copies: equal files, and those that Roboflow has made from one photo.

    The key is that photo's name, which every export keeps, or else the content's hash.
    """
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    keys = [f"sha256 {each}" for each in hashes.tolist()]
    for position, key in enumerate(keys):
        if copy := _ROBOFLOW_COPY.fullmatch(os.path.basename(index.name(position))):
            first, *others = sorted({root(f"name {copy[1]!a}"), root(key)})
            parents |= dict.fromkeys(others, first)
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[root(key)].append(position)
    return [Group(*each) for each in positions.items()]


def describe_groups(index: Index, groups: list[Group]) -> str | None:
    """Returns a line on the near copies, if there are any."""
    parts = []
    if joined := [group for group in groups if group.photos > 1 and not group.stretch_of]:
        names = " and ".join(map(index.name, (joined[0].positions[0], joined[0].positions[-1])))
        count = sum(len(group.positions) for group in joined)
        parts.append(f"{count:,} images are near copies, as {names} are. Their {len(joined):,} groups are not split.")
    if stretches := [group for group in groups if group.stretch_of]:
        count, clips = sum(len(group.positions) for group in stretches), {group.stretch_of for group in stretches}
        parts.append(
            f"{count:,} images are frames of {len(clips):,} long clips, which are split by stretches of time. "
            "Expect a lower score on other clips."
        )
    return " ".join([f"{index.source}:", *parts]) if parts else None


def classes_of(index: Index, positions: list[int]) -> set[int]:
    return {label for position in positions for label in index.category_ids[index.rows(position)].tolist()}


def _count_classes(index: Index, positions: list[int]) -> Counter[int]:
    """Returns how many of the images have each class."""
    return Counter(label for position in positions for label in classes_of(index, [position]))


def _join(photos: list[Group], key: str, stretch_of: str = "") -> Group:
    return Group(key, [position for photo in photos for position in photo.positions], len(photos), stretch_of)


def _is_long(group: Group, index: Index, class_sizes: Counter[int]) -> bool:
    counts = _count_classes(index, group.positions).items() if group.is_clip else ()
    has_a_class = any(count >= max(_SHORTEST_CLIP, _LONG_CLIP_OF_CLASS * class_sizes[label]) for label, count in counts)
    return has_a_class or len(group.positions) > _LONG_CLIP_OF_DATA * len(index)


def _order_in_time(index: Index, frames: list[Group], outlines: NDArray[np.float32], links: Pairs) -> list[int]:
    """Returns the frames' order by name, if the picture changes gradually in that order.

    Otherwise the order is by distance from one end of the clip, along the links between near copies.
    """
    from scipy.sparse import coo_matrix, csgraph

    def natural(number: int) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", names[number])]

    names = [index.name(frame.positions[0]) for frame in frames]
    by_name = sorted(range(len(frames)), key=natural)
    if (np.diff(outlines[by_name], axis=0) ** 2).mean(0).sum() <= _MOST_STEP_RATIO * 2 * outlines.var(0).sum():
        return by_name
    links = np.unique(links, axis=0)
    lengths = np.linalg.norm(outlines[links[:, 0]] - outlines[links[:, 1]], axis=1) + 1e-3
    graph = coo_matrix((lengths, tuple(links.T)), (len(frames), len(frames))).tocsr()
    start = min(range(len(frames)), key=lambda number: frames[number].key)
    end = csgraph.dijkstra(graph, directed=False, indices=start).argmax()
    distances = csgraph.dijkstra(graph, directed=False, indices=end)
    return sorted(range(len(frames)), key=lambda number: (distances[number], frames[number].key))


def _cut(index: Index, frames: list[Group], count: int, key: str) -> list[Group]:
    """Cuts a clip into stretches. If each frame has one class, a stretch takes its share of every class's frames."""
    labels = [tuple(classes_of(index, frame.positions)) for frame in frames]
    if any(len(each) != 1 for each in labels):
        labels = [()] * len(frames)
    totals, seen, stretches = Counter(labels), Counter[tuple[int, ...]](), defaultdict(list)
    for frame, label in zip(frames, labels, strict=True):
        stretches[seen[label] * count // totals[label]].append(frame)
        seen[label] += 1
    return [_join(stretches[number], f"{key} stretch {number}", key) for number in sorted(stretches)]
