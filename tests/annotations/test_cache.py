import multiprocessing
import os
import time
from pathlib import Path

import pytest
import torch

from framework import READERS
from framework.annotations import reading
from framework.annotations.cache import cache_folder
from framework.detection.data.dataset import DetectionDataset
from tests.block_files import write_blocks
from tests.dataset_files import (
    IMAGES,
    LABELLED,
    boxes_in,
    expected_boxes,
    labels_in,
    open_detection,
    write,
    write_class_folders,
    write_coco,
    write_image,
    write_table,
    write_voc,
    write_yolo,
)


@pytest.fixture
def reads(monkeypatch):
    """How often a reader has run, in any process."""
    read = reading._read

    def counted(*arguments):
        with Path("reads").open("a") as file:
            file.write("1")
        time.sleep(0.2 * Path("slowly").exists())
        return read(*arguments)

    monkeypatch.setattr(reading, "_read", counted)
    return lambda: Path("reads").stat().st_size


def test_a_second_load_gives_the_same_samples_and_repairs_and_leaves_the_data_alone(reads, caplog):
    write_blocks(Path("d"))
    before = sorted(Path("d").rglob("*"))
    first, second = (open_detection(Path("d"), with_masks=True, with_keypoints=True) for _ in range(2))
    assert (reads(), sorted(Path("d").rglob("*"))) == (2, before)  # each split once
    torch.testing.assert_close(*([target for _, target in each] for each in (first, second)))
    assert (first.fingerprint, first.classes, first.keypoint_names) == (
        second.fingerprint,
        second.classes,
        second.keypoint_names,
    )
    write_yolo("y")
    write("y/labels/train/orphan.txt", "")
    assert boxes_in("y") == boxes_in("y")
    assert (reads(), caplog.text.count("1 label files have no image")) == (3, 2)


@pytest.mark.parametrize(
    ("write_data", "file", "old", "new"),
    [
        (lambda: write_coco("d/a.json", "d"), "a.json", '"category_id": 2', '"category_id": 1'),
        (lambda: write_voc("d", "d"), "é.xml", "<name>no<", "<name>on<"),
        (write_yolo, "labels/train/é.txt", "2 0.125", "1 0.125"),
        (write_yolo, "data.yaml", "'no'", "'on'"),
        (write_table, "labels.csv", "4.png,no", "4.png,on"),
    ],
)
def test_a_label_corrected_at_the_same_size_and_time_is_used(write_data, file, old, new):
    write_data()
    read, file = labels_in if file.endswith("csv") else boxes_in, Path("d", file)
    before, status = read(), file.stat()
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size
    assert read() != before


def test_an_image_that_is_moved_or_resized_is_noticed():
    write_class_folders("c")
    labels_in("c")
    os.rename("c/no/4.png", "c/007/4.png")
    assert labels_in("c") == LABELLED | {"4": "007"}
    write_yolo(images=IMAGES[1:2])
    boxes_in()
    write_image("d/images/train/é.png", 64, 96)
    assert boxes_in() == {"é": (64, 96, [("no", 0, 0, 16, 32)])}


def test_a_new_version_of_the_reader_reads_again(reads, monkeypatch):
    write_yolo()
    boxes_in()
    monkeypatch.setitem(READERS.entries()["yolo"].options, "version", 99)
    boxes_in()
    assert reads() == 2


def test_a_cache_with_any_bit_changed_or_cut_short_gives_the_same_boxes():
    write_yolo()
    boxes_in()
    (file,) = cache_folder().rglob("*.zip")
    content = file.read_bytes()
    for place in range(0, len(content), 37):
        file.write_bytes(
            content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :] if place % 5 else content[:place]
        )
        assert boxes_in() == expected_boxes()


def test_data_is_read_where_no_cache_can_be_written(monkeypatch):
    write_yolo()
    monkeypatch.setenv("VISIONRIG_CACHE", "/dev/null/cache")
    assert boxes_in() == expected_boxes()


def test_of_processes_that_start_together_one_reads(reads):
    write_yolo()
    Path("slowly").touch()
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=DetectionDataset, args=(Path("d"),)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert ([process.exitcode for process in processes], reads()) == ([0] * 3, 1)
