"""Real exports, with blank images in place of those that they lack."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from framework import train
from framework.cli import main
from framework.detection.evaluation.metrics import Scorer
from tests.dataset_files import open_detection, write_image
from tests.runs import BLOCKS, config, losses, results

pytestmark = pytest.mark.real_data

_BLANKS = {
    "roboflow": [(f"{split}/_annotations.coco.json", split) for split in ("train", "test")],
    "cvat": [("annotations/instances_default.json", "images")],
    "labelme2coco": [("terrain1_coco.json", ".")],
    "three-formats": [("coco/instances_v2.json", each) for each in ("images", "voc/JPEGImages", "yolo/obj_train_data")],
}


def completed(real_data, path):
    name = path.partition("/")[0]
    if not Path(name).exists():
        shutil.copytree(real_data / "exports" / name, name, copy_function=shutil.copyfile)
    for folder in (Path(name), *Path(name).rglob("*/")):
        folder.chmod(0o755)
    for file, folder in _BLANKS.get(name, ()):
        for image in json.loads(Path(name, file).read_bytes())["images"]:
            if not (blank := Path(name, folder, image["file_name"])).exists():
                write_image(blank, image["width"], image["height"], quality=5)
    return path


@pytest.mark.parametrize(
    ("path", "splits", "classes"),
    [
        ("roboflow", {"train": (202, 2108), "test": (29, 376)}, 13),
        ("makesense", {"train": (3, 50)}, 2),
        ("cvat", {"train": (50, 1414)}, 1),
        ("three-formats/coco/instances_default.json", {"train": (100, 273)}, 20),
        ("three-formats/coco/instances_v2.json", {"train": (100, 273)}, 20),
        ("three-formats/voc", {"train": (100, 273)}, 20),
        ("three-formats/yolo", {"train": (100, 273)}, 20),
        ("labelme2coco/terrain1_coco.json", {"train": (1, 7)}, 1),
        ("labelme2coco/terrain2_coco.json", {"train": (1, 5)}, 1),
        ("datumaro", {"train": (1, 1), "val": (1, 2)}, 3),
        ("yolo", {"train": (11, 11)}, 2),  # its `val` is its `train`
    ],
)
def test_an_export_has_its_published_counts_and_scores_100_against_itself(real_data, capsys, path, splits, classes):
    assert main(["check-data", "--data", completed(real_data, path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {name: tuple(counts.values()) for name, counts in report["splits"].items()} == splits
    assert len(report["classes"]) == classes
    for split in splits:
        truth = open_detection(Path(path), split).truth
        images = [truth.of_image(position) for position in range(len(truth.index))]
        found = [
            {"image_id": image["image_id"], "category_id": truth.category_ids[label], "bbox": box, "score": 1.0}
            for image in images
            for label, box in zip(image["labels"].tolist(), image["bbox"].tolist(), strict=True)
        ]
        scorer = Scorer(truth.classes, truth.label_of, max(100, *(len(image["labels"]) for image in images)))
        assert scorer.score(images, found, "bbox")["bbox/AP"] == pytest.approx(100)


def test_three_formats_give_the_same_boxes(real_data):
    def objects(path):
        dataset = open_detection(Path(completed(real_data, f"three-formats/{path}")))
        stems = [Path(dataset.file_name(position)).stem for position in dataset.index.owners()]
        names = [dataset.classes[label] for label in dataset.labels]
        rows = sorted(
            zip(stems, names, dataset.index.shapes.boxes.tolist(), strict=True),
            key=lambda r: (*r[:2], np.round(r[2]).tolist()),
        )
        return [row[:2] for row in rows], [row[2] for row in rows]

    expected = objects("coco/instances_default.json")
    for path in ("coco/instances_v2.json", "voc", "yolo"):
        names, boxes = objects(path)
        assert names == expected[0]
        np.testing.assert_allclose(boxes, expected[1], atol=0.01, rtol=0)


@pytest.mark.parametrize("folder", ["exports/yolo", "exports/makesense", "fruits_nuts"])
def test_a_detector_trains_from_the_folder_as_it_is(real_data, folder):
    train(config(BLOCKS, "DATASETS.ROOT", real_data / folder, "SOLVER.MAX_ITER", 3))
    assert (len(losses("output/blocks")), results("output/blocks")["bbox/AP"] >= 0) == (3, True)
    log = Path("output/blocks/log.txt").read_text()
    assert "are held out" in log
