"""Folders as tools and people lay them out."""

import json
import os
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from framework import READERS, UserError
from framework.annotations import limits
from framework.annotations.layouts import recognise
from framework.classification.dataset import ClassificationDataset
from framework.detection.data.dataset import DetectionDataset
from tests.dataset_files import (
    IMAGES,
    LABELLED,
    boxes_in,
    expected_boxes,
    labels_in,
    write,
    write_class_folders,
    write_coco,
    write_image,
    write_table,
    write_voc,
    write_yolo,
)

# The same file names as training's, so that taking the wrong folder's images would show.
OTHERS = [("a b", 50, 20, [("no", 5, 5, 9, 9)]), ("é", 21, 22, [("007", 1, 1, 4, 4)])]


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
@pytest.mark.parametrize(
    ("write_split", "annotations", "images"),
    [
        (write_coco, "annotations/instances_{}2017.json", "{}2017"),
        (write_coco, "annotations/instances_{}.json", "images/{}"),
        (write_coco, "{}/_annotations.coco.json", "{}"),
        (write_coco, "{}/labels.json", "{}/data"),
        (write_coco, "{}/annotations/instances_default.json", "{}/images"),
        (write_coco, "export/Annotations/birds_{}.JSON", "export/{}"),
        (write_voc, "{}", "{}"),
        (write_voc, "{}/annotations", "{}/images"),
        (write_voc, "Annotations/{}", "Images/{}"),
    ],
)
def test_each_split_gets_its_own_annotations_and_images(write_split, annotations, images, val):
    for name, content in (("train", IMAGES), (val, OTHERS)):
        write_split(f"d/{annotations.format(name)}", f"d/{images.format(name)}", content)
    assert (boxes_in(), boxes_in(split="val")) == (expected_boxes(), expected_boxes(OTHERS))


@pytest.mark.parametrize(
    ("file", "images", "prefix"),
    [
        ("trainval.json", "images", ""),
        ("labels/my project.json", ".", ""),
        ("result.json", "images", "/data/upload/3/"),
        ("a/b/test_drive.json", "photos/2024", "C:\\Users\\me\\"),
        ("annotations/instances_default.json", "images/default", ""),
    ],
)
def test_one_json_anywhere_is_the_training_data_by_its_folder_or_by_itself(file, images, prefix):
    write_coco(f"d/{file}", f"d/{images}", prefix=prefix)
    write("d/notes.json", '{"categories": [], "info": {}}')
    write("d/detections.json", '[{"image_id": 1, "category_id": 2}]')
    write("d/__MACOSX/._x.json", b"\0\5")
    assert boxes_in() == expected_boxes()
    if file.count("/") < 2:
        assert boxes_in(f"d/{file}") == expected_boxes()


@pytest.mark.parametrize("rename", [str.upper, lambda name: unicodedata.normalize("NFD", name)])
def test_a_file_name_in_another_letter_case_or_unicode_form_is_found(rename):
    write_coco("d/a.json", "d")
    os.rename("d/é.png", f"d/{rename('é.png')}")
    assert boxes_in()[rename("é")] == expected_boxes()["é"]


def test_a_validation_split_without_its_images_does_not_take_trainings():
    write_coco("d/annotations/instances_train.json", "d/train")
    write_coco("d/annotations/instances_val.json", "elsewhere")
    with pytest.raises(UserError, match="3 of its 3 images are not in"):
        boxes_in(split="val")


def test_lvis_names_its_images_by_their_urls():
    write_coco("d/lvis_v1_train.json", "d/train2017")
    content = json.loads(Path("d/lvis_v1_train.json").read_bytes())
    for image in content["images"]:
        image["coco_url"] = f"http://example.org/train2017/{image.pop('file_name')}"
    write("d/lvis_v1_train.json", json.dumps(content))
    assert boxes_in() == expected_boxes()


def test_voc_in_its_devkit_with_lists_for_each_class():
    root = "d/VOCdevkit/VOC2012"
    write_voc(f"{root}/Annotations", f"{root}/JPEGImages", image_set=f"{root}/ImageSets/Main/train.txt")
    write(f"{root}/ImageSets/Main/cat_train.txt", "3 -1\né  1\n")
    write(f"{root}/ImageSets/Layout/train.txt", "3 1\n")
    assert boxes_in() == boxes_in(f"{root}/ImageSets/Main/train.txt") == expected_boxes()


def test_voc_lists_may_be_in_imagesets_itself_and_a_list_of_classes_does_not_make_it_yolo():
    write_voc("d/Annotations", "d/JPEGImages", IMAGES[:1], "d/ImageSets/trainval.txt")
    write_voc("d/Annotations", "d/JPEGImages", IMAGES[1:], "d/ImageSets/val.txt")
    write("d/classes.txt", "no")
    write("d/notes.txt", "")
    assert (boxes_in(), boxes_in(split="val")) == (expected_boxes(IMAGES[:1]), expected_boxes(IMAGES[1:]))


