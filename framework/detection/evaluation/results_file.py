"""Scores a file in COCO's results format against an annotation file."""

from collections.abc import Sequence
from pathlib import Path

from framework import FILE_SCORERS, logger, read_coco_results, some_of

from ..data.keypoints import oks_sigmas
from .metrics import Scorer


@FILE_SCORERS.register("coco")
def score_file(
    annotations: Path,
    results: Path,
    cap: int | None = None,
    sigmas: Sequence[float] = (),
    crowd_as_instances: bool = False,
) -> dict[str, float | None]:
    """Scores a results file, on each of boxes, masks and keypoints that both files have."""
    read = read_coco_results(annotations, results, crowd_as_instances)
    if "keypoints" in read.detections:
        sigmas = oks_sigmas(read.truth.keypoint_names, sigmas, "--sigmas")
        logger.info(f"Keypoints are scored with these sigmas, which --sigmas sets: {some_of(sigmas, 200)}.")
    scorer = Scorer(read.truth.classes, read.truth.label_of, cap, sigmas)
    counts = [int((~image["iscrowd"]).sum()) for image in read.images]
    if warning := scorer.crowding(counts, next(iter(read.detections)), "--max-detections"):
        logger.warning(f"{annotations}: {warning}")
    scores: dict[str, float | None] = {}
    for kind, detections in read.detections.items():
        scores |= scorer.score(read.images, detections, kind)
    return scores
