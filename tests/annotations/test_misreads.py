"""Data is read as its owner means it, or refused with how to choose."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from framework import UserError, get_cfg
from framework.annotations.readers.tags import tag_separator
from framework.classification.dataset import ClassificationDataset
from framework.detection.data.dataset import DetectionDataset
from framework.detection.evaluation.results_file import score_file
from framework.workbench.check_data.checks import check_data
from tests import input_cases as cases
from tests.dataset_files import boxes_in, labels_in, write, write_image
from tests.digits import command

D = Path("d")


def checked(case=None, path="d", layout="", decode=False):
    """Returns the report, its errors and its repairs."""
    case and case(D)
    cfg = get_cfg()
    cfg.DATASETS.FORMAT = layout
    report = check_data(Path(path), cfg, None, decode)
    return report, "\n".join(report.findings.errors()), "\n".join(text for text, _ in report.findings.repairs)


def first_objects(path="d"):
    return next(iter(boxes_in(path).values()))[2]


@pytest.mark.parametrize("name", [name for name in dir(cases) if name.startswith("format_")])
def test_another_tools_format(name):
    _, errors, _ = checked(getattr(cases, name))
    assert (errors, boxes_in()) == ("", dict.fromkeys("012", (100, 60, [("bolt", 10, 12, 50, 44)])))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (cases.image_and_label_folders, ["photos and their masks"]),
        (cases.one_folder_of_images, ["KITTI"]),
        (cases.splits_beside_classes, ["kettle", "`folders`", "`box_table`"]),
        (cases.yaml_against_classes_txt, ["data.yaml", "classes.txt", "--data"]),
        (cases.pose_without_kpt_shape, ["kpt_shape"]),
        (cases.same_stem, ["shed.jpg", "shed.png"]),
        (cases.empty_validation, ["nothing to score"]),
    ],
)
def test_what_is_ambiguous_stops_a_check_and_a_run_before_its_first_step(case, words, capsys):
    errors = checked(case)[1]
    recipe = "classify_r18" if "folder" in case.__name__ or "beside" in case.__name__ else "fcos_r18_small"
    assert command("train", "--config", recipe, "--data", "d", "MODEL.BACKBONE.WEIGHTS", '""') == 2
    said = "".join(capsys.readouterr())
    assert [word for word in words if word not in errors or word not in said] == []


def test_each_of_two_readings_can_be_chosen():
    assert checked(cases.splits_beside_classes, layout="folders")[0].classes == ["kettle", "mug"]
    assert checked(layout="box_table")[0].classes == DetectionDataset(D).classes == ["mug"]
    shutil.rmtree(D)
    cases.yaml_against_classes_txt(D)
    assert [first_objects(f"d/{file}")[0][0] for file in ("data.yaml", "classes.txt")] == ["scratch", "dent"]


def test_masks_are_known_by_their_pixels_whatever_their_folder_is_called():
    cases.image_and_label_folders(D / "train")
    Path("d/train/image").rename("d/train/slices")
    Path("d/train/label").rename("d/train/tumours")
    assert "photos and their masks" in checked()[1]


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("car", "train"), ("image", "text")])
def test_classes_with_suspicious_names_are_classes(classes):
    for name in classes:
        for number in range(3):
            cases.picture(D / name / f"{number}.png")
    assert ClassificationDataset(D).classes == list(classes)


@pytest.mark.parametrize("folders", [("images", "ground_truth"), ("photos", "masks"), ("cat", "dog", "test")])
def test_folders_whose_names_give_them_away_are_no_classes(folders):
    for name in folders:
        cases.picture(D / name / f"{name}.jpg")
    assert re.search("photos and their masks|If it is a split", checked()[1])
    assert checked(layout="folders")[0].classes == sorted(folders)


def test_a_name_that_is_spelt_differently_in_its_place_is_no_disagreement():
    cases.yolo(D, "person, hard_hat", "1 0.5 0.5 0.2 0.2\n")
    write("d/labels.txt", "person\nhard hat\n")
    assert checked()[1] == ""
    write("d/labels.txt", "hard hat\nperson\n")
    assert "labels.txt has 'person'" in checked()[1]


def test_tags_are_reported_and_refused_by_a_classifier():
    report, errors, repairs = checked(cases.multi_label_tags)
    assert (errors, dict(report.counts["train"])) == ("", {"fog": 6, "road": 8, "river": 6})
    assert "3 tags, and 6 images have several" in repairs
    assert command("check-data", "--data", "d", "--output", "pictures") == 0
    with pytest.raises(UserError, match="one class for each image"):
        ClassificationDataset(D)


def test_columns_of_0_and_1_are_tags():
    write("d/labels.csv", "file,fog,road\na.png,1,1\nb.png,0,1\nc.png,0,0\n")
    for name in "abc":
        write_image(f"d/{name}.png")
    report, errors, _ = checked()
    assert (errors, np.diff(report.splits["train"].starts).tolist()) == ("", [2, 1, 0])


def test_names_of_several_words_are_classes_with_no_question():
    report, errors, repairs = checked(cases.two_word_classes)
    assert (len(report.classes), errors, "tags" in repairs) == (4, "", False)


@pytest.mark.parametrize(
    ("heading", "cells", "separator"),
    [
        ("tags", ["haze primary", "clear primary water", "cloudy"], " "),
        ("labels", ["scab", "rust", "complex", "scab rust", "rust complex"], " "),
        ("target", ["16 0", "7 1 2 0", "5"], " "),
        ("label", ["No Finding", "Mass|Nodule", "Mass", "Nodule|Pleural Thickening", "Pleural Thickening"], "|"),
        ("label", ["['a b', 'c']", "['c']"], ","),
        ("label", ["orange", "juice", "orange juice", "hot dog", "dog"], None),
        ("label", ["tench, Tinca tinca", "maillot", "maillot, tank suit"], None),
        ("tags", ["golden retriever", "german shepherd", "pug"], None),
        ("label", ["apple, ripe", "apple, rotten", "pear, ripe", "pear, rotten"], None),
        ("class", ["fog", "road", "fog road"], None),
    ],
)
def test_what_separates_tags(heading, cells, separator):
    assert tag_separator(cells, heading) == separator


def test_a_blank_line_among_the_names_keeps_its_id():
    assert "blank lines" in checked(cases.blank_line_in_names)[2]
    assert [name for name, *_ in first_objects()] == ["newt", "toad"]
    write("d/0.txt", "1 0.5 0.5 0.2 0.2\n")
    assert "the class 1, which has no name" in checked()[1]
    write("d/obj.names", "newt\n\ntoad\n\nwren\n")
    assert first_objects()[0][0] == "toad"


def test_a_turned_box_is_its_extent_in_voc_and_in_coco():
    cases.voc_rotation(D)
    cases.coco(Path("e"), [{"bbox": [25, 25, 50, 10], "area": 500, "iscrowd": 0, "attributes": {"rotation": 90}}], [])
    assert (first_objects(), first_objects("e")) == ([("nail", 45, 5, 55, 55)], [("bolt", 45, 5, 55, 55)])


def test_oriented_boxes_are_extents_with_a_counted_line():
    assert "2 boxes are turned" in checked(cases.oriented_boxes)[2]
    assert first_objects() == [("plank", 25, 10, 60, 45)]


def test_poses_and_polygons_are_told_apart():
    random = np.random.default_rng(0)

    def refused(rows):
        shutil.rmtree(D, ignore_errors=True)
        cases.yolo(D, "a", "".join(f"0 {' '.join(map(str, np.concatenate(row, None)))}\n" for row in rows))
        return "kpt_shape" in checked()[1]

    centres, sides = random.uniform(0.3, 0.7, (20, 2)), random.uniform(0.1, 0.5, (20, 2))
    for count in (3, 4, 17):
        angles = np.linspace(0, 2 * np.pi, count + 1)[:-1]
        ring = np.column_stack([np.cos(angles), np.sin(angles)]) / 2
        assert not refused([[centre + side * ring] for centre, side in zip(centres, sides, strict=True)])
        inside = random.uniform(-0.5, 0.5, (20, count, 2))
        assert refused([[c, s, c + s * each] for c, s, each in zip(centres, sides, inside, strict=True)])


@pytest.mark.parametrize("case", [cases.ignore_flag, cases.lvis_style])
def test_what_is_marked_as_not_to_be_scored_is_not(case):
    case(D)
    assert score_file(D / "labels.json", D / "results.json")["bbox/AP"] == 100


@pytest.mark.parametrize(("absent", "expected"), [([], 100), ([1], 50)])
def test_by_lvis_rule_a_false_detection_counts_only_where_its_class_was_looked_for(absent, expected):
    box = [5, 5, 30, 30]
    cases.coco(D, [{"bbox": box}], [], neg_category_ids=[], not_exhaustive_category_ids=[])
    labels = json.loads((D / "labels.json").read_text())
    labels["annotations"].pop()
    labels["images"][1]["neg_category_ids"] = absent
    cases.text(D / "labels.json", labels)
    cases.text(D / "found.json", [{"image_id": n, "category_id": 1, "bbox": box, "score": n / 2} for n in (1, 2)])
    assert score_file(D / "labels.json", D / "found.json")["bbox/AP"] == expected


def test_repeated_rows_count_once():
    report, _, repairs = checked(cases.repeated_rows)
    assert [counts["bolt"] for counts in report.counts.values()] == [2, 2]
    assert "2 objects repeat another, and were left out" in repairs
    cases.coco(Path("e"), [{"bbox": [5, 5, 30, 30]}] * 2, [])
    report, _, repairs = checked(path="e")
    assert (report.counts["train"]["bolt"], "2 objects repeat another, and are kept" in repairs) == (4, True)


def test_a_test_split_that_copies_training_is_told():
    assert "8 of the 8 test images are identical to training" in checked(cases.copies_of_training)[2]


def test_class_folders_are_split_by_cubs_list():
    report, errors, _ = checked(cases.split_in_a_list)
    names = {split: [index.name(place)[-5] for place in range(len(index))] for split, index in report.splits.items()}
    assert (errors, names) == ("", {"train": ["0", "2", "0", "2"], "test": ["1", "3", "1", "3"]})


@pytest.mark.parametrize("line", ["{}", "{}.png", "images/{}.png 7", "{}.png dish", "{1}.png"])
def test_class_folders_are_split_by_lists_of_paths(line):
    for split, names in {"train": ["pie/a", "soup/b"], "test": ["pie/c"]}.items():
        write(f"d/meta/{split}.txt", "path label\n" + "".join(line.format(name, name[-1]) + "\n" for name in names))
        for name in names:
            write_image(f"d/images/{name}.png")
    assert (labels_in(), labels_in(split="test")) == ({"a": "pie", "b": "soup"}, {"c": "pie"})


def test_decoding_finds_pixels_that_a_run_could_not_convert():
    cases.class_folders(D)
    Image.new("F", (9, 9), 0.5).save("d/val/moss/depth.tif")
    assert checked()[1] == ""
    assert "depth.tif: its image has 32-bit pixels" in checked(decode=True)[1]
