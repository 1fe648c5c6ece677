from pathlib import Path

import pytest

from framework import UserError
from framework.detection.data.keypoints import flip_pairs
from tests.dataset_files import (
    CLASSES,
    IMAGES,
    boxes_in,
    expected_boxes,
    open_detection,
    write,
    write_yolo,
    write_yolo_labels,
)

NAMES = "names: [żaba, 007, no]\n"
LISTED = "\n".join(CLASSES)
FILES = "".join(f"{{0}}{name}.png\n" for name, *_ in IMAGES)


@pytest.mark.parametrize(
    ("labels", "images", "files"),
    [
        ("labels/train", "images/train", {"a.yaml": f"path: /home/me/gone\ntrain: images/train\n{NAMES}"}),
        (
            "train/labels",
            "train/images",
            {"data.yaml": f"train: ../train/images\ntest: ../test/images\nnc: 3\n{NAMES}"},
        ),
        ("labels/train", "images/train", {"a.YML": f"\ufeffTrain: C:\\yolo\\images\\train\r\n{NAMES}"}),
        ("x/labels/a", "x/images/a", {"a.yaml": "path: x\ntrain: [images/a]\nnames:\n  2: no\n  0: żaba\n  1: 007\n"}),
        ("labels/a", "images/a", {"a.yaml": f"train: t.txt\n{NAMES}", "t.txt": FILES.format("./images/a/")}),
        ("x/labels/a", "x/images/a", {"a.yaml": f"path: /content/datasets/x\ntrain: images/a\n{NAMES}"}),
        ("labels/a", "images/a", {"a.yaml": f"train: t.txt\n{NAMES}", "t.txt": FILES.format("/content/old/")}),
        ("Images/x/labels", "Images/x", {"Images/x/classes.txt": LISTED}),
        ("Labels/train", "Images/train", {"a.yaml": NAMES}),
        ("labels", "images", {"classes.txt": LISTED, "notes.json": '{"categories": []}'}),
        (".", ".", {"classes.txt": f"\ufeff{LISTED}\n\n".replace("\n", "\r\n")}),
        ("train", "train", {"train/_darknet.labels": LISTED, "README.roboflow.txt": "Exported"}),
        (
            "obj",
            "obj",
            {
                "obj.data": "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n",
                "obj.names": LISTED,
                "train.txt": FILES.format("data/obj/"),
            },
        ),
    ],
)
def test_a_project_as_any_tool_writes_it_gives_the_same_boxes(labels, images, files):
    write_yolo_labels(f"d/{labels}", f"d/{images}")
    for name, content in files.items():
        write(f"d/{name}", content)
    assert boxes_in() == expected_boxes()
    assert open_detection(Path("d")).classes == CLASSES


def test_the_data_beside_the_file_wins_over_the_copy_that_its_path_leads_to(caplog):
    write_yolo("old", IMAGES[:1])
    write_yolo()
    write("d/data.yaml", f"path: {Path('old').absolute()}\ntrain: images/train\n{NAMES}")
    assert boxes_in() == expected_boxes()
    assert "but d/images/train is beside it, and is read" in caplog.text


def test_a_listed_image_that_has_moved_keeps_its_labels():
    write_yolo()
    write("d/data.yaml", f"train: train.txt\n{NAMES}")
    write("d/train.txt", "images/train/a b.png\n/content/old/é.png\n")
    assert boxes_in() == expected_boxes(IMAGES[:2])


@pytest.mark.parametrize("form", ["data/images/{}.png", "{}"])
def test_lists_of_the_splits_count_though_no_file_names_them(form):
    write_yolo_labels("d/labels", "d/images")
    write("d/obj.names", LISTED)
    for name, (stem, *_) in zip(("train", "valid"), IMAGES, strict=False):
        write(f"d/{name}.txt", form.format(stem))
    assert (boxes_in(), boxes_in(split="val")) == (expected_boxes(IMAGES[:1]), expected_boxes(IMAGES[1:2]))


