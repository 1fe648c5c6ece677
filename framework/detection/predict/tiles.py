"""Merges the detections of an image's overlapping tiles, in time and memory that grow with their number.

Inside this module a box is (-x1, -y1, x2, y2). A larger value is then further out on every side, and the intersection
of two boxes is their minimum.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from framework import Tile, rle

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

Record = dict[str, Any]  # one detection, as predictions.json has it

_OUTWARDS = np.array([-1, -1, 1, 1])
_LOWEST_SCORE = 0.02
_MARGIN = 0.005  # of a tile's side. A box as near as that to an edge inside the image is taken to be cut by it
_SAME_OBJECT = 0.5  # the IoU, where both tiles can see, above which they have found one object
# A tile's weight for an object falls with the part that it cannot see, its level, and if the object is small in it.
_VISIBLE_POWER, _LEVEL_WEIGHT, _SMALL = 4, 0.1, 0.15
_EDGE_LEVEL_WEIGHT = 0.3  # as _LEVEL_WEIGHT, for edges. With less, a round object's pieces would outvote a whole view
_SCORE_POWER = 4  # of the mean over tiles. A plain mean would fall well under the thresholds of whole images
_OUTLIER = 0.08  # of a box's side. A tile that puts an edge that far from the median has half its weight
_UNFINISHED = 0.5  # the factor on the score of an object that no tile has seen one side of


class Piece(NamedTuple):
    """One tile's view of an object: its `record` there, whether the tile's edge cuts it, and how much it counts."""

    record: Record
    tile: Tile
    is_cut: bool
    weight: float

    def to_image(self, points: ArrayLike) -> Floats:
        """Maps (N, 2) points from the tile's pixels to the image's."""
        return _to_image(np.asarray(points, dtype=np.float64), self.tile)


class Geometry(Protocol):
    """Compares and joins the pieces of objects whose upright boxes say too little."""

    def overlaps(self, pieces: Sequence[Piece], others: Sequence[Piece]) -> Floats:
        """Returns the IoU of each of `others` with the object that `pieces` show, where both tiles can see."""

    def join(self, pieces: Sequence[Piece]) -> Record:
        """Returns the keys that place the object in the image, from all its pieces."""


def merge_detections(
    tiles: Sequence[Tile], size: tuple[int, int], across_classes: bool = False, geometry: Geometry | None = None
) -> list[Record]:
    """Returns one record for each object, best first.

    The pieces of an object that tiles have cut are joined. Each side of its box is a mean over the tiles that saw that
    side. Its score is a mean over all tiles that show it, so a false box that only one of them gives counts for little.
    With `across_classes`, tiles may give one object different labels, and the surest of them decides.
    """
    if len(tiles) == 1:
        return list(tiles[0].records)
    return sorted(_Merger(tiles, size, across_classes, geometry).merge(), key=lambda record: -record["score"])


class _Grid:
    """Finds the tiles over a box by bisection. It holds one level's, which fill rows and columns."""

    def __init__(self, numbers: Rows, corners: Floats) -> None:
        """Takes the numbers of the grid's tiles, and the (x1, y1, x2, y2) of all tiles."""
        (lefts, columns), (tops, rows) = (np.unique(corners[numbers, axis], return_inverse=True) for axis in (0, 1))
        self._lefts, self._tops = lefts.tolist(), tops.tolist()
        self._width, self._height = (corners[numbers[0], 2:] - corners[numbers[0], :2]).tolist()
        self._numbers = np.zeros((len(tops), len(lefts)), dtype=np.intp)
        self._numbers[rows, columns] = numbers

    def over(self, x1: float, y1: float, x2: float, y2: float) -> list[int]:
        columns = slice(bisect_right(self._lefts, x1 - self._width), bisect_left(self._lefts, x2))
        rows = slice(bisect_right(self._tops, y1 - self._height), bisect_left(self._tops, y2))
        return self._numbers[rows, columns].ravel().tolist()


