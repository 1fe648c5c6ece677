"""Classes that share a name, and classes that only validation has."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.scaling.shard_files import parquet, write_shard
from framework import UserError, train
from framework.checkpoint.record import RunRecord
from framework.data.datasets.build import build_test_set, build_training_set
from framework.resolve import resolve_config
from framework.run import Run
from framework.tasks.vocabulary import Vocabulary
from tests import tool_files as tools
from tests.annotations.test_shards import as_columns, samples
from tests.dataset_files import open_classification, open_detection, write, write_coco, write_voc, write_yolo
from tests.digits import command
from tests.runs import config, results

NAMES = ["crane", "ant", "crane", "bee"]
DISTINCT = ["crane (0)", "ant", "crane (2)", "bee"]
NUMBERED = [(f"n{number}", 20, 20, [(number, 2, 2, 9, 9)]) for number in range(4)]


def recipe(*overrides):
    return config("fcos_r18_small", "DATASETS.ROOT", "d", "MODEL.BACKBONE.WEIGHTS", "", *overrides)


def coco():
    write_coco("d/a.json", "d", NUMBERED, [0, 1, 2, 3])
    categories = [{"id": number, "name": name, "supercategory": f"kind {number}"} for number, name in enumerate(NAMES)]
    tools.write_json("d/a.json", json.loads(Path("d/a.json").read_text()) | {"categories": categories})


def yolo():
    write_yolo("d", NUMBERED, [0, 1, 2, 3])
    write("d/data.yaml", f"train: images/train\nnames: {NAMES}")


def parquet_boxes():
    parquet("d/a.parquet", samples(as_columns, NUMBERED), {"objects": {"category": {"names": NAMES}}})


def parquet_labels():
    parquet("d/a.parquet", samples(lambda objects: {"label": objects[0][0]}, NUMBERED), {"label": {"names": NAMES}})


def tar_labels():
    write_shard("d/a.tar", samples(lambda objects: {"label": objects[0][0]}, NUMBERED))
    write("d/classnames.txt", "\n".join(NAMES))


@pytest.mark.parametrize("layout", [coco, yolo, parquet_boxes, parquet_labels, tar_labels])
def test_two_numbers_with_one_name_are_two_classes_and_no_other_shifts(layout, caplog):
    layout()
    dataset = (open_classification if "labels" in layout.__name__ else open_detection)(Path("d"))
    assert (dataset.classes, dataset.labels.tolist()) == (DISTINCT, [0, 1, 2, 3])
    assert caplog.text.count("2 classes share their name with another") == 1


def test_open_images_ids_with_one_name_are_two_classes():
    tools.open_images([("a", 20, 20, [("x", 2, 2, 9, 9), ("y", 2, 2, 9, 9)])])
    write("d/class-descriptions.csv", "/m/0,Crane\n/m/1,Crane\n")
    assert open_detection(Path("d")).classes == ["Crane (/m/0)", "Crane (/m/1)"]


def test_a_model_that_has_them_as_one_class_is_still_scored():
    coco()
    cfg = resolve_config(recipe("DATASETS.HOLDOUT", 0))
    tested = build_test_set(cfg, cfg.DATASETS.TEST[0], Vocabulary(["crane", "ant", "bee"]))
    assert [tested[position][1]["labels"].item() for position in range(4)] == [0, 1, 0, 2]


@pytest.mark.parametrize(("saved_format", "is_named"), [(6, True), (7, False)])
def test_the_refusal_to_resume_names_only_the_repairs_that_the_run_went_without(saved_format, is_named):
    yolo()
    write("d/labels/train/n0.txt", "0 0.5 0.5 0.2 0.2\n" * 2)  # whose repair the release made too
    cfg = resolve_config(recipe("DATASETS.TEST", []))
    saved = replace(RunRecord({}, 1, Vocabulary(), "other"), format=saved_format)
    for _ in ("read", "cached"):
        with pytest.raises(UserError, match="holds a run on other data") as refusal:
            Run(cfg, saved, 1).prepare_hooks(None)
        assert ("share their name" in str(refusal.value), "repeat another" in str(refusal.value)) == (is_named, False)


def voc(images, root):
    write_voc(root, root, images)


def write_splits(tool, extra="elk"):
    tool([("a", 64, 64, [("bee", 8, 8, 40, 40)]), ("b", 64, 64, [("fox", 8, 8, 40, 40)])], "d/train")
    tool([("c", 64, 64, [("bee", 8, 8, 40, 40), (extra, 20, 20, 60, 60)])], "d/valid")


@pytest.mark.parametrize("tool", [voc, tools.box_table, tools.labelme, tools.via, tools.createml, tools.dota])
def test_a_class_that_only_validation_has_is_added_and_named(tool, caplog, capsys):
    write_splits(tool)
    assert build_training_set(resolve_config(recipe())).classes == ["bee", "fox", "elk"]
    assert "1 classes that no training image has: 'elk'" in caplog.text
    assert command("check-data", "--data", "d", "--json") == 0
    assert "no training image has: 'elk'" in str(json.loads(capsys.readouterr().out)["repairs"])
    assert build_training_set(resolve_config(recipe("DATASETS.TEST", []))).classes == ["bee", "fox"]


def test_it_is_scored_as_never_found():
    write_splits(tools.box_table)
    small = "INPUT.MIN_SIZE_TRAIN", 64, "INPUT.MIN_SIZE_TEST", 64, "DATALOADER.NUM_WORKERS", 0
    train(recipe(*small, "SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 2, "OUTPUT_DIR", "output/toy"))
    assert (results()["bbox/AP-elk"], results()["bbox/AP-fox"]) == (0, None)


def test_another_spelling_of_a_trained_class_is_still_an_error(capsys):
    write_splits(tools.box_table, "Fox")
    assert command("check-data", "--data", "d", "--json") == 2
    assert "does not declare: 'Fox'" in capsys.readouterr().out
