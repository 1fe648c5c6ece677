import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

from benchmarks.reliability.kills import differences
from framework import DATASETS, UserError, make_data_loader, train
from framework.classification.dataset import ClassificationDataset
from framework.data.build import make_test_mapper
from framework.data.images import cache_builder as caching
from framework.data.images.decoder import Decoder
from framework.resolve import resolve_config
from tests.photos import on_photos, photo, write_photos
from tests.runs import BLOCKS, sabotage, train_net

CACHED = ("DATALOADER.CACHE", True)


@pytest.fixture(autouse=True)
def _photos():
    write_photos()


def batches(cfg):
    loader = make_data_loader(resolve_config(cfg))
    try:
        return [tuple(batch) for batch in loader]
    finally:
        loader.close()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def cache_files():
    return sorted(path for path in Path(os.environ["VISIONRIG_CACHE"], "images").iterdir() if path.suffix != ".lock")


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(Decoder, "__call__", lambda *_: pytest.fail("An image was decoded."))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "transforms",
    ["resize", "[center_crop, flip, color_jitter]", "[random_resized_crop, flip]", "[flip, resize]"],
)
def test_a_classifier_gets_the_same_batches_without_decoding(transforms, workers, monkeypatch):
    settings = ("INPUT.TRAIN_TRANSFORMS", transforms, "DATALOADER.NUM_WORKERS", workers)
    expected = batches(on_photos(*settings))
    assert_same(batches(on_photos(*settings, *CACHED)), expected)
    forbid_decoding(monkeypatch)
    assert_same(batches(on_photos(*settings, *CACHED)), expected)


def test_a_detector_learns_and_scores_the_same(blocks):
    for folder, is_cached in (("plain", False), ("cached", True)):
        train(blocks("OUTPUT_DIR", folder, "DATALOADER.CACHE", is_cached, "SOLVER.MAX_ITER", 3))
    assert differences(Path("plain"), Path("cached")) == []
    assert len(cache_files()) == 2


def test_it_can_be_switched_on_in_mid_run():
    settings = ("SOLVER.CHECKPOINT_PERIOD", 1, *sabotage("raise", marker="failed"))
    with pytest.raises(ZeroDivisionError):
        train(on_photos("OUTPUT_DIR", "resumed", *settings))
    train(on_photos("OUTPUT_DIR", "resumed", *settings, *CACHED))
    train(on_photos("OUTPUT_DIR", "whole", *settings))
    assert differences(Path("resumed"), Path("whole")) == []


def test_images_are_kept_at_the_size_of_their_resize():
    batches(on_photos("INPUT.TRAIN_TRANSFORMS", "[resize, flip]", *CACHED))
    assert cache_files()[0].stat().st_size == pytest.approx(10 * 32 * 32 * 3, abs=200)


def same_size_and_time():
    path, other = Path("photos/train/a/0.jpg"), Path("other.jpg")
    status = path.stat()
    photo(200, 150, 99).save(other, quality=30)
    path.write_bytes(other.read_bytes().ljust(status.st_size, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        same_size_and_time,
        lambda: photo(50, 60, 99).save("photos/train/a/00.jpg"),
        lambda: os.remove("photos/train/a/0.jpg"),
        lambda: shutil.move("photos/train/a/0.jpg", "photos/train/b/0.jpg"),
    ],
)
def test_changed_sources_replace_it(change):
    before = batches(on_photos(*CACHED))
    change()
    after = batches(on_photos(*CACHED))
    assert_same(after, batches(on_photos()))
    assert not all(torch.equal(old[0], new[0]) for old, new in zip(before, after, strict=True))
    assert len(cache_files()) == 1


@pytest.mark.parametrize(
    "other",
    [
        ("INPUT.SIZE", 24),
        ("INPUT.REDUCED_DECODING", False),
        ("INPUT.TRAIN_TRANSFORMS", "{NAME: random_resized_crop, ARGS: {min_area: 1}}"),
        ("MODEL", {"PIXEL_MEAN": [100], "PIXEL_STD": [50]}),
    ],
)
@pytest.mark.parametrize("transform", ["resize", "random_resized_crop"])
def test_other_settings_never_get_the_pixels_of_the_last(transform, other):
    first = ("INPUT.TRAIN_TRANSFORMS", transform)
    batches(on_photos(*first, *CACHED))
    assert_same(batches(on_photos(*first, *other, *CACHED)), batches(on_photos(*first, *other)))


@pytest.mark.parametrize("kept", [0, 40, -1])
def test_a_file_that_is_cut_short_is_rebuilt(kept):
    expected = batches(on_photos(*CACHED))
    (file,) = cache_files()
    file.write_bytes(file.read_bytes()[:kept])
    assert_same(batches(on_photos(*CACHED)), expected)