class _Merger:
    def __init__(
        self, tiles: Sequence[Tile], size: tuple[int, int], across_classes: bool, geometry: Geometry | None
    ) -> None:
        self._tiles, self._size, self._geometry = tiles, size, geometry
        corners = np.array([tile.window for tile in tiles], dtype=np.float64)
        self._windows, self._sides = corners * _OUTWARDS, (corners[:, 2:] - corners[:, :2]).max(1)
        self._levels = np.array([tile.level for tile in tiles])
        self._grids = [_Grid(np.flatnonzero(self._levels == level), corners) for level in np.unique(self._levels)]

        found = [(n, each) for n, tile in enumerate(tiles) for each in tile.records if each["score"] >= _LOWEST_SCORE]
        self._records = [record for _, record in found]
        self._tile_of = tile_of = np.array([number for number, _ in found], dtype=np.intp)
        self._scores = np.array([record["score"] for record in self._records])
        boxes = [_to_image(np.reshape(record["box"], (2, 2)), tiles[number]) for number, record in found]
        self._boxes = np.reshape(boxes, (-1, 4)) * _OUTWARDS
        is_inner = corners != [0, 0, *size[::-1]]
        self._is_cut = is_inner[tile_of] & (self._windows[tile_of] - self._boxes < _MARGIN * self._sides[tile_of, None])
        self._is_free = np.ones(len(found), dtype=bool)
        self._rows_of = defaultdict(list)
        self._groups = [None if across_classes else record["label"] for record in self._records]
        for row, (number, _) in enumerate(found):
            self._rows_of[number, self._groups[row]].append(row)

    def merge(self) -> list[Record]:
        trust = self._scores * _LEVEL_WEIGHT ** self._levels[self._tile_of] / (1 + self._is_cut.any(1))
        return [self._describe(*self._grow(row)) for row in np.argsort(-trust, kind="stable") if self._is_free[row]]

    def _grow(self, first: int) -> tuple[Rows, Floats, NDArray[np.bool_]]:
        """Gathers an object's detections, one a tile at most. It returns them, its box, and its open sides."""
        group, rows = self._groups[first], np.array([first])
        members, box, is_open = rows, self._boxes[first], self._is_cut[first]
        while len(rows):
            self._is_free[rows] = False
            others = set(self._tiles_over(box)).difference(self._tile_of[members].tolist())
            near = np.array([row for tile in sorted(others) for row in self._rows_of.get((tile, group), ())], np.intp)
            near = near[self._is_free[near]]
            ours = np.minimum(box, self._windows[self._tile_of[near]])
            theirs = np.where(is_open, np.minimum(self._boxes[near], box), self._boxes[near])
            shared = _area(np.minimum(ours, theirs))
            overlaps = shared / np.maximum(_area(ours) + _area(theirs) - shared, 1e-9)
            if self._geometry and (touches := overlaps > 0).any():
                overlaps[touches] = self._geometry.overlaps(self._pieces(members), self._pieces(near[touches]))
            order = np.argsort(-overlaps * self._scores[near], kind="stable")
            rows = near[order[overlaps[order] > _SAME_OBJECT]]
            if len(rows):
                rows = rows[np.unique(self._tile_of[rows], return_index=True)[1]]
                members = np.concatenate([members, rows])
                weights = self._member_weights(members)[:, None] * ~self._is_cut[members]
                is_open, boxes = ~weights.any(0), self._boxes[members]
                # Cutting a slanting object also moves a side of its upright box that is not at the cut.
                box = np.where(is_open | bool(self._geometry), boxes.max(0), _robust_mean(boxes, weights))
        return members, box, is_open

    def _describe(self, members: Rows, box: Floats, is_open: NDArray[np.bool_]) -> Record:
        tiles = self._tile_of[members]
        total = self._tile_weights(box, np.array(self._tiles_over(box), np.intp)).sum()
        votes = self._tile_weights(box, tiles) @ self._scores[members] ** _SCORE_POWER
        score = (votes / total) ** (1 / _SCORE_POWER) if total else 0
        best = members[self._member_weights(members).argmax()]
        record = self._records[best] | {
            "score": float(score) * (_UNFINISHED if is_open.any() else 1),
            "box": ((box * _OUTWARDS).round(3) + 0).tolist(),
        }
        if record.get("keypoints"):
            points = np.array(record["keypoints"], dtype=np.float64)
            points[:, :2] = _to_image(points[:, :2], self._tiles[self._tile_of[best]]).round(3)
            record["keypoints"] = points.tolist()
        if record.get("mask") is not None:
            is_piece = self._levels[tiles] == self._levels[self._tile_of[best]]
            pieces = members[is_piece] if self._is_cut[best].any() else [best]
            record["mask"] = rle.unite(list(map(self._move_mask, pieces)))
        return record | self._geometry.join(self._pieces(members)) if self._geometry else record

    def _pieces(self, rows: Rows) -> list[Piece]:
        details = zip(rows.tolist(), self._is_cut[rows].any(1).tolist(), self._member_weights(rows), strict=True)
        return [Piece(self._records[row], self._tiles[self._tile_of[row]], *rest) for row, *rest in details]

    def _tiles_over(self, box: Floats) -> list[int]:
        corners = (box * _OUTWARDS).tolist()
        return [number for grid in self._grids for number in grid.over(*corners)]

    def _member_weights(self, rows: Rows) -> Floats:
        """Favours the surest detection, the largest piece, and the finest level."""
        levels = self._levels[self._tile_of[rows]]
        return (self._scores[rows] * (_area(self._boxes[rows]) + 1) * _EDGE_LEVEL_WEIGHT**levels) ** 2

    def _tile_weights(self, box: Floats, tiles: Rows) -> Floats:
        area = max(float(_area(box)), 1e-9)
        visible = _area(np.minimum(box, self._windows[tiles])) / area
        sharpness = np.minimum(area / (_SMALL * self._sides[tiles]) ** 2, 1)
        return visible**_VISIBLE_POWER * _LEVEL_WEIGHT ** self._levels[tiles] * sharpness

    def _move_mask(self, row: int) -> rle.Rle:
        """Returns a detection's mask as one of the whole image. Only the pixels of its box are ever held."""
        mask, tile = dict(self._records[row]["mask"]), self._tiles[self._tile_of[row]]
        x1, y1, x2, y2 = rle.corners(mask)
        pixels = rle.decode(mask)[y1:y2, x1:x2]
        left, top, right, bottom = _to_image(np.array([[x1, y1], [x2, y2]]), tile).round().astype(int).ravel().tolist()
        if pixels.shape != (bottom - top, right - left):
            enlarged = Image.fromarray(255 * pixels).resize((right - left, bottom - top), Image.Resampling.BILINEAR)
            pixels = np.asarray(enlarged) >> 7
        return place_rle(pixels, top, left, self._size)


