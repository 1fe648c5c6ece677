"""Finding the classes that change places when a training image is mirrored."""

from collections.abc import Sequence

from framework.annotations.mirroring import has_a_side, mirrored_labels
from framework.errors import UserError, some_of
from framework.runtime.log import logger

Pairs = list[list[str]] | None  # as a config gives them, where None has them found by name


def class_pairs(classes: Sequence[str], given: Pairs, samples_mirror: bool, batches_mirror: bool) -> dict[int, int]:
    """Returns the label in a mirror of each class that changes there. The flags say which transforms mirror."""
    mirrored = mirrored_labels(classes, given)
    shown = some_of(f"{classes[one]} and {classes[other]}" for one, other in mirrored.items() if one < other)
    if mirrored and batches_mirror:
        raise UserError(
            f"INPUT.BATCH_TRANSFORMS: a flip would keep the labels of {shown}. Move it to INPUT.TRAIN_TRANSFORMS or, "
            "if a mirror does not swap those, set INPUT.CLASS_FLIP_PAIRS []."
        )
    if samples_mirror and mirrored:
        logger.info(f"These classes change places in a flip, as INPUT.CLASS_FLIP_PAIRS can set: {shown}.")
    alone = [name for label, name in enumerate(classes) if has_a_side(name) and label not in mirrored]
    if samples_mirror and alone and given is None:
        logger.warning(
            f"A flip keeps the labels {some_of(alone)}, which have no class for the other side. If they mean a "
            "direction, remove `flip`; if not, set INPUT.CLASS_FLIP_PAIRS."
        )
    return mirrored