def replace_in(file, old, new):
    write(file, Path(file).read_bytes().replace(old.encode(), new.encode()))


@pytest.mark.parametrize("images", ["JPEGImages", "photos"])
def test_a_stale_file_name_never_puts_boxes_on_another_files_image(images):
    write_voc("d/Annotations", f"d/{images}")
    for stem, stale in (("a b", "é.png"), ("é", "a b.png"), ("3", "gone.png")):
        replace_in(f"d/Annotations/{stem}.xml", "<size>", f"<filename>{stale}</filename><size>")
    assert boxes_in() == expected_boxes()
    os.remove(f"d/{images}/é.png")
    with pytest.raises(UserError, match=r"1 of its 3 images are not in .*: é"):
        boxes_in()


def test_an_object_with_two_boxes_does_not_lose_one():
    write_voc("d", "d")
    replace_in("d/é.xml", "</object>", "<bndbox/></object>")
    with pytest.raises(UserError, match="object 1 has several <bndbox>"):
        boxes_in()


def test_a_large_json_with_sorted_keys_is_recognised():
    write_coco("d/val.json", "d")
    content = json.loads(Path("d/val.json").read_bytes())
    for key in ("annotations", "images"):
        content[key][1]["notes"] = " " * 100_000
    write("d/val.json", json.dumps(content, sort_keys=True))
    assert boxes_in(split="val") == expected_boxes()


def test_an_image_with_two_records_is_named(caplog):
    write_coco("d/a.json", "d", [*IMAGES, IMAGES[0]])
    boxes_in()
    assert "1 images have several records" in caplog.text


def test_splits_that_training_leaves_out_are_named(caplog):
    write_voc("d/car", "d/car", IMAGES[:1])
    write_voc("d/train", "d/train", IMAGES[1:])
    write_voc("d/test", "d/test", OTHERS)
    assert boxes_in() == expected_boxes(IMAGES[1:])
    assert "1 splits are left out, unless a dataset's `split` names them: car (all)." in caplog.text


def test_a_holdout_names_the_validation_file_that_is_not_read(caplog):
    write_class_folders()
    write("d/meta/classes.txt", "no")
    write("d/meta/val_list.txt", "no/3")
    assert len(labels_in(split="val", holdout=0.1)) == 1
    assert "are not read: d/meta/val_list.txt" in caplog.text
    assert recognise(Path("d")).entry.name == "folders"


def test_a_holdout_leaves_every_class_in_training_and_not_only_each_images_rarest():
    objects = [["żaba", "no", "no", "no"], ["żaba"], ["żaba", "007", "007", "007", "007"]]
    write_coco("d/a.json", "d", [(str(n), 20, 20, [(c, 2, 2, 9, 9) for c in each]) for n, each in enumerate(objects)])
    assert [list(boxes_in(split="val", holdout=0.5, seed=seed)) for seed in range(4)] == [["1"]] * 4


def test_images_beside_xml_files_that_have_none_are_counted(caplog):
    write_voc("d", "d")
    write_image("d/unlabelled.jpg")
    assert boxes_in() == expected_boxes()
    assert "1 images have no XML file, and were left out: unlabelled.jpg" in caplog.text


@pytest.mark.parametrize("top", ["d", "d/archive", "d/train", "d/seg_train/seg_train"])
def test_class_folders_skip_clutter_and_take_any_suffix_in_any_case(top):
    write_class_folders(top)
    for name, kind in (("5.JPG", "jpeg"), ("6.jfif", "jpeg"), ("deeper/7.webp", "webp")):
        write_image(f"{top}/no/{name}", format=kind)
    for clutter in ("no/Thumbs.db", "no/._5.JPG", ".ipynb_checkpoints/8.png", "__MACOSX/no/9.png", "no/.DS_Store"):
        write(f"{top}/{clutter}", b"\0")
    assert labels_in() == LABELLED | dict.fromkeys("567", "no")
    assert ClassificationDataset(Path("d")).classes == ["007", "no", "żaba"]


def test_an_empty_class_folder_is_named_and_shifts_no_label(caplog):
    write_class_folders()
    os.mkdir("d/empty")
    assert (labels_in(), ClassificationDataset(Path("d")).classes) == (LABELLED, ["007", "empty", "no", "żaba"])
    assert "1 class folders have no images, and stay as classes: 'empty'" in caplog.text


