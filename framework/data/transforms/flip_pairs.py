"""What changes places when a training image is mirrored."""

from collections.abc import Sequence

from framework.annotations.keypoints import flip_pairs
from framework.annotations.mirroring import has_a_side, mirrored_labels
from framework.config.node import Config
from framework.errors import UserError, some_of
from framework.runtime.log import logger


def keypoint_pairs(cfg: Config, names: Sequence[str]) -> list[tuple[int, int]]:
    given = cfg.INPUT.KEYPOINT_FLIP_PAIRS
    pairs = flip_pairs(names, given) if names else []
    if pairs:
        shown = ", ".join(f"{names[first]} and {names[second]}" for first, second in pairs)
        logger.info(f"Of the {len(names)} keypoints, these change places in a flip: {shown}.")
    elif names and given is None:
        logger.warning(
            f"None of the {len(names)} keypoints is named left or right, so there are no flip pairs, and a flip swaps "
            "none. If some are mirror images, list them in INPUT.KEYPOINT_FLIP_PAIRS; if not, set it to []."
        )
    return pairs


def class_pairs(cfg: Config, classes: Sequence[str]) -> dict[int, int]:
    """Returns the label in a mirror of each class that changes there."""
    mirrored = mirrored_labels(classes, given := cfg.INPUT.CLASS_FLIP_PAIRS)
    shown = some_of(f"{classes[one]} and {classes[other]}" for one, other in mirrored.items() if one < other)
    if mirrored and any(choice.NAME == "flip" for choice in cfg.INPUT.BATCH_TRANSFORMS):
        raise UserError(
            f"INPUT.BATCH_TRANSFORMS: `flip` would keep the labels of {shown}. Move it to INPUT.TRAIN_TRANSFORMS or, "
            "if a mirror does not swap those, set INPUT.CLASS_FLIP_PAIRS []."
        )
    if any(choice.NAME == "flip" for choice in cfg.INPUT.TRAIN_TRANSFORMS):
        if mirrored:
            logger.info(f"These classes change places in a flip, as INPUT.CLASS_FLIP_PAIRS can set: {shown}.")
        if given is None and (
            alone := [n for label, n in enumerate(classes) if has_a_side(n) and label not in mirrored]
        ):
            logger.warning(
                f"A flip keeps the labels {some_of(alone)}, which have no class for the other side. If they mean a "
                "direction, remove `flip`; if not, set INPUT.CLASS_FLIP_PAIRS."
            )
    return mirrored
