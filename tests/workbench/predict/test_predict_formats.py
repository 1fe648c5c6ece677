import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from framework import DATASETS, Predictor, UserError, train
from framework.cli import main
from tests.runs import BLOCKS, final_weights, metrics, results

WEIGHTS = "output/blocks/model_final.pth"
FINDER = ("MODEL.NAME", "colour_finder", "SOLVER.MAX_ITER", 1)
LEARNT = ("SOLVER.MAX_ITER", 12, "SOLVER.BASE_LR", 0.01, "MODEL.ARGS.score_threshold", 0.05)


def predict(*options, source="photos", output="found", status=0):
    assert main(["predict", "--weights", WEIGHTS, "--input", source, "--output", output, *options]) == status
    return {each["file"]: each["predictions"] for each in json.loads(Path(output, "predictions.json").read_text())}


def read_back(folder):
    """Each image's (class, box) pairs, by its path."""
    dataset = DATASETS.get("detection")(Path(folder))
    targets = {Path(dataset.file_name(n)): dataset.target(n) for n in range(len(dataset))}
    return {
        file: [(dataset.classes[label], box.tolist()) for label, box in zip(each["labels"], each["boxes"], strict=True)]
        for file, each in targets.items()
    }


@pytest.fixture
def photos(blocks):
    """With a turned photo, an empty one, two of one stem, one with no suffix, and odd letters in a subfolder."""
    train(blocks(*FINDER))
    shutil.copytree("blocks/val", "photos")
    Path("photos/été & co").mkdir()
    Path("photos/1.png").rename("photos/été & co/#1 + 100%.png")
    Path("photos/2.png").rename("photos/no suffix")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("photos/3.png").save("photos/0.jpg", exif=exif)


@pytest.mark.parametrize("name", ["coco", "yolo", "label-studio"])
def test_predictions_are_read_back_as_the_same_boxes(photos, name):
    found = {Path("photos", file).read_bytes(): each for file, each in predict("--format", name).items()}
    shutil.rmtree("photos")
    read = read_back("found")
    assert len(read) == len(found) == 8
    assert sum(map(len, read.values())) > 12
    for file, objects in read.items():
        expected = found[file.read_bytes()]
        assert [label for label, _ in objects] == [each["label"] for each in expected]
        np.testing.assert_allclose([box for _, box in objects], [each["box"] for each in expected], atol=2e-3)
    assert main(["check-data", "--data", "found"]) == 0


def test_pycocotools_reads_the_masks_and_keypoints(photos):
    found, document = predict("--format", "coco"), COCO("found/annotations.json")
    (image,) = (each for each in document.imgs.values() if each["file_name"] == "5.png")
    for written, predicted in zip(document.imgToAnns[image["id"]], found["5.png"], strict=True):
        assert written["segmentation"] == predicted["mask"]
        assert written["area"] == document.annToMask(written).sum()
        assert written["keypoints"][:3] == [*predicted["keypoints"][0][:2], 2]


def test_label_studio_gets_predictions_and_an_interface_with_the_classes(photos):
    predict("--format", "label-studio")
    task, view = json.loads(Path("found/label_studio.json").read_text())[0], ElementTree.parse("found/label_config.xml")
    assert task.keys() == {"data", "predictions"}  # as annotations, they would pass for a person's work
    region = task["predictions"][0]["result"][0]
    assert (region["from_name"], region["to_name"]) == tuple(map(view.find("RectangleLabels").get, ("name", "toName")))
    assert [each.get("value") for each in view.iter("Label")] == ["red", "green", "blue"]


def test_a_dataset_replaces_its_own_files_but_no_corrected_label(photos, capsys):
    predict("--format", "coco")
    predict("--format", "yolo", source="photos/5.png")
    assert list(read_back("found")) == [Path("found/images/5.png")]
    Path("found/labels/5.txt").write_text(corrected := "0 0.5 0.5 0.2 0.2\n")
    for name in ("yolo", "coco"):
        predict("--format", name, status=2)
        assert "labels/5.txt" in capsys.readouterr().err
    assert Path("found/labels/5.txt").read_text() == corrected


def test_images_are_neither_copied_onto_themselves_nor_predicted_again_as_copies(photos):
    shutil.copytree("blocks/val", "own/images")
    predict("--format", "yolo", source="own/images", output="own")
    predict("--format", "coco", source="own/images", output="own")
    assert set(read_back("own")) == set(Path("own/images").iterdir())
    assert predict("--format", "coco", output="photos/out") == predict("--format", "coco", output="photos/out")


def test_the_threshold_of_best_f1_is_stored_and_is_the_default(blocks, capsys):
    train(blocks(*LEARNT))
    point = {name: results("output/blocks")[f"bbox/{name}"] for name in ("threshold", "F1", "precision", "recall")}
    assert torch.load(WEIGHTS)["operating_point"] == point
    best = torch.load("output/blocks/model_best.pth")
    (line,) = (each for each in metrics("output/blocks") if each["iter"] == best["iter"])
    assert best["operating_point"]["threshold"] == pytest.approx(line["val/bbox/threshold"])
    scores = [each["score"] for found in predict("--format", "coco", source="blocks/val").values() for each in found]
    assert f"The threshold is {point['threshold']:.3g}" in capsys.readouterr().out
    assert (
        0 < len(COCO("found/annotations.json").anns) == sum(each >= point["threshold"] for each in scores) < len(scores)
    )
    drawn = Path("found/pictures/0.jpg").read_bytes()
    predict("--threshold", str(point["threshold"]), source="blocks/val/0.png")
    assert Path("found/pictures/0.jpg").read_bytes() == drawn
    predict("--threshold", "1", source="blocks/val/0.png")
    assert Path("found/pictures/0.jpg").read_bytes() != drawn

    earlier = {key: value for key, value in torch.load(WEIGHTS).items() if key not in ("operating_point", "image_size")}
    torch.save(earlier | {"format": 5}, "earlier.pth")
    assert Predictor("earlier.pth").threshold == 0.5


def test_weights_with_no_config_predict_with_their_recipe_and_its_data(blocks):
    train(blocks(*LEARNT))
    torch.save(final_weights("output/blocks"), "bare.pth")
    expected = Predictor(WEIGHTS)("blocks/val/0.png")
    assert expected
    arguments = ["--weights", "bare.pth", "--config", str(BLOCKS), "--input", "blocks/val/0.png", "--output", "found"]
    assert main(["predict", *arguments, "MODEL.ARGS.score_threshold", "0.05"]) == 0
    assert json.loads(Path("found/predictions.json").read_text())[0]["predictions"] == expected
    shutil.rmtree("blocks")
    with pytest.raises(UserError, match=r"does not name its classes.*DATASETS.ROOT"):
        Predictor("bare.pth", config=BLOCKS)