def test_a_missing_split_is_not_taken_for_all_images(caplog):
    write_yolo()
    write("d/data.yaml", f"train: images/train\nval: val/images\n{NAMES}")
    assert len(open_detection(Path("d"))) == 3
    assert "its `val` is val/images, which is not in d" in caplog.text
    write("d/data.yaml", f"train: train/images\n{NAMES}")
    with pytest.raises(UserError, match="its `train` is train/images"):
        boxes_in()


def with_rows(rows, yaml="", **options):
    write_yolo(images=[("a", 40, 20, [])])
    write("d/labels/train/a.txt", rows)
    write("d/data.yaml", f"train: images/train\n{NAMES}{yaml}")
    return open_detection(Path("d"), **options)


def test_rows_of_boxes_and_polygons_are_read_one_by_one_and_clipped(caplog):
    write("d/labels/train/orphan.txt", "0 0.5 0.5 1 1")
    rows = "\ufeff\r\n1.0\t0.5 0.5  0.5 5e-1 \r\n\r\n2 0.25 0.5 0.75 0.5 0.75 1 0.25 1\n0 0.9 0.5 0.25 0.5"
    target = with_rows(rows, with_masks=True)[0][1]
    assert target["labels"].tolist() == [1, 2, 0]
    assert target["boxes"].tolist() == [[10, 5, 30, 15], [10, 10, 30, 20], [31, 5, 40, 15]]
    assert target["masks"].sum((1, 2)).tolist() == [0, 200, 0]
    assert target["masks"][1, 10:, 10:30].all()
    for line in ("1 boxes reach outside", "1 label files have no image", "2 objects have no mask"):
        assert line in caplog.text


def test_keypoints_are_not_taken_for_a_polygon():
    pose = ("0 0.5 0.5 0.5 0.5 0.3 0.4 2 0.7 0.4 1", "kpt_shape: [2, 3]\nflip_idx: [1, 0]")
    dataset = with_rows(*pose, with_keypoints=True)
    assert dataset[0][1]["boxes"].tolist() == with_rows(*pose)[0][1]["boxes"].tolist() == [[10, 5, 30, 15]]
    assert dataset[0][1]["keypoints"].tolist() == [[[12, 8, 2], [28, 8, 1]]]
    assert flip_pairs(dataset.keypoint_names) == [(0, 1)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,0.5,0.5,0.2,0.2", "has commas"),
        ("0 0,5 0,5 0,2 0,2", "has commas"),
        ("0 20 10 8 8", "as pixels would be"),
        ("0 0.5 nan 0.2 0.2", "far outside"),
        ("3 0.5 0.5 0.2 0.2", "has the class 3, but the declared ones run from 0 to 2"),
        ("-1 0.5 0.5 0.2 0.2", "has the class -1"),
        ("no 0.5 0.5 0.2 0.2", "not all numbers"),
        ("0 0.5 0.5 0.2 0.2 0.93", "has 6 numbers"),
    ],
)
def test_a_faulty_row_is_an_error_with_its_file_its_line_and_an_example(row, message):
    with pytest.raises(UserError, match=rf"a\.txt:3: .*{message}.*`0 0.5 0.5 0.25 0.4`"):
        with_rows(f"0 0.5 0.5 0.2 0.2\n\n{row}\n")


def test_a_count_that_differs_from_the_names_is_refused():
    with pytest.raises(UserError, match="has nc 4, but 3 names"):
        with_rows("0 0.5 0.5 0.2 0.2", "nc: 4")


def test_images_without_label_files_are_counted_and_all_without_is_an_error(caplog):
    write_yolo()
    Path("d/labels/train/3.txt").unlink()
    assert boxes_in() == expected_boxes()
    assert "1 images of `train` have no label file" in caplog.text
    Path("d/labels").rename("d/lables")
    with pytest.raises(UserError, match="none of the 3 images of `train` has a label file"):
        boxes_in()