def _robust_mean(boxes: Floats, weights: Floats) -> Floats:
    """Returns the weighted mean of each edge, in which values far from the weighted median count for little."""
    order = boxes.argsort(0)
    totals = np.take_along_axis(weights, order, 0).cumsum(0)
    median = np.take_along_axis(boxes, order, 0)[(totals >= totals[-1] / 2).argmax(0), range(4)]
    sides = np.tile(np.maximum(boxes.max(0).reshape(2, 2).sum(0), 1), 2)
    weights = weights / (1 + ((boxes - median) / (_OUTLIER * sides)) ** 2)
    return (weights * boxes).sum(0) / (weights.sum(0) + ~weights.any(0))


def _area(boxes: Floats) -> Floats:
    sides = np.maximum(boxes[..., :2] + boxes[..., 2:], 0)
    return sides[..., 0] * sides[..., 1]


def _to_image(points: Floats, tile: Tile) -> Floats:
    """Maps (N, 2) points from a tile's pixels to the image's."""
    left, top, right, bottom = tile.window
    return points * ((right - left) / tile.size[1], (bottom - top) / tile.size[0]) + (left, top)


def place_rle(bitmap: NDArray[Any], top: int, left: int, size: tuple[int, int]) -> rle.Rle:
    """Encodes an image of `size` that is empty but for an (h, w) bitmap, without making that image."""
    columns, rows = np.nonzero(np.diff(bitmap.T.astype(bool), axis=1, prepend=False, append=False))
    edges, repeats = np.unique((columns + left) * size[0] + rows + top, return_counts=True)
    edges = edges[(repeats == 1) & (edges < size[0] * size[1])]  # a run may go on into the next column
    counts = np.diff(edges, prepend=0, append=size[0] * size[1])
    return rle.unite([{"size": list(size), "counts": counts.tolist()}])
