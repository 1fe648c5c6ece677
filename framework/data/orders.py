"""The built-in choices of DATALOADER.SAMPLER. Each returns an epoch's samples in the order in which they are shown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from framework.errors import UserError
from framework.registry import SAMPLERS
from framework.runtime.log import logger

Indices = NDArray[np.int64]
Labels = Sequence[Sequence[int]]  # those of each image


@SAMPLERS.register("shuffle", may_regroup=True)
class Shuffle:
    """Shows every image once an epoch, in a random order.

    With `repeats`, (length,), it shows each image that often on average.
    """

    def __init__(self, length: int, repeats: NDArray[np.float64] | None = None) -> None:
        self._length, self._repeats = length, repeats

    def __call__(self, epoch: int, random: RandomState) -> Indices:
        order = random.permutation(self._length)
        if self._repeats is None:
            return order
        counts = _round_at_random(self._repeats[order], round(self._repeats.sum()), random)
        return random.permutation(np.repeat(order, counts))


@SAMPLERS.register("class_balanced", may_regroup=True)
class ClassBalanced(Shuffle):
    """Draws every class equally often, and then an image that has it. An epoch keeps its length.

    A class that n images have is drawn in proportion to n ** (1 - power). So `power` 0.5 is square-root sampling.
    The images with no labels keep their share of an epoch.
    """

    def __init__(self, indices: Indices, labels: Labels, epoch_length: int, power: float = 1.0) -> None:
        if not 0 <= power <= 1:
            raise UserError(f"DATALOADER.SAMPLER.ARGS.power is from 0 to 1, where 1 is fully balanced, not {power:g}.")
        weights = np.zeros(len(labels))
        for members in _images_by_class(indices, labels):
            weights[members] += len(members) ** -power
        repeats = np.zeros(len(labels))
        repeats[indices] = 1
        repeats[weights > 0] = weights[weights > 0] / weights[weights > 0].mean()
        repeats *= epoch_length / len(indices)
        least, most = repeats[indices].min(), repeats.max()
        logger.info(f"With classes balanced, an epoch shows an image {least:.3g} to {most:.3g} times on average.")
        super().__init__(len(labels), repeats)


@SAMPLERS.register("pk")
class ClassesByImages:
    """Fills each batch with P different classes and K images of each, for losses that compare images.

    K is `images_per_class`, and P follows from the batch's size. A class's images are next to each other, and repeat
    only if it has fewer than K. An epoch keeps its number of steps.
    """

    def __init__(
        self, indices: Indices, labels: Labels, epoch_length: int, batch_size: int, images_per_class: int = 4
    ) -> None:
        if images_per_class < 1 or batch_size % images_per_class:
            raise UserError(
                f"DATALOADER.SAMPLER.ARGS.images_per_class is {images_per_class}, which does not divide the batch of "
                f"{batch_size} images. Change it, or SOLVER.IMS_PER_BATCH."
            )
        self._members = _images_by_class(indices, labels)
        self._p, self._k = batch_size // images_per_class, images_per_class
        if self._p > len(self._members):
            raise UserError(
                f"A batch of {batch_size} images with {self._k} of each class needs {self._p} classes, and the "
                f"training images have {len(self._members)}. Lower SOLVER.IMS_PER_BATCH, or raise "
                "DATALOADER.SAMPLER.ARGS.images_per_class."
            )
        self._steps = -(-epoch_length // batch_size)
        labelled = len(np.unique(np.concatenate(self._members)))
        left_out = f" {len(indices) - labelled:,} images have no label, and are not shown."
        logger.info(f"A batch has {self._p} classes × {self._k} images.{left_out if labelled < len(indices) else ''}")

    def __call__(self, epoch: int, random: RandomState) -> Indices:
        classes = _deal(np.arange(len(self._members)), self._p, random)
        images = [_deal(members, self._k, random) for members in self._members]
        return np.concatenate([next(images[label]) for _ in range(self._steps) for label in next(classes)])


def repeat_factors(labels: Sequence[Iterable[int]], threshold: float) -> NDArray[np.float64]:
    """Returns how often an epoch shows each image, by the rule of LVIS (Gupta, Dollár and Girshick, 2019).

    That is sqrt(threshold / f) and at least 1, where f is the share of images that have its rarest class.
    """
    images_with = Counter(label for each in labels for label in set(each))
    rarest = np.array([min((images_with[label] for label in each), default=np.inf) for each in labels])
    return np.maximum(1, np.sqrt(threshold * len(labels) / rarest))


def _round_at_random(repeats: NDArray[np.float64], total: int, random: RandomState) -> Indices:
    """Rounds each up or down by the odds of its fraction, and yet to a fixed total: every epoch is as long."""
    counts = np.floor(repeats).astype(np.int64)
    if spare := total - counts.sum():
        ends = np.cumsum(repeats - counts)
        marks = (np.arange(spare) + random.uniform()) * ends[-1] / spare
        counts += np.bincount(np.searchsorted(ends[:-1], marks, side="right"), minlength=len(counts))
    return counts


def _images_by_class(indices: Indices, labels: Labels) -> list[Indices]:
    """Returns the indices of the images that have each class, for the classes that any has."""
    members = defaultdict(list)
    for index in indices.tolist():
        for label in set(labels[index]):
            members[label].append(index)
    if not members:
        raise UserError("DATALOADER.SAMPLER goes by classes, but no training image has a label.")
    return [np.array(members[label]) for label in sorted(members)]


def _deal(items: Indices, count: int, random: RandomState) -> Iterator[Indices]:
    """Yields `count` items at a time, without end. Every item is dealt once before any is dealt again.

    The items of one hand differ, unless there are fewer than `count`.
    """
    while len(items) < count:
        yield np.resize(random.permutation(items), count)
    deck = items[:0]
    while True:
        if len(deck) < count:
            fresh = random.permutation(items)
            filling = np.flatnonzero(~np.isin(fresh, deck))[: count - len(deck)]
            deck = np.concatenate([deck, fresh[filling], np.delete(fresh, filling)])
        yield deck[:count]
        deck = deck[count:]
