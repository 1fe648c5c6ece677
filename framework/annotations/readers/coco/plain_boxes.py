"""The usual results file, of boxes alone under numeric ids, read a column at a time."""

import itertools
from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from framework.annotations.ground_truth import GroundTruth

_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class _Box(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, float, float]
    score: float
    segmentation: None = None
    keypoints: None = None


class PlainBoxes:
    """Raises one of msgspec's errors for any other content."""

    def __init__(self, content: bytes) -> None:
        records = msgspec.json.decode(content, type=list[_Box])
        self._image_ids = np.fromiter(map(attrgetter("image_id"), records), np.int64, len(records))
        self._category_ids = np.fromiter(map(attrgetter("category_id"), records), np.int64, len(records))
        self._scores = np.fromiter(map(attrgetter("score"), records), np.float64, len(records))
        numbers = itertools.chain.from_iterable(map(attrgetter("bbox"), records))
        self._boxes = np.fromiter(numbers, np.float64, 4 * len(records)).reshape(-1, 4)

    def matched(self, positions: Mapping[str, int], truth: GroundTruth) -> NDArray[np.float64] | None:
        """Returns `CocoResults`'s (D, 7) array, or None if any record is at fault. `positions` are by image id."""
        image_ids, places = np.unique(self._image_ids, return_inverse=True)
        images = np.array([positions.get(str(each), -1) for each in image_ids.tolist()], np.int64)[places]
        is_known = np.isin(self._category_ids, list(truth.index.categories))
        if (images < 0).any() or not is_known.all() or not np.isfinite(self._boxes.sum(1)).all():
            return None
        kept = np.isin(self._category_ids, list(truth.label_of))
        return np.column_stack([images, self._boxes, self._scores, self._category_ids])[kept]
