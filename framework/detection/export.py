"""Pads the detections of an exported graph, and matches them with PyTorch's."""

import torch
from torch import Tensor

_TOLERANCES = {"labels": 0.0, "scores": 1e-3, "boxes": 0.1, "keypoints": 0.1}
_OTHER_TOLERANCE = 1e-2
_MASK_TOLERANCE = 0.02  # the fraction of a mask's pixels that may differ


def pad_detections(images: list[dict[str, Tensor]], limit: int) -> dict[str, Tensor]:
    """Returns each field as (N, `limit`, ...), with zeros after an image's detections, and their (N,) `count`."""

    def pad(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(limit, *map(int, rows.shape[1:]))])[:limit]

    padded = {name: torch.stack([pad(found[name]) for found in images]) for name in images[0]}
    is_real = torch.stack([pad(torch.ones_like(found["labels"], dtype=torch.int64)) for found in images])
    return padded | {"count": is_real.sum(1)}


def pair_detections(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> tuple[int, int]:
    """Returns the number of pairs of detections that agree in every output, and of the detections left over."""
    counts = [len(each["boxes"]) for each in (expected, actual)]
    names = [name for name in expected if expected[name].shape[:1] == (counts[0],)]
    if any(len(actual[name]) != counts[1] for name in names):
        return 0, sum(counts) + 1
    if not all(counts) or expected["boxes"].shape[1:] != actual["boxes"].shape[1:]:
        return 0, sum(counts)
    near = (expected["boxes"][:, None] - actual["boxes"]).abs().amax(2) <= _TOLERANCES["boxes"]
    rows, columns = set(), set()
    for row, column in near.nonzero().tolist():
        is_free = row not in rows and column not in columns
        if is_free and all(_agree(name, expected[name][row], actual[name][column]) for name in names):
            rows.add(row)
            columns.add(column)
    return len(rows), sum(counts) - 2 * len(rows)


def _agree(name: str, expected: Tensor, actual: Tensor) -> bool:
    if expected.shape != actual.shape:
        return False
    close = (expected.float() - actual.float()).abs() <= _TOLERANCES.get(name, _OTHER_TOLERANCE)
    if name == "masks":  # rounding flips a few pixels on the edge of a mask that has been binarised
        return int((~close).sum()) <= _MASK_TOLERANCE * int(expected.count_nonzero())
    return bool(close.all())
