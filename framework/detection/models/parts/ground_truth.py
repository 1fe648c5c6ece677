"""A batch's objects as padded tensors, so that all its images are matched at once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework.detection.ops.boxes import take, to_device
from framework.errors import UserError

Objects = dict[str, Tensor]
Matcher = Callable[[Tensor, Tensor, list[int]], Tensor]

BACKGROUND, IGNORED = -1, -2  # what a box is matched to, if not to an object

# The most pairs of a box and an object that are compared at once. A CPU gains nothing from more than its cache holds.
_PAIRS_ON_CPU, _PAIRS = 2**19, 2**26


class GroundTruth:
    """Holds a batch's targets, and their `boxes` (N, G, 4) and `labels` (N, G), padded with zeros to at least one."""

    def __init__(self, targets: Sequence[Objects]) -> None:
        self.targets, self.counts = targets, [len(target["boxes"]) for target in targets]
        self.boxes, self.labels = self.padded("boxes"), self.padded("labels")

    def padded(self, key: str) -> Tensor:
        values = [target[key] for target in self.targets]
        return pad_sequence([values[0].new_zeros(1, *values[0].shape[1:]), *values], batch_first=True)[1:]

    @torch.no_grad()
    def match(self, matcher: Matcher, boxes: Tensor, level_sizes: list[int] | None = None) -> Tensor:
        """Returns (N, A): for (N, A, 4) boxes or (A, 4) anchors, the index of an object, BACKGROUND or IGNORED."""
        boxes = boxes.expand(len(self.counts), -1, -1)
        groups = self._groups((_PAIRS_ON_CPU if boxes.is_cpu else _PAIRS) // max(boxes.shape[1], 1))
        with torch.autocast(boxes.device.type, enabled=False):
            found = [
                matcher(boxes[rows], self.boxes[rows, :most], level_sizes or [boxes.shape[1]]) for rows, most in groups
            ]
        matches = torch.cat(found)
        if matches.shape != boxes.shape[:2] or matches.dtype != torch.int64:
            raise UserError(
                f"A matcher returns int64 {tuple(boxes.shape[:2])}, not {matches.dtype} {tuple(matches.shape)}."
            )
        return matches.masked_fill(matches >= to_device(self.counts, matches)[:, None], BACKGROUND)

    def labels_of(self, matches: Tensor) -> Tensor:
        """Returns the label of each box's object, and keeps BACKGROUND and IGNORED."""
        return take(self.labels, matches.clamp(min=0)).where(matches >= 0, matches)

    def _groups(self, limit: int) -> Iterator[tuple[slice, int]]:
        """Yields runs of images whose padded objects number at most `limit`, each with its padded count."""
        start, most = 0, 1
        for image, count in enumerate(self.counts):
            if image > start and (image - start + 1) * max(most, count) > limit:
                yield slice(start, image), most
                start, most = image, 1
            most = max(most, count)
        yield slice(start, None), most
