"""Labels for whole images, as labelling tools export them."""

import json
from pathlib import Path

import pytest

from framework import UserError
from framework.multi_label.dataset import MultiLabelDataset
from tests import tool_files as tools
from tests.dataset_files import boxes_in, labels_in, open_classification, write, write_image
from tests.digits import command


def cvat(tags, box=""):
    labels = "".join(f"<label><name>{name}</name><type>tag</type></label>" for name in ("day", "fog", "night"))
    images = "".join(
        f'<image name="{name}.png">{box}' + "".join(f'<tag label="{tag}"/>' for tag in own) + "</image>"
        for name, own in tags.items()
    )
    write(
        "d/annotations.xml", f"<annotations><meta><task><labels>{labels}</labels></task></meta>{images}</annotations>"
    )


def task(name, *results):
    return {"data": {"image": f"/data/upload/1/1a2b3c4d-{name}.png"}, "annotations": [{"result": list(results)}]}


def choice(names, result_id="whole"):
    return {"id": result_id, "type": "choices", "value": {"choices": names}}


def label_studio(tags):
    tools.write_json("d/e.json", [task(name, *([choice(own)] if own else [])) for name, own in tags.items()])


def taxonomy(tags):
    results = ({"type": "taxonomy", "value": {"taxonomy": [tag.split("/") for tag in own]}} for own in tags.values())
    tools.write_json("d/e.json", list(map(task, tags, results)))


def labelme(tags):
    for name, own in tags.items():
        flags = {each: each in own for each in ("__ignore__", "day", "fog", "night")}
        tools.write_json(f"d/images/{name}.json", {"flags": flags, "shapes": [], "imagePath": f"{name}.png"})


def via(tags):
    values = {name: own[0] if len(own) == 1 else dict.fromkeys(own, True) for name, own in tags.items()}
    entries = {
        name: {"filename": f"{name}.png", "regions": [], "file_attributes": {"weather": value}}
        for name, value in values.items()
    }
    tools.write_json("d/via.json", entries)


each_tool = pytest.mark.parametrize("tool", [cvat, label_studio, taxonomy, labelme, via])


@pytest.fixture(autouse=True)
def images():
    for name in "abc":
        write_image(f"d/images/{name}.png")


@each_tool
def test_one_label_each_and_an_image_with_none_is_left_out(tool, caplog, capsys):
    tool({"a": ["night"], "b": ["day"], "c": []})
    assert labels_in() == {"a": "night", "b": "day"}
    assert "1 images have no label, and were left out" in caplog.text
    assert "no file of labels" not in caplog.text
    assert command("check-data", "--data", "d", "--json") == 0
    assert json.loads(capsys.readouterr().out)["splits"]["train"] == {"images": 2, "annotations": 2}


@each_tool
def test_several_labels_are_tags(tool):
    tool({"a": ["night", "fog"], "b": ["day"], "c": []})
    dataset = MultiLabelDataset(Path("d"))
    assert (dataset.classes, [target for _, target in dataset]) == (["day", "fog", "night"], [[1, 2], [0], []])


def test_a_taxonomys_leaves_of_one_name_are_two_classes():
    taxonomy({"a": ["bird/other"], "b": ["fish/other"]})
    assert labels_in() == {"a": "bird/other", "b": "fish/other"}


def test_an_image_that_labelme_flags_to_ignore_is_left_out():
    labelme({"a": ["day"], "b": ["__ignore__", "fog"], "c": []})
    assert labels_in() == {"a": "day"}


def test_cvats_file_with_both_gives_each_task_its_own():
    cvat({"a": ["night"]}, '<box label="car" xtl="1" ytl="2" xbr="8" ybr="9"/>')
    assert (labels_in(), boxes_in()["a"][2]) == ({"a": "night"}, [("car", 1, 2, 8, 9)])
    assert open_classification(Path("d")).classes == ["day", "fog", "night"]


def test_a_regions_choice_is_not_the_images_and_a_key_point_is_left_out(caplog):
    box = tools.region(24, 20, x=0, y=0, width=50, height=50, rectanglelabels=["car"]) | {"id": "box"}
    point = {"x": 5, "y": 5, "width": 0.3}
    pair = tools.region(24, 20, "keypoint", **point), tools.region(24, 20, "labels", **point, labels=["lamp"])
    results = box, choice(["red"], "box"), choice(["day"]), *(each | {"id": "point"} for each in pair)
    tools.write_json("d/e.json", [task("a", *results)])
    assert (labels_in(), boxes_in()["a"][2]) == ({"a": "day"}, [("car", 0, 0, 12, 10)])
    assert "1 regions of the kind 'keypoint' are not read" in caplog.text


@pytest.mark.parametrize(("name", "stored"), [("my photo (1)", "my_photo_1"), ("cafe\u0301 #2", "cafe_2")])
def test_an_image_that_label_studio_renamed_is_found(name, stored):
    write_image(f"d/images/{name}.png")
    label_studio({stored: ["day"]})
    assert labels_in() == {name: "day"}
    write("d/e.csv", f"image,choice\n/data/upload/1/1a2b3c4d-{stored}.png,fog\n")
    assert labels_in("d/e.csv") == {name: "fog"}


def test_two_images_that_it_would_rename_alike_are_an_error():
    write_image("d/images/x (1).png")
    write_image("d/images/x_1.png")
    label_studio({"x_1": ["day"]})
    with pytest.raises(UserError, match=r"could be the upload of any of x \(1\).png, x_1.png"):
        labels_in()
