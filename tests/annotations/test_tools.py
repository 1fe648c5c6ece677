"""The formats that labelling tools export."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import UserError
from tests import tool_files as tools
from tests.annotations.test_properties import PIECES, detection_data
from tests.dataset_files import (
    IMAGES,
    boxes_in,
    expected_boxes,
    labels_in,
    open_detection,
    write,
    write_coco,
    write_image,
)

each_tool = pytest.mark.parametrize("tool", tools.TOOLS, ids=lambda tool: tool.__name__)


def objects(**options):
    """Those of the only image, a.png of 100 by 60."""
    write_image("d/a.png", 100, 60)
    return boxes_in(**options)["a"][2]


def mask_areas():
    _, target = open_detection(Path("d"), with_masks=True)[0]
    return target["masks"].sum((1, 2)).tolist()


@each_tool
@settings(max_examples=12)
@given(data=detection_data().filter(lambda data: any(image[3] for image in data[0]) and "  " not in str(data)))
def test_the_same_boxes_read_the_same_in_each(tool, data):
    shutil.rmtree("d", ignore_errors=True)
    tool(data[0])
    assert boxes_in() == expected_boxes(data[0])


@pytest.mark.slow
@each_tool
@settings(max_examples=25)
@given(data=st.data())
def test_no_change_to_a_file_gives_a_traceback(tool, data):
    shutil.rmtree("d", ignore_errors=True)
    tool(IMAGES)
    file = data.draw(st.sampled_from(sorted(file for file in Path("d").rglob("*.*") if file.suffix != ".png")))
    content = file.read_bytes()
    start, length = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 2, 9]))
    file.write_bytes(content[:start] + data.draw(st.sampled_from([b"", *PIECES])) + content[start + length :])
    try:
        outcome = boxes_in(with_masks=data.draw(st.booleans()))
    except UserError as error:
        outcome = str(error)
    assert outcome


@pytest.mark.parametrize("tool", [tools.labelme, tools.via, tools.createml, tools.box_table, tools.dota])
def test_a_folder_for_each_split_with_the_same_file_names(tool):
    other = [(name, width + 5, height, objects[:1]) for name, width, height, objects in IMAGES]
    tool(IMAGES, "d/train")
    tool(other, "d/valid")
    assert (boxes_in(), boxes_in(split="val")) == (expected_boxes(), expected_boxes(other))


def test_labels_that_were_converted_to_coco_are_read_as_that_and_the_others_by_name():
    tools.labelme(IMAGES)
    write_coco("d/converted.json", "d", IMAGES[:1])
    assert (boxes_in(), boxes_in(layout="labelme")) == (expected_boxes(IMAGES[:1]), expected_boxes())


def test_labelmes_shapes_with_one_group_are_one_object(caplog):
    def square(x, **more):
        return {"label": "cat", "points": [[x, 0], [x + 10, 0], [x + 10, 10], [x, 10]], **more}

    circle = {"label": "ball", "points": [[50, 40], [53, 44]], "shape_type": "circle"}
    line = {"label": "wire", "points": [[0, 0], [9, 9]], "shape_type": "line"}
    shapes = [square(0, group_id=0), square(40), square(60, label="__ignore__"), square(20, group_id=0), circle, line]
    tools.write_json("d/a.json", {"shapes": shapes, "imagePath": "..\\elsewhere\\a.png"})
    assert objects() == [("cat", 0, 0, 30, 10), ("cat", 40, 0, 50, 10), ("ball", 45, 35, 55, 45)]
    assert mask_areas() == pytest.approx([200, 100, 79], abs=3)
    assert "1 shapes of the kind 'line' have no box" in caplog.text


def test_an_images_own_file_follows_it_through_a_renaming(caplog):
    tools.labelme(IMAGES)
    for suffix in ("png", "json"):
        Path(f"d/3.{suffix}").rename(f"d/4.{suffix}")
    write_image("d/3.png")
    assert boxes_in().keys() == {"a b", "é", "4"}
    assert "1 images have no file of labels, and were left out: 3.png" in caplog.text


def test_an_empty_file_and_an_unknown_kind_of_shape_are_errors():
    tools.labelme(IMAGES)
    write("d/3.json", "")
    write("d/é.json", Path("d/é.json").read_text().replace("rectangle", "Rectangle"))
    with pytest.raises(UserError, match=r"(?s)3\.json is not valid JSON.*the kind 'Rectangle'"):
        boxes_in()


def test_cvats_grouped_polygons_are_one_object():
    polygon = '<polygon label="car" group_id="{}" points="{x},0;{x},9;50,9"/>'
    shapes = "".join(polygon.format(group, x=x) for group, x in ((3, 10), (3, 70), (0, 20), (0, 30)))
    write("d/annotations.xml", f'<annotations><image name="a.png">{shapes}</image></annotations>')
    assert objects() == [("car", 10, 0, 70, 9), ("car", 20, 0, 50, 9), ("car", 30, 0, 50, 9)]


def test_retinanets_table_has_no_headings():
    write("d/_annotations.csv", "\na.png,1,2,30,40,mask\n\na.png,5,6,7,8,face\n")
    assert objects() == [("mask", 1, 2, 30, 40), ("face", 5, 6, 7, 8)]


def test_cvats_rotation_polygons_and_declared_classes():
    shapes = '<box label="nail" xtl="25" ytl="25" xbr="75" ybr="35" rotation="90"/>'
    shapes += '<polygon label="nail" points="0,0;10,0;10,10;0,10"/><tag label="day"/>'
    meta = "<meta><task><labels><label><name>unused</name></label></labels></task></meta>"
    write("d/annotations.xml", f'<annotations>{meta}<image name="a.png">{shapes}</image></annotations>')
    assert objects() == [("nail", 45, 5, 55, 55), ("nail", 0, 0, 10, 10)]
    assert (mask_areas(), open_detection(Path("d")).classes) == ([500, 100], ["nail", "unused"])


def test_a_cvat_projects_subsets_are_its_splits():
    page = '<image name="a.png" subset="{}"><box label="x" xtl="1" ytl="1" xbr="{}" ybr="9"/></image>'
    write("d/annotations.xml", f"<annotations>{page.format('Train', 5)}{page.format('Validation', 7)}</annotations>")
    write_image("d/images/Train/a.png", 20, 20)
    write_image("d/images/Validation/a.png", 30, 30)
    assert [boxes_in(split=split)["a"] for split in ("train", "val")] == [
        (20, 20, [("x", 1, 1, 5, 9)]),
        (30, 30, [("x", 1, 1, 7, 9)]),
    ]


def test_a_cvat_video_is_named_with_what_to_export():
    write("d/annotations.xml", '<annotations><track label="x"/></annotations>')
    with pytest.raises(UserError, match="CVAT for images"):
        objects()


def test_label_studio_turns_a_box_about_its_corner_and_uses_the_ground_truth(caplog):
    turned = tools.region(100, 60, x=50, y=10, width=30, height=10, rotation=90, rectanglelabels=["nail"])
    polygon = tools.region(100, 60, "polygonlabels", points=[[0, 0], [10, 0], [10, 50], [0, 50]], polygonlabels=["p"])
    box = {"x": 0, "y": 0, "width": 20, "height": 20}
    pair = [tools.region(100, 60, "rectangle", **box), tools.region(100, 60, "labels", **box, labels=["q"])]
    results = [turned, polygon, *(each | {"id": "same"} for each in pair)]
    annotations = [{"result": results, "ground_truth": True}, {"result": []}]
    skipped = {"data": {"image": "b.png"}, "annotations": [{"result": [], "was_cancelled": True}]}
    tools.write_json(
        "d/e.json", [{"data": {"img": "/data/local-files/?d=x/a.png"}, "annotations": annotations}, skipped]
    )
    assert objects() == [("nail", 44, 6, 50, 36), ("p", 0, 0, 10, 30), ("q", 0, 0, 20, 12)]
    assert "1 tasks are not annotated or were skipped" in caplog.text


@pytest.mark.parametrize(
    ("attributes", "label"),
    [({}, "object"), ({"kind": {"cat": True, "dog": False}}, "cat"), ({"Class": "cat", "pose": "up"}, "cat")],
)
def test_vias_class_attribute(attributes, label):
    drawn = {"name": "polygon", "all_points_x": [0, 10, 10], "all_points_y": [0, 0, 20]}
    entry = {"filename": "a.png", "regions": {"0": {"shape_attributes": drawn, "region_attributes": attributes}}}
    tools.write_json("d/project.json", {"_via_settings": {}, "_via_img_metadata": {"a.png9": entry}})
    assert objects() == [(label, 0, 0, 10, 20)]


def test_via_attributes_of_which_none_is_plainly_the_class_are_refused():
    regions = [{"shape_attributes": {"name": "point"}, "region_attributes": {"colour": "red", "pose": "up"}}]
    tools.write_json("d/via.json", {"a": {"filename": "a.png", "regions": regions}})
    with pytest.raises(UserError, match="'colour', 'pose' could be the class"):
        objects()


def test_a_table_of_boxes_with_a_title_semicolons_and_a_split():
    write_image("d/b.png", 50, 50)
    write(
        "d/boxes.csv",
        "\ufeffMy boxes\r\n\r\nSet;Image;x1;y1;x2;y2;Label\r\ntrain;a.png;1;2;3;4;x\r\ntest;b.png;1;1;9;9;x\r\n",
    )
    assert objects() == [("x", 1, 2, 3, 4)]
    assert (boxes_in().keys(), boxes_in(split="test").keys()) == ({"a"}, {"b"})


def test_open_images_groups_are_crowds():
    rows = "a,/m/1,0.1,0.5,0.5,1,-1\na,/m/1,0.6,0.9,0,0.5,1\n"
    write("d/train-annotations-bbox.csv", f"ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n{rows}")
    assert objects() == [("/m/1", 10, 30, 50, 60)]
    assert open_detection(Path("d")).truth.shapes.crowd.tolist() == [False, True]


def test_dotas_oriented_boxes_are_extents_and_masks_and_may_be_difficult():
    write("d/labelTxt/a.txt", "30 10 50 30 30 50 10 30 plane 1\n")
    assert objects() == [("plane", 10, 10, 50, 50)]
    assert mask_areas() == [pytest.approx(800, abs=30)]
    assert open_detection(Path("d")).truth.shapes.difficult.tolist() == [True]


def test_metadata_jsonl_with_a_label_for_each_image():
    write_image("d/a.png")
    write("d/metadata.jsonl", '{"file_name": "a.png", "label": "cat"}\n')
    assert labels_in() == {"a": "cat"}


@pytest.mark.parametrize(("file", "named"), [("train.tfrecord", "TFRecord"), ("export.ndjson", "Labelbox")])
def test_a_format_that_is_not_read_is_named_with_what_to_export(file, named):
    write(f"d/{file}", "{}")
    with pytest.raises(UserError, match=rf"{named}.* is not read\. Export"):
        objects()
