"""How often a detector's step waits for the GPU."""

import warnings

import pytest
import torch

from framework import Prefetcher, build_model, make_data_loader
from tests import simulated_cuda
from tests.detection.models.test_detectors import options

pytestmark = pytest.mark.cuda


def count_syncs(step):
    if simulated_cuda.is_active():
        from tests.simulated_cuda.records import SYNCS

        SYNCS.clear()
        step()
        return SYNCS.total()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("family", "keys", "most"),
    [
        ("fcos", (), 2),
        ("retinanet", ("MODEL.ARGS.loss_momentum", 0.9), 2),
        ("faster_rcnn", (), 8),
        ("mask_rcnn", (), 8),
        ("mask_rcnn", ("MODEL.ROI_STAGE.ARGS.mask_targets", "polygons", "MODEL.ROI_BOX_LOSS", "giou"), 8),
        ("keypoint_rcnn", (), 8),
        ("cascade", (), 16),
    ],
)
def test_besides_an_nms_for_each_image_the_waits_do_not_grow_with_the_batch(blocks, family, keys, most):
    counts = []
    for size in (2, 8):
        cfg = blocks(*options(family), *keys, "MODEL.DEVICE", "cuda", "SOLVER.IMS_PER_BATCH", size)
        model, batch = build_model(cfg).train(), next(Prefetcher(make_data_loader(cfg), "cuda"))
        model(*batch)  # a kernel's first use checks it, which waits
        total = count_syncs(lambda: sum(model(*batch).values()).backward())  # noqa: B023
        counts.append(total - (size if hasattr(model, "rpn") else 0))
    print(family, counts)
    assert 0 < counts[0] == counts[1] <= most
