"""The two forms of (N, 4) boxes: COCO's x, y, width and height, and the corners x1, y1, x2 and y2."""

import numpy as np
from numpy.typing import NDArray


def to_corners(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def from_corners(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
