"""Leaves out the training images that have no objects, or too little of what the task counts."""

import numpy as np
from numpy.typing import NDArray

from framework.config.node import Config
from framework.data.datasets.joined import Dataset, Part
from framework.errors import UserError
from framework.runtime.log import logger

_EMPTY = ("DATALOADER.FILTER_EMPTY_ANNOTATIONS", "labels_of", "no objects")


def images_to_train_on(cfg: Config, dataset: Dataset) -> NDArray[np.bool_]:
    """Returns whether each image has as many objects, and as much of what the task counts, as the config asks for."""
    kept = np.ones(len(dataset), dtype=bool)
    for key, method, lack in (_EMPTY, *dataset.task.image_filters):
        if least := int(cfg.at(key)):
            before = kept.sum()
            kept &= np.concatenate([_has_enough(part, key, method, least) for part in dataset.parts])
            if not kept.any():
                raise UserError(f"{key} leaves no image to train on: all have {lack}.")
            if dropped := before - kept.sum():
                logger.info(f"{key} drops {dropped:,} images with {lack}, and leaves {kept.sum():,}.")
    return kept


def _has_enough(part: Part, key: str, method: str, least: int) -> NDArray[np.bool_]:
    samples = part.samples
    # A set with no annotations at all has been listed for the sake of its backgrounds.
    if getattr(samples, "is_annotated", True):
        if count := getattr(samples, method, None):
            found = (count(position) for position in range(len(samples)))
            return np.array([len(each) if np.ndim(each) else each for each in found]) >= least
        logger.warning(f"{key} drops none of the dataset {part.name!r}, which has no method `{method}(index)`.")
    return np.ones(len(samples), dtype=bool)
