"""What keeps a GPU busy: no waits for it, batches that are ready in time, and the image cache."""

import gc
import shutil
import weakref
from pathlib import Path

import pytest
import torch

from framework import HOOKS, TRANSFORMS, Hook, Prefetcher, make_data_loader, train
from framework.data.loader import prefetcher
from tests.data.test_batch_transforms import ALL
from tests.gpus import ON_GPU, train_on_gpus
from tests.photos import on_photos, write_photos
from tests.runs import STACKED, final_weights, losses

pytestmark = pytest.mark.cuda

# Ten steps with no line of the log, and no end of an epoch, before the last.
NO_LINE = ("LOG_INTERVAL", 100, "SOLVER.MAX_ITER", 10, "DATASETS.TRAIN", "{NAME: toy, ARGS: {length: 200}}")


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_a_classifiers_step_never_waits_for_the_gpu(toy, precision):
    hooks = ("HOOKS", "[forbids_syncs, moving_average]")
    train(toy(*ON_GPU, *ALL, *NO_LINE, "SOLVER.PRECISION", precision, *hooks))
    assert list(losses()) == [10]


@pytest.mark.parametrize(
    "settings",
    [("SOLVER.PRECISION", "auto"), ("SOLVER.MICRO_BATCH", 2, "MODEL.SYNC_BN", True), ("DISTRIBUTED.STRATEGY", "fsdp")],
    ids=["default", "accumulated", "fsdp"],
)
def test_nor_does_it_on_three_gpus(settings):
    model = ("MODEL.ARGS.norm", True, "SOLVER.IMS_PER_BATCH", 11)
    train_on_gpus(3, "--config", STACKED, *NO_LINE, *model, *settings, "HOOKS", "forbids_syncs")
    assert list(losses()) == [10]


def test_a_wait_for_the_gpu_fails_those_tests(toy):
    @HOOKS.register("reads_the_loss")
    class ReadsTheLoss(Hook):
        def after_train_iter(self, runner):
            runner.losses["loss_cls"].item()

    with pytest.raises(RuntimeError, match="synchronizing"):
        train(toy(*ON_GPU, *NO_LINE, "HOOKS", "[forbids_syncs, reads_the_loss]"))


@pytest.mark.parametrize("workers", [0, 1])
def test_detection_batches_equal_those_of_the_cpu_while_the_gpu_lags(blocks, monkeypatch, workers):
    cfg, seen = blocks(*ON_GPU, "MODEL.NAME", "mask_rcnn", "SOLVER.MAX_ITER", 30, "DATALOADER.NUM_WORKERS", workers), []
    if workers:
        monkeypatch.delattr(prefetcher, "pack")  # a worker's buffer is not packed again
    for images, targets in Prefetcher(make_data_loader(cfg), "cuda"):
        torch.cuda._sleep(20_000_000)
        assert all(tensor.is_cuda for target in targets for tensor in target.values())
        seen.append((images.tensors.clone(), [{k: v.clone() for k, v in target.items()} for target in targets]))
    expected = [(images.tensors, targets) for images, targets in Prefetcher(make_data_loader(cfg), "cpu")]
    torch.testing.assert_close(seen, expected, check_device=False)


def test_a_worker_survives_its_parents_garbage(toy):
    """A cycle that holds a batch, as a plugin may leave one. A child that frees that tensor aborts."""
    TRANSFORMS.register("collects")(lambda sample: (gc.collect(), sample)[1])
    cfg = toy(*ON_GPU, "INPUT.TRAIN_TRANSFORMS", "collects", "SOLVER.MAX_ITER", 1)
    gc.disable()
    try:
        garbage = [*Prefetcher(make_data_loader(cfg), "cuda")]
        garbage.append(garbage)
        alive = weakref.ref(garbage[0].images)
        del garbage
        assert len(next(make_data_loader(cfg)).targets) == 5
        assert alive() is not None
    finally:
        gc.enable()


def test_the_image_cache_is_on_by_default_and_changes_no_weight():
    write_photos()
    settings = (*ON_GPU, "DETERMINISTIC", True, "MODEL.NAME", "stacked_net")
    train(on_photos(*settings, "OUTPUT_DIR", "default"))
    train(on_photos(*settings, "OUTPUT_DIR", "off", "DATALOADER.CACHE", False))
    assert "The image cache is on for DATASETS.TRAIN" in Path("default/log.txt").read_text()
    assert "image cache" not in Path("off/log.txt").read_text()
    torch.testing.assert_close(final_weights("default"), final_weights("off"), rtol=0, atol=0)


@pytest.mark.parametrize(("free_gib", "is_on"), [(7.9, False), (8.1, True)])
def test_by_default_it_takes_under_a_quarter_of_the_free_disk(monkeypatch, free_gib, is_on):
    write_photos()
    monkeypatch.setattr("framework.data.images.cache_builder._Source._bytes_of", lambda *_: 2**31 // 10)  # ten images
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, free_gib * 2**30))
    assert make_data_loader(on_photos(*ON_GPU)).is_cached == is_on


def test_a_default_cache_that_cannot_be_written_does_not_stop_the_run(monkeypatch):
    write_photos()
    Path("cache").mkdir()
    Path("cache/images").write_text("in the way")
    monkeypatch.setenv("VISIONRIG_CACHE", "cache")
    train(on_photos(*ON_GPU, "OUTPUT_DIR", "run"))
    assert "The image cache is off for DATASETS.TRAIN" in Path("run/log.txt").read_text()
