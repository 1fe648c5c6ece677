"""Recognises a validation split that is only the training split again, as a data.yaml's `val` often is."""

from dataclasses import replace

import numpy as np

from framework.annotations.builder import Wanted
from framework.annotations.content import image_hashes
from framework.annotations.layout import Layout
from framework.annotations.reading import read_split
from framework.annotations.splits import matching_splits
from framework.annotations.trained_split import Split


def drop_repeated_validation(layout: Layout, wanted: Wanted, earlier: Split) -> Layout:
    """Returns the layout without its validation split, if that has the same images as its training split.

    Runs and weights before format 7 keep such a split.
    """
    names = [matching_splits(layout.splits, role) for role in ("train", "val")]
    if earlier.is_before_format_7 or layout.lacks_validation or any(len(each) != 1 for each in names):
        return layout
    (training_name,), (validation_name,) = names
    validation, findings = read_split(layout, validation_name, wanted)
    if validation is None or findings.error_count:
        return layout
    hashes = image_hashes(validation)
    if earlier.is_evaluated and not earlier.has_seen(hashes):  # all are scored, so spare the reading of the others
        return layout
    training, findings = read_split(layout, training_name, wanted)
    if (
        training is None
        or findings.error_count
        or not np.array_equal(np.unique(image_hashes(training)), np.unique(hashes))
    ):
        return layout
    # `images` is one split's folder. The other split's may have different images under the same names.
    return layout if wanted.images and training.digest != validation.digest else replace(layout, repeat=validation_name)
