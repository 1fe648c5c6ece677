"""A detector with static shapes on a GPU."""

import pytest
import torch

from framework import HOOKS, Hook, train
from tests.runs import losses

pytestmark = pytest.mark.cuda

STATIC = ("MODEL.STATIC_SHAPES", True, "MODEL.DEVICE", "cuda", "DATASETS.TEST", [], "LOG_INTERVAL", 100)
# The simulated GPU runs the kernels by Triton's interpreter, which is slow.
REGIONS = {"candidates": [4, 4], "proposals": [4, 4], "regions_per_image": 4, "strides": [8, 16], "box_pooled_size": 2}
FEW_REGIONS = ("MODEL.ARGS", REGIONS | {"mask_pooled_size": 4})


@pytest.fixture
def train_without_syncs(blocks):
    @HOOKS.register("forbids_syncs_in_step_2")
    class ForbidsSyncs(Hook):
        """The first step checks the kernels, and the third is logged."""

        def before_train_iter(self, runner):
            torch.cuda.set_sync_debug_mode("error" if runner.iter == 1 else "default")

        def close(self):
            torch.cuda.set_sync_debug_mode("default")

    return lambda *keys: train(blocks(*STATIC, "HOOKS", "forbids_syncs_in_step_2", "SOLVER.MAX_ITER", 3, *keys))


@pytest.mark.parametrize(
    "keys",
    [
        ("fcos",),
        ("retinanet", "MODEL.ARGS.loss_momentum", 0.9),
        ("faster_rcnn", *FEW_REGIONS, "SOLVER.MICRO_BATCH", 1),
        ("mask_rcnn", *FEW_REGIONS),
        ("mask_rcnn", *FEW_REGIONS, "MODEL.ROI_STAGE.ARGS.mask_targets", "polygons"),
    ],
    ids=["fcos", "retinanet", "faster_rcnn-accumulated", "mask_rcnn", "mask_rcnn-polygons"],
)
def test_a_detectors_step_never_waits_for_the_gpu(train_without_syncs, keys):
    train_without_syncs("MODEL.NAME", *keys)
    assert list(losses("output/blocks")) == [3]


def test_without_static_shapes_it_waits(train_without_syncs):
    with pytest.raises(RuntimeError, match="synchronizing"):
        train_without_syncs("MODEL.STATIC_SHAPES", False)
