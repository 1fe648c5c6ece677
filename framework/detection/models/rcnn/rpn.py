"""An R-CNN's first stage, the region proposal network (RPN)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.boxes import Sizes, at_most, clip_boxes, grouped_nms, is_at_least, take
from ...ops.nms import padded_nms
from ..detector import in_fp32, to_fp32
from ..parts.box_coders import BoxCoder, num_deltas
from ..parts.box_losses import BoxLoss, box_loss_rows
from ..parts.call_parameters import asks_for
from ..parts.ground_truth import IGNORED, GroundTruth, MatchContext, Matcher, Objects
from ..parts.samplers import Sampler

MIN_SIDE = 1e-12  # in pixels: a region with any extent counts
NMS_THRESHOLD = 0.7


class Rpn(nn.Module):
    """Scores and moves the anchors, and proposes the best. `candidates` and `proposals` are as in `Rcnn`."""

    def __init__(
        self,
        head: nn.Module,
        anchors: Any,
        matcher: Matcher,
        sampler: Sampler,
        coder: BoxCoder,
        box_loss: BoxLoss,
        candidates: tuple[int, int],
        proposals: tuple[int, int],
        min_side: float,
    ) -> None:
        super().__init__()
        self.head: Any = in_fp32(head)
        self.anchors, self.matcher, self.sampler, self.coder, self.box_loss = anchors, matcher, sampler, coder, box_loss
        self.candidates, self.proposals, self.min_side = candidates, proposals, min_side
        self._matcher_sees_predictions = asks_for(matcher, "context")

    def forward(
        self, images: Tensor, maps: list[Tensor], sizes: Sizes, truth: GroundTruth | None, factor: int = 1
    ) -> tuple[list[Tensor], Objects]:
        """Returns each image's (R, 4) proposals and, with `truth`, the losses. Some proposals may then be empty.

        Without `truth`, `factor` multiplies the numbers of candidates and proposals.
        """
        anchors = self.anchors(images, maps)
        if truth is None:
            proposals = self._propose(anchors, *self._predict(maps), sizes, factor)
            return [each[is_at_least(each, self.min_side)] for each in proposals], {}

        boxes = torch.cat(anchors)
        dense = self._predict(maps) if self._matcher_sees_predictions else None
        context = self._context(*dense, boxes, truth) if dense else None
        matches = truth.match(self.matcher, boxes, [len(each) for each in anchors], context)
        chosen = self.sampler(matches)
        matches, chosen = take(matches, chosen).masked_fill(chosen < 0, IGNORED), chosen.clamp(min=0)
        # The losses need a few hundred anchors of an image. A head that can run on those alone has no dense backward.
        is_sparse = chosen.shape[1] < len(boxes) // self.anchors.num_anchors
        if not dense and is_sparse and getattr(self.head, "is_local", False):
            with torch.no_grad():
                logits, deltas = self._predict(maps)
            sampled = to_fp32(self.head.at_anchors(maps, chosen))
        else:
            logits, deltas = dense or self._predict(maps)
            sampled = take(torch.cat(logits, 1), chosen), take(torch.cat(deltas, 1), chosen)
        losses = self._losses(sampled[0], sampled[1], boxes[chosen], matches, truth)
        return self._propose(anchors, logits, deltas, truth.sizes if truth.is_static else sizes), losses

    def _predict(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each level's (N, A) logits and (N, A, 4) deltas."""
        scores, offsets = ([each.permute(0, 2, 3, 1) for each in outputs] for outputs in self.head(maps))
        width = num_deltas(self.coder)
        return [each.flatten(1) for each in scores], [each.reshape(each.shape[0], -1, width) for each in offsets]

    @torch.no_grad()
    def _context(self, logits: list[Tensor], deltas: list[Tensor], anchors: Tensor, truth: GroundTruth) -> MatchContext:
        boxes = self.coder.decode(torch.cat(deltas, 1), anchors.expand(len(truth.targets), -1, -1))
        scores = torch.cat(logits, 1).sigmoid()[..., None]
        return MatchContext(boxes, scores, torch.zeros_like(truth.labels), truth.is_real)

    def _losses(self, logits: Tensor, deltas: Tensor, anchors: Tensor, matches: Tensor, truth: GroundTruth) -> Objects:
        """Returns the losses of the sampled anchors. The tensors are (N, S) or (N, S, 4)."""
        is_object, counts = (matches >= 0).to(logits.dtype), (matches != IGNORED).to(logits.dtype)
        rows, anchors, objects = truth.foreground(matches, anchors)
        box_loss = box_loss_rows(self.box_loss, self.coder, rows.of(deltas), anchors, objects)
        return {
            "loss_objectness": functional.binary_cross_entropy_with_logits(logits, is_object, counts),
            "loss_rpn_box_reg": rows.sum(box_loss, "A box loss") / matches.numel(),
        }

    @torch.no_grad()
    def _propose(
        self,
        anchors: Sequence[Tensor],
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        sizes: Sizes | Tensor,
        factor: int = 1,
    ) -> list[Tensor]:
        """Returns each image's proposals. For static shapes, `sizes` is a tensor, and zeros pad them to one number."""
        per_level, per_image = (factor * pair[0 if self.training else 1] for pair in (self.candidates, self.proposals))
        best = [each.topk(at_most(per_level, each)) for each in logits]
        references = torch.cat([each[top.indices] for each, top in zip(anchors, best, strict=True)], 1)
        moves = torch.cat([take(each, top.indices) for each, top in zip(deltas, best, strict=True)], 1)
        levels = torch.cat([torch.zeros_like(top.indices[0]) + level for level, top in enumerate(best)])
        boxes = clip_boxes(self.coder.decode(moves, references), sizes)
        # Dropping the empty ones would wait for the device. As zeros with the lowest score, they displace nothing.
        is_usable = is_at_least(boxes, self.min_side)
        boxes = boxes.masked_fill(~is_usable[..., None], 0)
        scores = torch.cat([top.values for top in best], 1).masked_fill(~is_usable, -torch.inf)
        if isinstance(sizes, Tensor):
            rows = padded_nms(boxes, scores, levels, len(best), NMS_THRESHOLD, min(per_image, len(levels)))
            return list(take(boxes, rows).masked_fill(rows[..., None] < 0, 0).unbind())
        kept = (grouped_nms(boxes[image], scores[image], levels, NMS_THRESHOLD) for image in range(len(sizes)))
        return [boxes[image][rows[:per_image]] for image, rows in enumerate(kept)]