def test_what_visionrig_wrote_among_class_folders_is_no_class():
    write_class_folders()
    for run in ("run", "output/classify_r18"):
        write(f"d/{run}/log.txt", "")
        write(f"d/{run}/.lock", "")
    for picture in ("checked/classes.png", "checked/samples.png", "run/plot.png"):
        write_image(f"d/{picture}")
    assert (labels_in(), ClassificationDataset(Path("d")).classes) == (LABELLED, ["007", "no", "żaba"])


def test_a_copy_of_the_classes_inside_them_is_refused():
    write_class_folders()
    write_class_folders("d/archive")
    with pytest.raises(UserError, match="d/archive has the classes 007, no, żaba inside it"):
        labels_in()


def test_folders_that_are_merged_into_a_class_are_named(caplog):
    for folder in ("ill/images", "ill/masks", "well/images"):
        write_image(f"d/{folder}/a.png")
    assert len(ClassificationDataset(Path("d"))) == 3
    assert "2 folders of images are merged into the classes that they are in: ill/images, ill/masks" in caplog.text


def test_a_class_may_be_called_train_and_numbers_go_by_their_values():
    write_class_folders("vehicles", {"1": "train", "2": "car"})
    write_class_folders("digits", {"a": "10", "b": "9"})
    assert labels_in("vehicles") == {"1": "train", "2": "car"}
    assert ClassificationDataset(Path("digits")).classes == ["9", "10"]


def test_a_link_in_a_circle_is_followed_once():
    write_class_folders()
    os.symlink("..", "d/no/up")
    assert len(ClassificationDataset(Path("d"))) == len(LABELLED)


def test_a_class_may_be_called_images_beside_other_classes():
    write_class_folders("d/train", {"a": "Images", "b": "cat"})
    assert labels_in() == {"a": "Images", "b": "cat"}


@pytest.mark.parametrize(
    "files",
    [
        ["images/a.png", "labels/a.txt"],
        ["images/a.png", "masks/a.png"],
        ["train/images/a.png", "train/labels/a.txt", "val/images/a.png"],
        ["images/train/a.png", "images/val/a.png"],
        ["train/IMAGES/a.png"],
        ["a.png", "a.json"],
        ["train/train/cat.0.png", "train/train/dog.0.png"],
    ],
)
def test_a_folder_that_fits_no_layout_is_told_what_it_has_and_what_is_expected(files):
    for file in files:
        write_image(f"d/{file}") if file.endswith("png") else write(f"d/{file}", '{"shapes": []}')
    with pytest.raises(UserError, match=r"(?s)d fits no layout. It has \d images.*coco: JSON.*yolo: a YAML"):
        labels_in()


def test_a_folder_that_fits_two_layouts_names_both_and_either_can_be_chosen():
    write_yolo()
    write_coco("d/all.json", "d/images/train", IMAGES[:1])
    with pytest.raises(UserError, match=r"(?s)fits 2 layouts.*coco: d/all.json.*yolo: d/data.yaml.*DATASETS.FORMAT"):
        boxes_in()
    assert boxes_in("d/data.yaml") == boxes_in(layout="yolo") == expected_boxes()
    assert boxes_in("d/all.json") == expected_boxes(IMAGES[:1])


def test_two_files_for_one_split_are_named():
    for name, images in (("a", IMAGES), ("b", IMAGES[:1])):
        write_coco(f"d/train/{name}.json", "d/train", images)
    with pytest.raises(UserError, match=r"any of train/a.json.*train/b.json.* could be the split 'train'"):
        boxes_in()


def test_data_of_the_other_task_names_a_recipe_for_it():
    write_yolo("boxes")
    write_table("labels")
    with pytest.raises(UserError, match="fcos_r18_small"):
        labels_in("boxes")
    with pytest.raises(UserError, match="classify_r18"):
        boxes_in("labels")


def test_a_projects_reader_gets_the_checks_and_sees_its_files_change(monkeypatch, caplog):
    monkeypatch.setattr(READERS, "_plugins", {})

    @READERS.register("lines", task="detection")
    class Lines:
        def __init__(self, data):
            self.splits = {file.stem: file for file in data.files(".boxes")}

        def read(self, split, index):
            for line in self.splits[split].read_text().splitlines():
                name, label, *box = line.split()
                index.add_image(name)
                index.add_object(label, list(map(float, box)))

    write_image("d/photos/a.png", 40, 30)
    for right in (20, 50):
        write("d/train.boxes", f"a.png cat 1 2 {right} 12")
        assert boxes_in() == {"a": (40, 30, [("cat", 1, 2, min(right, 40), 12)])}
    assert "1 boxes reach outside" in caplog.text