def test_a_kill_while_building_leaves_nothing_that_is_used():
    def killed():
        caching._PIECE_BYTES = 1
        pieces = caching.Workers.load

        def dying(workers, plans):
            for number, piece in enumerate(pieces(workers, plans)):
                yield os.kill(os.getpid(), signal.SIGKILL) if number == 5 else piece

        caching.Workers.load = dying
        batches(on_photos(*CACHED))

    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    process.join(60)
    assert (process.exitcode, [file.suffix for file in cache_files()]) == (-signal.SIGKILL, [".partial"])
    assert_same(batches(on_photos(*CACHED)), batches(on_photos()))
    assert [file.suffix for file in cache_files()] == [".pixels"]


@pytest.mark.slow
def test_the_processes_of_a_host_share_one(blocks):
    for folder, is_cached in (("plain", False), ("cached", True)):
        settings = ("OUTPUT_DIR", folder, "DATALOADER.CACHE", is_cached, "SOLVER.MAX_ITER", 2)
        train_net("--config", BLOCKS, "--num-procs", 2, *settings)
    assert differences(Path("plain"), Path("cached")) == []
    assert len(cache_files()) == 2


@pytest.mark.parametrize("transform", ["resize", "random_resized_crop"])
def test_the_disk_is_checked_first_for_what_it_will_really_take(transform, monkeypatch):
    cfg = on_photos("INPUT.TRAIN_TRANSFORMS", transform, *CACHED)
    batches(cfg)
    (file,) = cache_files()
    pixels = file.stat().st_size - caching.image_cache.pixels_start(10)
    file.unlink()
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**30 + pixels - 1))
    with pytest.raises(UserError, match=r"GiB.*VISIONRIG_CACHE"):
        batches(cfg)
    assert cache_files() == []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**30 + pixels))
    batches(cfg)


def test_a_folder_that_cannot_be_made_is_named(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("VISIONRIG_CACHE", "file/cache")
    with pytest.raises(UserError, match=r"DATALOADER\.CACHE: file/cache/images"):
        batches(on_photos(*CACHED))


def test_a_damaged_image_is_replaced_as_it_is_without_the_cache(caplog):
    damaged = Path("photos/train/a/2.jpg")
    damaged.write_bytes(damaged.read_bytes()[:-900])
    found = batches(on_photos("INPUT.TRAIN_TRANSFORMS", "resize", *CACHED))
    assert "2.jpg is damaged" in caplog.text
    assert_same(found, batches(on_photos("INPUT.TRAIN_TRANSFORMS", "resize")))


def test_a_worker_that_is_not_forked_gets_the_path_and_not_the_pixels():
    dataset = make_data_loader(resolve_config(on_photos())).dataset
    cache = caching.find_cache(dataset, make_test_mapper(on_photos(), dataset.task), "a test", True, may_fork=True)
    sent = pickle.dumps(cache)
    assert len(sent) < 32 * 32 * 3
    file = dataset.parts[0].samples[3][0]
    assert_same(pickle.loads(sent).image(file), cache.decoder(file))


def test_a_plugins_dataset_is_left_out_with_a_warning(toy, caplog):
    assert_same(batches(toy(*CACHED)), batches(toy()))
    assert "leaves out the dataset 'toy'" in caplog.text


@pytest.mark.parametrize("overrides", [(), CACHED])
def test_a_subclass_that_loads_in_its_own_way_is_obeyed(overrides, caplog):
    def load(self, position):
        return Image.new("RGB", (40, 40)), 0

    DATASETS.register("black")(type("Black", (ClassificationDataset,), {"__getitem__": load}))
    found = batches(on_photos("DATASETS.TRAIN", "black", "INPUT.TRAIN_TRANSFORMS", "resize", *overrides))
    assert {(tuple(images.shape[-2:]), int(images.max())) for images, _ in found} == {((32, 32), 0)}
    assert ("leaves out the dataset 'black'" in caplog.text) == bool(overrides)


def test_seeds_that_hold_out_other_images_each_keep_their_own(monkeypatch):
    shutil.rmtree("photos/val")
    first, second = (on_photos(*CACHED, "DATASETS.HOLDOUT", 0.3, "SEED", seed) for seed in (0, 1))
    expected = batches(first)
    batches(second)
    forbid_decoding(monkeypatch)
    assert_same(batches(first), expected)


def test_with_no_workers_it_is_built_without_shared_memory(monkeypatch):
    monkeypatch.setattr("framework.data.loader.workers.new_tensor", lambda *_: pytest.fail("A worker packed a piece."))
    batches(on_photos(*CACHED))
    assert len(cache_files()) == 1
