import json
import os
from pathlib import Path

import numpy as np
import pytest
from matplotlib.legend import Legend
from PIL import Image

from framework.cli import main
from framework.tasks.drawing import colour
from tests.dataset_files import CLASSES, IMAGES, write, write_class_folders, write_coco, write_image, write_yolo
from tests.runs import BLOCKS, REPOSITORY, python


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = main(["check-data", "--data", "d", "--json", *map(str, arguments)])
        report = json.loads(capsys.readouterr().out)
        assert status == (2 if report["errors"] else 0)
        return report

    return run


@pytest.mark.slow
def test_the_script_reports_splits_and_counts_without_importing_torch():
    write_coco("d/train/a.json", "d/train")
    write_coco("d/valid/a.json", "d/valid", IMAGES[1:])
    result = python("-X", "importtime", REPOSITORY / "tools" / "check_data.py", "--data", "d")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.returncode == 0
    for row in (["train", "val"], ["images", "3", "2"], ["objects", "3", "1"], ["żaba", "1", "0"], ["no", "1", "1"]):
        assert row in rows
    assert "torch" not in [row[-1] for row in rows if row]


def test_every_error_and_repair_comes_in_one_pass(check):
    write_coco("d/train/a.json", "d/train", [*IMAGES, ("out", 20, 20, [("no", 15, 2, 22, 9)])])
    write_coco("d/val/a.json", "d/val", [("v", 20, 20, [("elk", 2, 2, 9, 9)])], ["elk"])
    content = json.loads(Path("d/train/a.json").read_bytes())
    content["annotations"] += [content["annotations"][0] | change for change in ({"category_id": 9}, {"bbox": [1]})]
    write("d/train/a.json", json.dumps(content))
    os.remove("d/train/3.png")
    write_image("d/train/é.png", 5, 5)
    write("d/train/a b.png", "")
    report = check()
    assert report["splits"] == {"train": {"images": 4, "annotations": 4}, "val": {"images": 1, "annotations": 1}}
    assert report["classes"] == [*CLASSES, "elk"]
    expected = ["[4] has category_id 9", "[5] has the bbox", "3.png", "é.png is 5x5", "a b.png cannot be read", "'elk'"]
    assert [text in error for text, error in zip(expected, report["errors"], strict=True)] == [True] * 6
    assert ["1 boxes reach outside" in text for text in report["repairs"]] == [True]


def test_only_headers_are_read_unless_decoding_is_asked_for(check):
    write_class_folders()
    os.truncate("d/no/3.png", 45)
    assert check()["errors"] == []
    assert ["3.png" in error for error in check("--decode")["errors"]] == [True]


def test_a_missing_folder_is_an_error_in_the_json_too(check):
    assert "no data folder" in check()["errors"][0]


def test_faulty_masks_are_errors_only_for_a_model_with_masks(check):
    write_coco("d/a.json", "d")
    write("d/a.json", Path("d/a.json").read_text().replace('"bbox"', '"segmentation": "?", "bbox"', 1))
    assert "A model with masks would meet 1 more errors" in check()["repairs"][0]
    assert "`segmentation`" in check("--config", "mask_rcnn_r18_small")["errors"][0]


def extent_of(label, file="pictures/samples.png"):
    """Of the pixels in that class's colour, in the sheet's first picture."""
    rows, columns = (np.array(Image.open(file))[:330, :410] == colour(label)).all(2).nonzero()
    return columns.min(), columns.max(), rows.max()


def test_the_sheet_has_each_box_where_it_is_and_with_a_config_where_the_augmentation_puts_it(check):
    write_yolo(images=[("a", 100, 80, [("$x^$ <b>", 10, 20, 40, 60)])], classes=["$x^$ <b>"])
    check("--output", "pictures")
    assert extent_of(0) == pytest.approx((8 + 40, 8 + 160, 8 + 240), abs=1)
    assert Image.open("pictures/classes.png").width > 1000

    write(
        "flipped.yaml", f"_BASE_: {BLOCKS}\nDATASETS.TEST: []\nINPUT.TRAIN_TRANSFORMS: [{{NAME: flip, ARGS: {{p: 1}}}}]"
    )
    check("--output", "pictures", "--config", "flipped.yaml")
    assert extent_of(0) == pytest.approx((8 + 240, 8 + 360, 8 + 240), abs=1)


def test_the_charts_legend_covers_no_bar(check, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    write_class_folders(labelled={f"{number}": f"class{number}" for number in range(8)})
    check("--output", "pictures")
    (figure,) = figures
    figure.draw_without_rendering()
    (legend,) = figure.findobj(Legend)
    assert not any(legend.get_window_extent().overlaps(bar.get_window_extent()) for bar in figure.axes[0].patches)


def test_a_classifiers_samples_are_drawn_with_and_without_its_recipe(check):
    write_class_folders()
    for folder, arguments in (("plain", ()), ("augmented", ("--config", "classify_r18"))):
        assert check("--output", folder, *arguments)["errors"] == []
    assert [Image.open(f"{folder}/samples.png").height // 350 for folder in ("plain", "augmented")] == [1, 4]