def register_twin_boxes(name, **options):
    """Registers a reader that fits any folder, and gives a.png the same box twice, with `name` as its class."""

    @READERS.register(name, **{"task": "detection", **options})
    class TwinBoxes:
        def __init__(self, data):
            self.splits = {"train": data.root}

        def read(self, split, index):
            index.add_image("a.png")
            for _ in range(2):
                index.add_object(name, [1, 2, 20, 12])


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"keeps_duplicates": True}, 2)])
def test_a_reader_declares_whether_duplicate_objects_are_kept(monkeypatch, options, count):
    monkeypatch.setattr(READERS, "_plugins", {})
    register_twin_boxes("twins", **options)
    write_image("d/a.png", 40, 30)
    assert boxes_in() == {"a": (40, 30, [("twins", 1, 2, 20, 12)] * count)}


def test_a_fallback_reader_is_used_only_if_no_other_fits(monkeypatch):
    monkeypatch.setattr(READERS, "_plugins", {})
    write_image("d/a.png", 40, 30)
    register_twin_boxes("second", fallback=True)
    assert recognise(Path("d")).entry.name == "second"
    register_twin_boxes("first")
    assert recognise(Path("d")).entry.name == "first"


def test_a_reader_with_an_unknown_task_is_refused(monkeypatch):
    monkeypatch.setattr(READERS, "_plugins", {})
    write_image("d/a.png", 40, 30)
    register_twin_boxes("twins", task="segmentation")
    with pytest.raises(UserError, match=r"'twins'.*task='segmentation'.*\"classification\".*\"detection\""):
        recognise(Path("d"))


def test_boxes_that_would_all_fit_in_another_form_are_pointed_out(caplog):
    as_corners = [("no", 10 + n, 5, 40 + 2 * n, 35) for n in range(3)] + [("no", 1, 1, 9, 9)] * 4
    write_coco("d/a.json", "d", [("a", 32, 32, as_corners)])
    boxes_in()
    assert "ALL WOULD FIT if their numbers were two corners" in caplog.text


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "webp"])
def test_a_size_from_the_header_is_that_of_the_decoded_image(kind, orientation):
    write_yolo(images=[("a", 40, 20, [("no", 0, 0, 20, 10)])])
    exif = Image.Exif()
    exif[274] = orientation
    write_image("d/images/train/a.png", 40, 20, format=kind, exif=exif)
    width, height = (20, 40) if orientation > 4 else (40, 20)
    assert boxes_in() == {"a": (width, height, [("no", 0, 0, width / 2, height / 2)])}


def test_every_wrong_size_is_told_before_any_image_is_decoded(monkeypatch):
    write_coco("d/a.json", "d")
    write_image("d/é.png", 33, 48)
    write_image("d/3.png", 10, 10)
    monkeypatch.setattr(Image.Image, "load", None)
    with pytest.raises(UserError, match=r"(?s)é.png is 33x48 pixels, but its record says 32x48.*3.png is 10x10"):
        DetectionDataset(Path("d"))


def entity_bomb():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    return f'<!DOCTYPE annotation [<!ENTITY e0 "x">{entities}]><annotation>&e12;</annotation>'


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.xml", entity_bomb(), "declares XML entities, and the limit is none"),
        ("a.json", '{"images": [], "categories": ' + "[" * 100_000, "nested more than 500 deep"),
        ("data.yaml", "names: " + "[" * 1000, "nested more than 32 deep"),
        (
            "data.yaml",
            "k0: &k0 [a, a]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(25)) + "names: *k25",
            "aliases",
        ),
        ("/".join("f" * 40), "", "nested more than 32 deep"),
    ],
    ids=["entities", "json", "yaml", "aliases", "folders"],
)
def test_input_past_a_limit_is_refused_by_its_name(file, content, message):
    write(f"d/{file}", content)
    write("d/a.txt", "")
    with pytest.raises(UserError, match=message):
        boxes_in()


@pytest.mark.parametrize(("file", "limit"), [("a.json", limits.JSON_BYTES), ("labels.csv", limits.TABLE_BYTES)])
def test_a_file_past_its_limit_is_refused_unread(file, limit):
    write(f"d/{file}", "file,label")
    os.truncate(f"d/{file}", limit + 1)
    with pytest.raises(UserError, match=f"larger than {limit:,} bytes"):
        (boxes_in if "json" in file else labels_in)(f"d/{file}")


@pytest.mark.filterwarnings("ignore:Image size")
def test_an_aerial_image_is_within_the_limit_on_pixels_and_a_larger_one_is_not():
    write_yolo(images=IMAGES[:1])
    write("d/images/train/a b.png", b"P5 29200 27620 255\n")
    assert DetectionDataset(Path("d")).size_of(0) == (27620, 29200)
    write("d/images/train/a b.png", b"P5 40000 40000 255\n")
    with pytest.raises(UserError, match="more than 1,073,741,824 pixels"):
        DetectionDataset(Path("d"))
