from pathlib import Path

import pytest
from PIL import Image

from framework import UserError
from framework.detection.evaluation.metrics import Scorer
from tests.dataset_files import open_detection

PAGE = """<annotation>
  <filename>a b.jpg</filename><path>C:\\old\\a b.jpg</path>
  <size><width>40</width><height>30</height></size>
  <object><name>żaba</name><difficult>0</difficult>
    <part><name>leg</name><bndbox><xmin>7</xmin><ymin>7</ymin><xmax>8</xmax><ymax>8</ymax></bndbox></part>
    <bndbox><xmin>1</xmin><ymin>2</ymin><xmax>11.5</xmax><ymax>12</ymax></bndbox></object>
  <object><name>007</name><difficult>1</difficult>
    <bndbox><ymax>30</ymax><xmax>40</xmax><ymin>10</ymin><xmin>20</xmin></bndbox></object>
</annotation>"""


def read(page=PAGE, listing="a b\n", encoding="utf-8", image="a b.jpg"):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    Path("Annotations/a b.xml").write_text(page, encoding=encoding)
    Path("ImageSets/Main/valid.txt").write_bytes(listing.encode())
    Image.new("RGB", (40, 30)).save(Path("JPEGImages", image))
    return open_detection(Path(), "val")


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"page": PAGE.replace("<difficult>0</difficult>", "")},
        {"page": PAGE.replace("<width>40</width><height>30</height>", "<width>0</width><height/>")},
        {"page": PAGE.replace("<filename>a b.jpg", "<filename>renamed.jpg"), "image": "a b.PNG"},
        {"page": PAGE.replace("<name>007<", "<name>\n 007 <")},
        {"image": "a b.jpg", "encoding": "utf-16"},
        {"encoding": "utf-8-sig", "listing": "\ufeff\r\na b.jpg \r\n\r\na b\r\n"},
    ],
)
def test_a_file_as_any_tool_writes_it_gives_the_same_boxes_with_no_shift(variant):
    dataset = read(**variant)
    ((image, target),) = dataset
    assert (image.size, dataset.classes, target["labels"].tolist()) == ((40, 30), ["007", "żaba"], [1, 0])
    assert target["boxes"].tolist() == [[1, 2, 11.5, 12], [20, 10, 40, 30]]


def test_a_difficult_object_is_neither_missed_nor_a_false_find_but_excuses_nothing_else():
    dataset = read(PAGE.replace("007", "żaba"))
    scorer = Scorer(dataset.classes, dataset.truth.label_of)

    def precision(*boxes):
        found = [{"image_id": "a b", "category_id": 1, "bbox": box, "score": 1 / n} for n, box in enumerate(boxes, 1)]
        return scorer.score([dataset.truth.of_image(0)], found, "bbox")["bbox/AP"]

    easy, difficult, inside_difficult = [1, 2, 10.5, 10], [20, 10, 20, 20], [25, 15, 4, 4]
    assert [precision(easy), precision(difficult, easy), precision(inside_difficult, easy)] == pytest.approx(
        [100, 100, 50]
    )


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"page": PAGE[:-5]}, "a b.xml is not valid XML"),
        ({"page": PAGE.replace("11.5", "11,5")}, "a b.xml: object 1 has the xmax '11,5'"),
        ({"page": PAGE.replace("<xmin>20</xmin>", "")}, "a b.xml: object 2 has no <bndbox><xmin>"),
        ({"listing": "a b\nc\n"}, "1 of its 2 images have no file in Annotations: c.xml"),
        ({"image": "other.jpg"}, "1 of its 1 images are not in JPEGImages"),
    ],
)
def test_a_faulty_folder_is_refused_with_the_file(variant, message):
    with pytest.raises(UserError, match=message):
        read(**variant)


def test_a_missing_split_is_told_with_those_that_there_are():
    read()
    with pytest.raises(UserError, match=r"has no split 'train'.*It has: ImageSets/Main/valid.txt"):
        open_detection(Path(), "train")


@pytest.mark.real_data
def test_bccd_has_its_published_counts_and_two_empty_boxes(real_data, caplog):
    splits = [open_detection(real_data / "bccd", split) for split in ("train", "val", "test")]
    assert [len(split) for split in splits] == [205, 87, 72]
    assert all(split.classes == ["Platelets", "RBC", "WBC"] for split in splits)
    in_files = sum(file.read_text().count("<object>") for file in (real_data / "bccd" / "Annotations").iterdir())
    assert sum(len(split.truth.labels) for split in splits) == in_files - 2
    assert caplog.text.count("1 boxes are empty") == 2
