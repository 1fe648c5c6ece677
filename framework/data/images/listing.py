"""Listing the image files of a dataset, for the cache."""

import functools
from contextlib import closing

from framework.data.datasets.joined import Dataset
from framework.data.images.image_file import ImageFile, as_image_file
from framework.data.loader.packing import unpack_targets
from framework.data.loader.workers import Workers
from framework.data.mapper import Mapper
from framework.data.sampler import BatchPlan
from framework.data.shortcuts import offers
from framework.data.transforms.transform import require_pair
from framework.runtime.seeding import reseed
from framework.structures import Batch

Files = list[ImageFile | None]


def list_files(dataset: Dataset, mapper: Mapper, may_fork: bool) -> tuple[list[Files], bool]:
    """Returns each part's files, and whether the mapper decodes them whole. A sample that is pixels has None.

    A plugin's `__getitem__` runs in a worker, as it does in training: no other may inherit what it opens.
    """
    known = ("image_file", "get_batch")
    is_declared = all(any(offers(part.samples, name, "__getitem__") for name in known) for part in dataset.parts)
    workers = Workers(functools.partial(_list, dataset, mapper), 0 if is_declared or not may_fork else 1)
    with closing(workers):
        return unpack_targets(next(workers.load([BatchPlan([], (), 0, 0)]))).targets


def _list(dataset: Dataset, mapper: Mapper, plan: BatchPlan) -> Batch:
    reseed("listing")  # so that all ranks list the same, whatever the dataset draws
    listed: list[Files] = []
    is_whole = False
    for samples in (part.samples for part in dataset.parts):
        image, target = require_pair(samples[0], "the dataset")
        if not as_image_file(image):
            listed.append([None] * len(samples))
            continue
        is_whole |= mapper.decoder_for(target) is mapper.decoder
        is_declared = offers(samples, "image_file", "__getitem__")
        images = (samples.image_file(n) if is_declared else samples[n][0] for n in range(len(samples)))
        listed.append(list(map(as_image_file, images)))
    return Batch(None, (listed, is_whole), 0)
