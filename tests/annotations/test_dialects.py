"""The less usual forms of COCO JSON, Darknet's files, tables and shards."""

import io
import json
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from benchmarks.scaling.shard_files import write_shard
from framework import UserError
from tests import tool_files as tools
from tests.annotations.test_shards import as_columns, samples
from tests.dataset_files import (
    CLASSES,
    IMAGES,
    boxes_in,
    expected_boxes,
    labels_in,
    open_detection,
    write,
    write_coco,
    write_image,
    write_yolo_labels,
)

SMALL = [("a", 100, 60, [("no", 10, 5, 30, 25)])]  # which fits its image in either form


@pytest.mark.parametrize(
    ("mode", "box"), [(0, [10, 5, 30, 25]), ("BoxMode.XYXY_ABS", [10, 5, 30, 25]), (1, [10, 5, 20, 20])]
)
def test_detectron2s_box_modes(mode, box):
    write_coco("d/a.json", "d", SMALL)
    content = json.loads(Path("d/a.json").read_text())
    content["annotations"][0] |= {"bbox": box, "bbox_mode": mode, "area": 400, "iscrowd": 0}
    tools.write_json("d/a.json", content)
    write_shard("e/a.tar", samples(lambda _: {"annotations": [{"bbox": box, "bbox_mode": mode, "label": "no"}]}, SMALL))
    assert boxes_in() == boxes_in("e") == expected_boxes(SMALL)
    assert bool(open_detection(Path("d")).index.rereadings) == (mode != 1)
    content["annotations"][0]["bbox_mode"] = 2
    tools.write_json("d/a.json", content)
    with pytest.raises(UserError, match=r"annotations\[0\] has bbox_mode 2"):
        boxes_in()


@pytest.mark.parametrize(
    ("project", "content"), [("obj.data", "classes = 3\nnames = data/obj.names"), ("data.yaml", f"names: {CLASSES}")]
)
def test_darknets_lists_in_different_orders_are_an_error(project, content):
    write_yolo_labels("d/train", "d/train")
    write(f"d/{project}", content)
    write("d/obj.names", "\n".join(CLASSES))
    write("d/train/_darknet.labels", "\n".join(CLASSES))
    assert boxes_in() == expected_boxes()
    write("d/train/_darknet.labels", "\n".join(reversed(CLASSES)))
    with pytest.raises(UserError, match=r"'żaba' as class 0, but d/train/_darknet.labels has 'no'"):
        boxes_in()


@pytest.mark.parametrize("suffix", [".parquet", ".tar"])
def test_difficult_objects_in_shards(suffix):
    def fields(objects):
        return {"objects": as_columns(objects)["objects"] | {"difficult": [name == "007" for name, *_ in objects]}}

    write_shard(f"d/a{suffix}", samples(fields))
    index = open_detection(Path("d")).index
    assert index.shapes.difficult.tolist() == [False, True, False]
    assert dict(index.rereadings) == {f"d/a{suffix}: 1 objects are marked `difficult`, and are ignored in scoring.": 7}


def test_open_images_whole_table_with_a_part_of_its_images(caplog):
    tools.open_images(IMAGES)
    with open("d/train-annotations-bbox.csv", "a") as table:
        table.writelines(f"absent{number // 1000},/m/0,0.1,0.2,0.1,0.2\n" for number in range(20_000))
    tracemalloc.start()
    found, peak = boxes_in(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found, peak < 4e6) == (expected_boxes(), True)  # as lists, the rows take 9 MB
    assert "20 of its 23 images are not here, and were left out" in caplog.text
    Path("d/train").rename("elsewhere")
    assert boxes_in(images=Path("elsewhere")) == expected_boxes()
    with pytest.raises(UserError, match="none of its 23 images is here"):
        boxes_in()


@pytest.mark.parametrize(
    "table",
    [
        'ImageID,LabelName,XMin,XMax,YMin,YMax\na.png,x,"0,015","0,3","0,25","1,000"',
        "filename;class;xmin;xmax;ymin;ymax\na.png;x;1,500;30;15,0;60",
        'a.png,"1,5",15,30,60,x',
    ],
)
def test_decimal_commas(table):
    write_image("d/a.png", 100, 60)
    write("d/boxes.csv", table)
    assert boxes_in()["a"][2] == [("x", 1.5, 15, 30, 60)]


@pytest.mark.parametrize(("xmin", "xmax"), [("1", "1,500"), ("1,5", "1.500")])
def test_a_mark_that_may_separate_thousands_is_the_only_error(xmin, xmax):
    write_image("d/a.png", 100, 60)
    write("d/boxes.csv", f'filename,class,xmin,xmax,ymin,ymax\na.png,x,"{xmin}","{xmax}",15,60')
    with pytest.raises(UserError, match=rf"^[^\n]*line 2: has the xmax '{xmax}', which may be decimals[^\n]*$"):
        boxes_in()


def write_tar(files):
    write_image("a.png")
    with tarfile.open("a.tar", "w") as archive:
        for name, text in files.items():
            entry, content = tarfile.TarInfo(name), text.encode() or Path("a.png").read_bytes()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def test_webdatasets_keys_end_at_the_first_dot():
    from webdataset.tariterators import base_plus_ext

    files = {"v1.0/s0.input.png": "", "v1.0/s0.output.cls": "ant", "v1.0/s1.cls": "bee", "v1.0/s1.input.png": ""}
    write_tar(files)
    by_key = {base_plus_ext(name)[0]: text for name, text in files.items() if text}
    assert labels_in("a.tar") == {f"{Path(key).name}.input": text for key, text in by_key.items()}
    write_tar(files | {"v1.0/s1.coarse.cls": "insect"})
    with pytest.raises(UserError, match="several files with different labels"):
        labels_in("a.tar")


def test_many_samples_with_one_beginning_stay_apart():
    write_tar({f"frame.{number}.{kind}": text for number in range(40) for kind, text in (("png", ""), ("cls", "x"))})
    assert labels_in("a.tar") == {f"frame.{number}": "x" for number in range(40)}
