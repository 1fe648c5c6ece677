"""Shows a task some training samples, so that it can count the targets that the model cannot learn."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from framework.config.node import Config
from framework.data.build import make_training_mapper
from framework.data.datasets.joined import Dataset
from framework.errors import UserError
from framework.runtime import log
from framework.runtime.seeding import derive_seed, preserve_random_state, reseed
from framework.tasks.collate import Sample

SAMPLES_AT_START, SAMPLES_IN_CHECK = 64, 500
_PIXELS = 3_000_000  # that may be decoded for each sample that is asked for, so that large images give fewer


def check_reach(cfg: Config, dataset: Dataset, make_model: Callable[[], nn.Module], most: int) -> dict[str, bool]:
    """Returns the task's findings on up to `most` random samples, each with whether it calls for a warning.

    The samples go through transforms of their own, and the global random generators are left as they are.
    """
    if not dataset.task.implements("describe_unreachable"):
        return {}
    shown: list[int] = []
    try:
        with preserve_random_state(), torch.no_grad():
            findings = dataset.task.describe_unreachable(make_model(), _draw_samples(cfg, dataset, most, shown))
    except Exception as error:  # a plugin's part may rely on a real step, and advice must not end a run
        return {f"The targets that the model cannot reach were not counted. {type(error).__name__}: {error}": False}
    images = len(set(shown))
    scope = f"all {images:,}" if images == len(dataset) else f"a random {images:,} of the {len(dataset):,}"
    scope = scope if images == len(shown) else f"{len(shown):,} samples from {scope}"
    return {f"{text} (Counted in {scope} training images.)": is_grave for text, is_grave in findings.items()}


def _draw_samples(cfg: Config, dataset: Dataset, most: int, shown: list[int]) -> Iterator[Sample]:
    """Yields samples as the first step would get them, and appends each one's index to `shown`."""
    with log.muted():  # the loader's own mapper logs the same
        mapper, pixels = make_training_mapper(cfg, dataset), 0
    repeats = np.ceil(dataset.task.samples_per_image(dataset.sizes)).astype(int)
    epoch = np.repeat(np.arange(len(dataset)), repeats)
    for place, index in enumerate(np.random.RandomState(derive_seed(cfg.SEED, "reach")).permutation(epoch)[:most]):
        reseed(cfg.SEED, "reach", place)
        with suppress(UserError):  # the loader reports a faulty sample, or passes it over
            sample = mapper(dataset, int(index))
            shown.append(int(index))
            yield sample
        part, position = dataset.locate(int(index))
        pixels += math.prod(part.samples.size_of(position)) if hasattr(part.samples, "size_of") else 0
        if pixels > _PIXELS * max(most, SAMPLES_AT_START):
            return
