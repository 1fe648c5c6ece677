"""TOOD's task alignment learning (Feng et al., 2021): its matcher, its soft targets and its classification loss."""

import torch
from torch import Tensor
from torch.nn import functional

from framework import HOOKS, Hook, Runner, UserError
from framework.detection import BACKGROUND, CLASS_LOSSES, MATCHERS, Assignment, MatchContext, pairwise_iou, take


@MATCHERS.register("task_aligned")
class TaskAligned:
    """Gives each object the `best` anchors inside it, by their predictions' alignment: score^alpha × IoU^beta.

    An anchor's target score, which also weighs its box loss, is its alignment, scaled so that the largest among
    its object's anchors equals their largest IoU.
    """

    def __init__(self, best: int = 13, alpha: float = 1.0, beta: float = 6.0) -> None:
        self.best, self.alpha, self.beta = best, alpha, beta
        self.is_warming_up = False

    def __call__(self, boxes: Tensor, objects: Tensor, level_sizes: list[int], context: MatchContext) -> Assignment:
        if self.is_warming_up:
            return Assignment(MATCHERS.get("center")(boxes, objects, level_sizes))
        overlaps = pairwise_iou(objects, context.predicted_boxes)  # (N, G, A)
        scores = take(context.predicted_scores.mT, context.labels)
        centres, corners = (boxes[:, None, :, :2] + boxes[:, None, :, 2:]) / 2, objects[:, :, None]
        is_inside = ((centres > corners[..., :2]) & (centres < corners[..., 2:])).all(-1)  # never so for padding
        alignments = (scores**self.alpha * overlaps**self.beta).where(is_inside, 0)

        chosen = alignments.topk(min(self.best, boxes.shape[1]), dim=2).indices
        is_candidate = torch.zeros_like(is_inside).scatter(2, chosen, True) & (alignments > 0)
        # An anchor that several objects choose goes to the one that its prediction overlaps most.
        highest, matches = overlaps.where(is_candidate, -1).max(1)
        is_positive = is_candidate & torch.zeros_like(is_candidate).scatter(1, matches[:, None], True)

        alignments, overlaps = alignments.where(is_positive, 0), overlaps.where(is_positive, 0)
        shares = (alignments / alignments.amax(2, keepdim=True)).where(is_positive, 0)
        targets = (shares * overlaps.amax(2, keepdim=True)).amax(1)
        return Assignment(matches.masked_fill(highest < 0, BACKGROUND), scores=targets, weights=targets)


@HOOKS.register("task_aligned_warmup")
class Warmup(Hook):
    """Has the matcher follow FCOS's rules for the first `share` of the run.

    An untrained model's boxes hardly overlap a small object, whose targets and weights would then stay near 0.
    """

    def __init__(self, share: float = 1 / 3) -> None:
        self.share = share

    def before_train_iter(self, runner: Runner) -> None:
        matcher = getattr(runner.model, "matcher", None)
        if not isinstance(matcher, TaskAligned):
            raise UserError("The hook task_aligned_warmup needs MODEL.FCOS_MATCHER task_aligned.")
        matcher.is_warming_up = runner.iter < self.share * runner.max_iters


@CLASS_LOSSES.register("quality_focal")
def quality_focal(logits: Tensor, targets: Tensor, gamma: float = 2.0) -> Tensor:
    """A focal loss for soft targets: the cross-entropy, times the score's distance from its target to the `gamma`."""
    distances = (targets - logits.sigmoid()).abs()
    return distances**gamma * functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
