import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.datasets import CocoDetection

from framework import UserError, make_data_loader
from framework.annotations.image_files import read_image
from framework.annotations.tones import Tones
from framework.classification.coco_first_label import CocoFirstLabel
from framework.data.images.convert import as_tensor
from tests.coco_files import document, write_split
from tests.runs import config

LABELS = [3, 0, 1, 1]


def labels(dataset):
    return [label for _, label in dataset]


def edited(tmp_path, edit):
    content = document()
    edit(content)
    write_split(tmp_path, content=content)
    return CocoFirstLabel(tmp_path)


def each(kind, change):
    return lambda content: [record.update(change(record)) for record in content[kind]]


def test_the_label_is_the_first_annotations_raw_id_and_there_is_a_class_up_to_the_largest(coco):
    dataset = CocoFirstLabel(coco)
    assert labels(dataset) == LABELS
    assert len(dataset.classes) == 8
    assert [dataset.classes[label] for label in (1, 3, 7)] == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    "edit",
    [
        each("annotations", lambda r: {"image_id": str(r["image_id"]), "category_id": str(r["category_id"])}),
        each("annotations", lambda r: {"image_id": float(r["image_id"]), "id": 0}),
        each("images", lambda r: {"width": None, "height": None}),
        each("images", lambda r: {"width": "40", "height": 32.0}),
        each("images", lambda r: {"file_name": f"C:\\Users\\me\\labelling\\{r['file_name']}"}),
        each("images", lambda r: {"file_name": f"train2017/{r['file_name']}"}),
        lambda content: content["categories"].extend(content["categories"][:]),
        lambda content: content["annotations"].append({"image_id": 99, "category_id": 7}),
        lambda content: content["annotations"].insert(1, content["annotations"].pop(2)),
    ],
)
def test_a_file_as_another_tool_writes_it_gives_the_same_labels(tmp_path, edit):
    assert labels(edited(tmp_path, edit)) == LABELS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_no_obstacle(tmp_path, encoding):
    write_split(tmp_path).write_text(json.dumps(document()), encoding=encoding)
    assert labels(CocoFirstLabel(tmp_path)) == LABELS


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c["annotations"][1].update(category_id=2), r"annotations\[1\] has category_id 2.* are 1, 3, 7"),
        (lambda c: c["images"][1].update(id="0"), r"images\[1\] repeats the image id 0"),
        (lambda c: c["images"][1].update(file_name="gone.jpg"), "1 of its 4 images are not in .*: gone.jpg"),
        (lambda c: c["images"][1].update(file_name="elsewhere/0.jpg"), "are not in .*: elsewhere/0.jpg"),
        (lambda c: c["categories"].append({"id": 1, "name": "elk"}), "id 1 is both 'ant' and 'elk'"),
        (lambda c: c["categories"].append({"id": 10**9, "name": "elk"}), "over 100,000"),
        (lambda c: c.pop("annotations"), "no list of `annotations`"),
        (each("annotations", lambda r: {"image_id": f"00{r['image_id']}"}), "no annotation belongs to a listed image"),
    ],
)
def test_a_faulty_file_is_refused_with_the_record(tmp_path, edit, message):
    with pytest.raises(UserError, match=f"instances_train2017.json.*{message}"):
        edited(tmp_path, edit)


@given(st.data())
def test_any_value_in_any_field_loads_or_gives_a_message(tmp_path, data):
    def edit(content):
        record = data.draw(st.sampled_from([content, *(record for part in content.values() for record in part)]))
        value = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.integers())
        record[data.draw(st.sampled_from(sorted(record)))] = data.draw(value)

    try:
        outcome = edited(tmp_path, edit).file_name(0)
    except UserError as error:
        outcome = str(error)
    assert "train2017" in outcome


def test_validation_classes_are_joined_to_trainings_by_name(coco):
    content = document([(1,), (2,), (), (1,)])
    content["categories"] = [{"id": 1, "name": "cat"}, {"id": 2, "name": "ant"}, {"id": 3, "name": "never used"}]
    write_split(coco, "val2017", content)
    classes = CocoFirstLabel(coco).classes
    assert labels(CocoFirstLabel(coco, "val2017", training_classes=classes)) == [7, 1, 0, 7]

    content["categories"][0]["name"] = "elk"
    write_split(coco, "val2017", content)
    with pytest.raises(UserError, match="training does not declare: elk"):
        CocoFirstLabel(coco, "val2017", training_classes=classes)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "png", [100] * 3),
        ("RGBA", (1, 2, 3, 255), "png", [1, 2, 3]),
        ("P", (9, 8, 7), "png", [9, 8, 7]),
        ("CMYK", (0, 255, 255, 0), "tiff", [255, 0, 0]),
        ("I;16", 100 * 257, "png", [100] * 3),
    ],
)
def test_any_mode_under_any_name_becomes_rgb(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (4, 2), colour).save(tmp_path / "a.jpg", format=suffix)
    assert as_tensor(read_image(tmp_path / "a.jpg"), 3, Tones())[:, 0, 0].tolist() == expected


def test_exif_rotation_is_applied_unless_only_the_unrotated_size_is_the_recorded_one(tmp_path):
    pixels, exif, path = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif(), tmp_path / "a.png"
    exif[274] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(pixels).save(path, exif=exif)
    for size, expected in ((None, np.rot90(pixels, -1)), ((3, 2), np.rot90(pixels, -1)), ((2, 3), pixels)):
        assert np.array_equal(read_image(path, size), expected)
    with pytest.raises(UserError, match=r"a\.png is 2x3 pixels, but its record says 5x4"):
        read_image(path, (4, 5))


@pytest.mark.real_data
def test_real_coco_gives_what_cocodetection_and_the_usual_transforms_give(real_data):
    root = real_data / "coco"
    resize = transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()])
    reference = CocoDetection(root / "val2017", root / "annotations" / "instances_val2017.json", resize)
    place = {reference.coco.imgs[image_id]["file_name"]: number for number, image_id in enumerate(reference.ids)}
    whole = ("INPUT.REDUCED_DECODING", False)  # test_decoding.py has the tolerance with it
    cfg = config("coco_r18", "DATASETS.ROOT", root, "DATASETS.TRAIN.0.ARGS.split", "val2017", *whole)
    loader = make_data_loader(cfg)
    assert (len(loader.classes), len(loader.dataset)) == (91, len(reference))

    for index, image, label in zip(loader._sampler.plan(0).indices, *next(loader), strict=True):
        expected, annotations = reference[place[loader.dataset.describe(index).rpartition("/")[2]]]
        assert label == (annotations[0]["category_id"] if annotations else 0)
        torch.testing.assert_close(image.int(), expected.int(), rtol=0, atol=2)
