"""Several sources of labels in one folder, files that are named as the data, and formats that are not read."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from framework import UserError
from tests import input_cases as cases
from tests import tool_files as tools
from tests.dataset_files import (
    IMAGES,
    boxes_in,
    expected_boxes,
    labels_in,
    write,
    write_class_folders,
    write_coco,
    write_image,
    write_table,
    write_voc,
)


def moved(pixels):
    return [(*image[:3], [(o[0], o[1] + pixels, *o[2:]) for o in reversed(image[3])]) for image in IMAGES]


@pytest.mark.parametrize("tool", [tools.via, tools.label_studio, tools.createml, tools.cvat, tools.box_table])
@pytest.mark.parametrize("folder", ["d", "d/train"])
def test_an_export_that_was_saved_twice_is_read_as_one(tool, folder):
    tool(IMAGES, folder)
    (file,) = (each for each in Path(folder).glob("*.*") if each.suffix != ".png")
    copy = shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    assert boxes_in() == expected_boxes()
    tool(moved(2), folder)
    with pytest.raises(UserError, match=r" \(1\)"):
        boxes_in()
    assert boxes_in(copy) == expected_boxes()


def test_layouts_that_agree_to_a_pixel_are_read_as_the_one_with_the_most_images():
    write_coco("d/all.json", "d", moved(1)[:2])
    write_voc("d", "d")
    assert boxes_in() == expected_boxes()


@pytest.mark.parametrize(
    "other", [moved(1.5), IMAGES[:1], [(*image[:3], [("no", *o[1:]) for o in image[3]]) for image in IMAGES]]
)
def test_layouts_that_differ_in_a_box_an_image_or_a_class_are_refused(other):
    tools.via(IMAGES)
    tools.createml(other)
    with pytest.raises(UserError, match="fits 2 layouts, whose labels differ"):
        boxes_in()


def test_layouts_that_cannot_be_compared_are_not_just_said_to_differ():
    tools.via(IMAGES)
    tools.createml(IMAGES)
    Path(f"d/{IMAGES[0][0]}.png").unlink()
    with pytest.raises(UserError, match="differ or have errors"):
        boxes_in()


def test_a_splits_file_is_not_advised_as_the_data_where_that_would_lose_the_other_splits():
    for split in ("train", "val"):
        tools.via(IMAGES, f"d/{split}")
        tools.createml(moved(3), f"d/{split}")
    with pytest.raises(UserError, match=r"DATASETS.FORMAT \(for check-data, --format\)\.$"):
        boxes_in()


def test_class_folders_and_a_table_that_agree_are_read_as_one():
    write_class_folders(labelled={"a": "cat", "b": "dog"})
    write("d/labels.csv", "file,label\ncat/a.png,cat\ndog/b.png,dog\n")
    assert labels_in() == {"a": "cat", "b": "dog"}
    write("d/labels.csv", "file,label\ncat/a.png,dog\ndog/b.png,cat\n")
    with pytest.raises(UserError, match="labels differ"):
        labels_in()


@pytest.mark.parametrize(("shift", "is_named"), [(0.5, False), (3, True)])
def test_a_source_that_priority_passes_over_is_named_if_it_differs(shift, is_named, caplog):
    write_coco("d/converted.json", "d/images")
    tools.cvat(moved(shift))
    assert boxes_in() == expected_boxes()
    assert ("d/annotations.xml (cvat) is passed over, though its labels differ" in caplog.text) == is_named


@pytest.mark.real_data
def test_a_real_dataset_in_several_formats_is_read_as_one(real_data):
    files = sorted((real_data / "exports/three-formats").rglob("*.json"))
    for image in json.loads(files[0].read_text())["images"]:
        write_image(Path("d", Path(image["file_name"]).name), image["width"], image["height"])
    for number, file in enumerate(files):
        shutil.copy(file, f"d/export{number}.json")
    shutil.copytree(next((real_data / "exports/three-formats").rglob("*.xml")).parent, "d/xml")
    assert len(files) == 2
    assert sum(len(objects) for *_, objects in boxes_in().values()) == 273


@pytest.mark.parametrize("file", ["export.json", "via_region_data.json", "_annotations.createml.json"])
def test_a_tools_json_file_is_read_when_it_is_named_as_the_data(file):
    for tool in (tools.label_studio, tools.via, tools.createml):
        tool(IMAGES)
    assert boxes_in(f"d/{file}") == boxes_in(annotations=Path("d", file)) == boxes_in() == expected_boxes()


def test_any_other_json_file_is_told_what_coco_needs():
    write("d/labels.json", '{"annotations": []}')
    with pytest.raises(UserError, match="no list of `images`"):
        boxes_in("d/labels.json")


def mot(root, sequences=("gate", "yard"), with_labels=True):
    for name in sequences:
        for frame in (1, 2):
            write_image(f"{root}/{name}/img1/{frame:06d}.jpg")
        write(f"{root}/{name}/seqinfo.ini", f"[Sequence]\nname={name}\nimDir=img1\n")
        if with_labels:
            write(f"{root}/{name}/gt/gt.txt", "1,1,5,9,10,10,1,1,1\n2,1,6,9,10,10,1,1,1\n")


def mot_from_cvat():
    mot(".", ["d"])
    Path("d/seqinfo.ini").unlink()
    write("d/gt/labels.txt", "person\n")


def edge_impulse():
    write_image("d/0.jpg")
    boxes = {"0.jpg": [{"label": "disc", "x": 8, "y": 8, "width": 9, "height": 9}]}
    tools.write_json("d/bounding_boxes.labels", {"version": 1, "type": "bounding-box-labels", "boundingBoxes": boxes})
    with zipfile.ZipFile("d/model.zip", "w") as archive:
        archive.writestr("notes.txt", "A saved model.")


def supervisely():
    for name in ("ds0", "ds1"):
        write_image(f"d/{name}/img/a.jpg")
        tools.write_json(f"d/{name}/ann/a.jpg.json", {"objects": [{"classTitle": "disc", "points": {}}]})


def sequences(file, content, frames="{}"):
    def case():
        for name in ("gate", "yard"):
            write_image(f"d/{frames.format(name)}/1.jpg")
            write(f"d/{file.format(name)}", content)

    return case


def beside_a_photo(file, content):
    def case():
        write_image("d/a.jpg")
        write(f"d/{file}", content if isinstance(content, str) else json.dumps(content))

    return case


@pytest.mark.parametrize("read", [labels_in, boxes_in])
@pytest.mark.parametrize(
    ("case", "named"),
    [
        (lambda: mot("d/train"), "MOTChallenge"),
        (lambda: mot("d", with_labels=False), "MOTChallenge"),
        (mot_from_cvat, "MOTChallenge"),
        (sequences("train/{}/groundtruth.txt", "1.5,2,20,20\n", "train/{}"), "GOT-10k"),
        (sequences("{}/groundtruth_rect.txt", "1\t2\t20\t20\n", "{}/img"), "OTB"),
        (sequences("annotations/{}.txt", "1,0,5,9,20,20,1,4,0,0\n", "sequences/{}"), "VisDrone"),
        (sequences("split/wider_face_train_bbx_gt.txt", "gate/1.jpg\n1\n1 2 9 9\n", "WIDER_train/images/{}"), "WIDER"),
        (beside_a_photo("a.jsonl", {"image": "a.jpg", "suffix": "<loc0001><loc0002><loc0500><loc0500> a"}), "Pali"),
        (edge_impulse, "Edge Impulse"),
        (supervisely, "Supervisely"),
        (lambda: cases.one_folder_of_images(Path("d")), "KITTI"),
        (beside_a_photo("annotations/a.txt", "684,8,273,116,0,0,0,0\n"), "VisDrone"),
        (beside_a_photo("_annotations.txt", "a.jpg 1,2,9,9,0 3,4,8,8,1\n"), "Keras YOLO"),
        (beside_a_photo("det.json", [{"name": "a.jpg", "labels": [{"box2d": {}}]}]), "BDD100K"),
        (beside_a_photo("default.json", {"categories": {}, "items": [{"annotations": [{"label_id": 0}]}]}), "Datumaro"),
        (beside_a_photo("output.manifest", {"source-ref": "a.jpg"}), "SageMaker"),
        (beside_a_photo("via.csv", "filename,region_count,region_shape_attributes\na.jpg,0,{}\n"), "VIA's CSV"),
    ],
)
def test_a_known_format_is_named_with_what_to_export_and_no_advice_to_read_it_as_classes(case, named, read):
    case()
    with pytest.raises(UserError, match=rf"{named}.* is not read\. Export [^.]* instead\.$"):
        read()


def test_photos_and_masks_are_not_advised_to_be_read_as_classes():
    cases.image_and_label_folders(Path("d"))
    with pytest.raises(UserError, match=r"export the objects as COCO JSON\.$"):
        labels_in()


def test_a_test_split_beside_classes_is_not_advised_to_be_read_as_a_class():
    write_class_folders(labelled={"a": "cat", "b": "dog", "c": "test"})
    with pytest.raises(UserError, match=r"move those into a folder train") as refusal:
        labels_in()
    assert "FORMAT" not in str(refusal.value)
    Path("d/train").mkdir()
    for name in ("cat", "dog"):
        Path("d", name).rename(f"d/train/{name}")
    assert labels_in() == {"a": "cat", "b": "dog"}


def test_a_stray_file_of_another_format_does_not_stop_data_that_is_read():
    write_class_folders(labelled={"a": "cat", "b": "dog"})
    write_table("e")
    for file in ("d/old.tfrecord", "d/cat/old.tfrecord", "e/old.tfrecord"):
        write(file, "")
    assert (len(labels_in()), len(labels_in("e"))) == (2, 4)


def test_an_archive_beside_unlabelled_photos_is_not_blamed():
    edge_impulse()
    Path("d/bounding_boxes.labels").unlink()
    with pytest.raises(UserError, match="fits no layout"):
        boxes_in()
