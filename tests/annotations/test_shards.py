"""Parquet files and tar shards read as the same images do in folders."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scaling.shard_files import parquet, write_shard
from framework import DATASETS, UserError, train
from framework.annotations import limits
from framework.annotations.cache import cache_folder
from framework.classification.dataset import ClassificationDataset
from framework.data.datasets.build import build_training_set
from tests.annotations.test_properties import detection_data
from tests.dataset_files import IMAGES, boxes_in, expected_boxes, labels_in, write, write_images
from tests.digits import command, write_digits
from tests.runs import config, final_weights, results

each_kind = pytest.mark.parametrize("suffix", [".parquet", ".tar", ".tar.gz"])


def samples(fields, images=IMAGES):
    write_images("loose", images)
    return [(f"{each[0]}.png", Path(f"loose/{each[0]}.png").read_bytes(), fields(each[3])) for each in images]


def as_columns(objects):
    boxes = [[float(each) for each in (x1, y1, x2 - x1, y2 - y1)] for _, x1, y1, x2, y2 in objects]
    return {"objects": {"bbox": boxes, "category": [name for name, *_ in objects]}}


def write_digit_shards(suffix):
    write_digits()
    files = sorted(Path("digits").rglob("*.png"))
    labelled = [(f"{each.parent.name}{each.name}", each.read_bytes(), {"label": each.parent.name}) for each in files]
    for number, part in enumerate((labelled[:7], labelled[7:])):
        write_shard(f"d/data/train-0000{number}-of-00002{suffix}", part)


@each_kind
@settings(max_examples=8)
@given(data=detection_data().filter(lambda data: any(each[3] for each in data[0]) and "  " not in str(data)))
def test_the_same_boxes_read_the_same(suffix, data):
    shutil.rmtree("d", ignore_errors=True)
    images = [(f"n{number}", *rest) for number, (_, *rest) in enumerate(data[0])]
    write_shard(f"d/train-0{suffix}", samples(as_columns, images))
    assert boxes_in() == expected_boxes(images)


@pytest.mark.slow
@each_kind
def test_a_run_that_is_resumed_on_shards_equals_one_on_folders_with_its_hold_out(suffix):
    write_digit_shards(suffix)
    common = "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 8, "SOLVER.LR_SCHEDULER", "constant"
    train(config("mnist_cnn", *common, "DATASETS.ROOT", "digits", "OUTPUT_DIR", "loose", "SOLVER.MAX_ITER", 2))
    for steps, cached in ((1, False), (2, True)):
        shutil.rmtree(cache_folder() / "packs", ignore_errors=True)
        packed = "DATASETS.ROOT", "d", "OUTPUT_DIR", "packed", "DATALOADER.CACHE", cached
        train(config("mnist_cnn", *common, *packed, "SOLVER.MAX_ITER", steps))
    torch.testing.assert_close(final_weights("packed"), final_weights("loose"), rtol=0, atol=0)
    assert results("packed") == results("loose")
    assert command("check-data", "--data", "d", "--decode", "--output", "pictures") == 0


def test_numbers_get_the_names_that_are_stored_with_them_and_a_withheld_test_split_is_none():
    names = {"label": {"names": ["zebra", "ant", "unused"], "_type": "ClassLabel"}}
    parquet("d/train-00000-of-00003.parquet", samples(lambda objects: {"label": len(objects) - 1}), names)
    parquet("d/test-00000-of-00001.parquet", samples(lambda _: {"label": -1}), names)
    assert labels_in() == {"a b": "ant", "é": "zebra"}
    assert ClassificationDataset(Path("d")).classes == ["zebra", "ant", "unused"]
    assert command("check-data", "--data", "d") == 0
    write_shard("e/train/0.tar", samples(lambda objects: {"label": len(objects)}))
    write("e/classnames.txt", "none\none\ntwo\n")
    assert labels_in("e") == {"a b": "two", "é": "one", "3": "none"}


def test_boxes_that_fit_only_as_corners_are_read_so():
    def as_corners(objects):
        return {"objects": [{"bbox": [float(each) for each in box], "category": 0} for _, *box in objects]}

    parquet("d/a.parquet", samples(as_corners), {"objects": {"feature": {"category": {"names": ["x"]}}}})
    assert boxes_in()["a b"][2] == [("x", 1, 2, 11.5, 12), ("x", 20, 10, 40, 30)]
    Path("d/a.parquet").rename("d/train.parquet")
    parquet("d/val.parquet", samples(as_corners, [("fits_either", 50, 50, [("x", 5, 5, 20, 20)])]))
    assert boxes_in(split="val")["fits_either"][2] == [("0", 5, 5, 20, 20)]


def test_names_with_dots_and_one_box_beside_one_label():
    images = [(f"{name}.rf.x", *rest) for name, *rest in IMAGES]
    write_shard("d/a.tar", samples(lambda _: {"label": "bird"}, images))
    parquet("e/a.parquet", samples(lambda _: {"label": "bird", "bbox": [1, 2, 3, 4]}, images))
    assert labels_in() == labels_in("e") == {name: "bird" for name, *_ in images}


def test_shards_of_other_names_are_not_merged():
    for name in ("labelled", "holdout"):
        parquet(f"d/{name}-00000-of-00001.parquet", samples(lambda _: {"label": 0}))
    assert len(labels_in(split="holdout")) == 3
    with pytest.raises(UserError, match="has no split 'train'"):
        labels_in()


@pytest.mark.slow
@each_kind
@settings(max_examples=15)
@given(data=st.data())
def test_a_shard_that_is_cut_short_is_refused_or_whole(suffix, data):
    shutil.rmtree("d", ignore_errors=True)
    for number in range(2):
        own = [(f"{number}{name}", *rest) for name, *rest in IMAGES]
        write_shard(file := Path(f"d/train-{number}{suffix}"), samples(as_columns, own))
    length = file.stat().st_size * data.draw(st.integers(0, 99)) // 100
    file.write_bytes(file.read_bytes()[: length - length % data.draw(st.sampled_from([1, 512]))])
    try:
        outcome = len(boxes_in()) == 6
    except UserError as error:
        outcome = file.name in str(error)
    assert outcome


@each_kind
def test_a_shard_past_the_limit_is_refused(suffix, monkeypatch):
    monkeypatch.setattr(limits, "SHARD_RECORDS", 2)
    write_shard(f"d/a{suffix}", samples(as_columns))
    with pytest.raises(UserError, match="more than 2 images, the limit"):
        boxes_in()


def test_an_ordinary_archive_beside_the_data_is_no_shard():
    write_digits()
    shutil.make_archive("archive", "gztar", "digits")
    Path("archive.tar.gz").rename("digits/archive.tar.gz")
    assert ClassificationDataset(Path("digits")).index.packs == []
    with pytest.raises(UserError, match="Unpack it"):
        ClassificationDataset(Path("digits/archive.tar.gz"))


def test_a_stream_is_refused_with_what_to_use(toy):
    @DATASETS.register("stream_of_samples")
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield torch.zeros(3, 4, 4), 0

    with pytest.raises(UserError, match=r"could not resume.*parquet files or tar shards"):
        build_training_set(toy("DATASETS.TRAIN", "stream_of_samples"))
