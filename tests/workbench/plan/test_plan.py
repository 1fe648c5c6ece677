"""`plan`, and `train` with no --config. The data is drawn so that the right plan is known."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from framework import TASKS, Plan, Task, UserError, Wanted
from framework.cli import main
from framework.detection import plan as detection_rules
from framework.workbench.plan.planning import make_plan
from tests.runs import REPOSITORY, config, final_weights, results, sabotage, train_net

TINY = ("MODEL.BACKBONE", "{NAME: tiny_stages, WEIGHTS: '', FREEZE_AT: 0}", "DATALOADER.NUM_WORKERS", "0")
BRIEF = ("SOLVER.MAX_ITER", "4", "SOLVER.IMS_PER_BATCH", "2", "SOLVER.PRECISION", "fp32")
SHORT, SHORT_CLASSIFIER = (*TINY, *BRIEF), ("MODEL.BACKBONE.WEIGHTS", "", "INPUT.SIZE", "32", *BRIEF)


def write_boxes(size=(240, 320), side=60, objects=3, shape=None, classes=("nut",), images=3, split="train"):
    """Writes a COCO split of squares. `shape` gives an annotation's further keys from its x, y and side."""
    random, folder, records, annotations = np.random.RandomState(0), Path("data", split), [], []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(images):
        pixels = np.full((*size, 3), number + 30 * (split == "val"), np.uint8)
        for place in range(objects):
            y, x = (int(random.randint(each - side)) for each in size)
            pixels[y : y + side, x : x + side] = 255
            ids = {"id": len(annotations), "image_id": number, "category_id": 1 + place % len(classes)}
            annotations.append(ids | {"bbox": [x, y, side, side]} | (shape(x, y, side) if shape else {}))
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
        records.append({"id": number, "file_name": f"{number}.jpg", "height": size[0], "width": size[1]})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    document = {"images": records, "annotations": annotations, "categories": categories}
    Path("data", f"{split}.json").write_text(json.dumps(document))


def write_classes(names=("cat", "dog"), size=(100, 400)):
    random = np.random.RandomState(0)
    for name in names:
        Path("data", name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(random.randint(256, size=(*size, 3), dtype=np.uint8)).save(f"data/{name}/{number}.png")


def planned(*overrides):
    """Returns the config that `plan` writes, as `train --config` would read it."""
    assert main(["plan", "--data", "data", "--output", "plan.yaml", *map(str, overrides)]) == 0
    return config("plan.yaml")


def transforms(cfg):
    return [each.NAME for each in cfg.INPUT.TRAIN_TRANSFORMS]


def test_objects_that_survive_shrinking_are_trained_on_in_whole_images():
    write_boxes()
    cfg = planned()
    assert (cfg.MODEL.NAME, cfg.INPUT.MIN_SIZE_TRAIN) == ("faster_rcnn", [320])
    assert "rescale" not in transforms(cfg)


def test_objects_that_are_a_little_too_small_get_larger_images():
    write_boxes((600, 800), side=28)  # 15 pixels at a short side of 320
    cfg = planned()
    assert 19 <= 28 * cfg.INPUT.MIN_SIZE_TRAIN[0] / 600 <= 24
    assert cfg.INPUT.MIN_SIZE_TRAIN[0] <= cfg.INPUT.MIN_SIZE_TEST


@pytest.mark.parametrize(("images", "is_cropped"), [(3, True), (100, False)])
def test_only_a_few_images_get_random_crops_and_a_test_size_to_match(images, is_cropped):
    write_boxes(images=images)
    cfg = planned("MODEL.NAME", "faster_rcnn", "DATASETS.HOLDOUT", 0)
    assert ("crop" in transforms(cfg)) == (cfg.INPUT.MIN_SIZE_TEST > 320) == is_cropped


def test_small_objects_in_large_images_get_tiles_and_a_higher_limit():
    write_boxes((1500, 2000), side=20, objects=130)
    cfg = planned()
    assert transforms(cfg)[:2] == ["rescale", "crop_around_objects"]
    assert pytest.approx(32) == 20 * cfg.INPUT.SCALE
    assert cfg.TEST.DETECTIONS_PER_IMAGE > 130


@pytest.mark.parametrize(
    ("shape", "model"),
    [
        (lambda x, y, s: {"segmentation": [[x, y, x + s, y, x + s / 2, y + s]]}, "mask_rcnn"),
        (lambda x, y, s: {"segmentation": [[x, y, x + s, y, x + s, y + s, x, y + s]]}, "faster_rcnn"),
    ],
)
def test_masks_are_planned_for_unless_they_only_repeat_the_boxes(shape, model):
    write_boxes(shape=shape)
    assert model == planned().MODEL.NAME
    assert planned("MODEL.MASK_ON", "false").MODEL.NAME == "faster_rcnn"


def test_keypoints_are_planned_for_and_scored():
    write_boxes(shape=lambda x, y, s: {"keypoints": [x + 5, y + 5, 2, x + 20, y + 30, 2]})
    assert main(["train", "--data", "data", *SHORT, "SOLVER.MAX_ITER", "1"]) == 0
    assert "keypoints/AP" in results("output/data")


def test_class_folders_get_a_classifier_with_an_input_of_their_shape():
    write_classes()
    cfg = planned()
    assert (cfg.MODEL.NAME, cfg.INPUT.SIZE, transforms(cfg)[-1]) == ("classifier", [64, 320], "flip")


def test_several_labels_an_image_get_a_multi_label_classifier():
    write_classes(["images"])
    rows = [f"images/{number}.png,{number % 2},1" for number in range(4)]
    Path("data/labels.csv").write_text("\n".join(["file,indoor,sunny", *rows]))
    assert planned().MODEL.NAME == "multi_label_classifier"


def test_characters_are_not_flipped():
    write_boxes(classes="0123456789", objects=10)
    assert "flip" not in transforms(planned())
    shutil.rmtree("data")
    write_classes("0123456789", (40, 40))
    assert "flip" not in transforms(planned())


def test_the_plan_is_the_same_whatever_the_validation_split_holds():
    write_boxes()
    write_boxes(split="val")
    planned()
    before = Path("plan.yaml").read_text()
    write_boxes((1500, 2000), side=12, objects=300, split="val")
    planned()
    assert Path("plan.yaml").read_text() == before


@pytest.mark.parametrize("has_own_validation", [False, True])
@pytest.mark.parametrize("words", [(), ("DATASETS.FOLDS", "3", "DATASETS.FOLD", "1")], ids=["hold-out", "fold"])
def test_the_rules_measure_the_images_that_the_run_trains_on(words, has_own_validation):
    from framework.workbench.plan.survey import Survey

    write_boxes(images=12)
    if has_own_validation:
        write_boxes(split="val")
    overrides = ["DATASETS.ROOT", "data", *TINY, *words]
    survey = Survey(config("fcos_r18_small", *overrides), overrides)
    measured, trained = survey.read(Wanted()), survey.training_set(Plan("fcos_r18_small", ""))
    assert (len(measured) == 12) == (has_own_validation and not words)
    files = [Path(measured.file_name(each)).resolve() for each in range(len(measured))]
    assert files == [Path(trained.describe(each)) for each in range(len(trained))]


def test_no_held_out_image_is_decoded_for_a_probe(monkeypatch):
    from framework.data.datasets.build import build_test_set
    from framework.data.images.decoder import Decoder
    from framework.tasks.vocabulary import Vocabulary
    from framework.workbench.plan.survey import Survey

    write_boxes(images=10)
    overrides, decoded, decode = ["DATASETS.ROOT", "data", *TINY], [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda self, file: decoded.append(file.path.name) or decode(self, file))
    survey, plan = Survey(config("fcos_r18_small", *overrides), overrides), Plan("fcos_r18_small", "")
    detection_rules._probe(survey, plan, lambda model: detection_rules.LinearDetector(model.backbone))
    cfg = survey.config(plan)
    validation = build_test_set(cfg, cfg.DATASETS.TEST[0], Vocabulary())
    held_out = {Path(validation.describe(index)).name for index in range(len(validation))}
    assert len(held_out) >= 2
    assert set(decoded) == {f"{number}.jpg" for number in range(10)} - held_out


def test_every_key_has_its_reason_and_a_name_cannot_leave_its_comment():
    @TASKS.register("mine")
    class Mine(Task):
        @staticmethod
        def plan(survey):
            plan = Plan("classify_r18", "Chosen for 'a\nSEED: 5'.")
            plan.set("SOLVER.MAX_ITER", 7, "Seven\u2028LOG_INTERVAL: 3")
            return plan

    write_classes()
    cfg = planned()
    assert (cfg.SEED, cfg.LOG_INTERVAL, cfg.SOLVER.MAX_ITER) == (0, 20, 7)
    lines = Path("plan.yaml").read_text().splitlines()
    assert yaml.safe_load("\n".join(lines)).keys() == {"_BASE_", "SOLVER", "DATASETS"}
    for before, line in itertools.pairwise(lines):
        assert ": " not in line or "#" in line or before.lstrip().startswith("#")


def test_typed_keys_override_and_steer_the_plan():
    write_boxes()
    cfg = planned("SOLVER", "{MAX_ITER: 9}", "SEED", 3, "INPUT.SCALE", 2, "MODEL.NAME", "fcos")
    assert (cfg.SOLVER.MAX_ITER, cfg.SEED, cfg.MODEL.NAME, cfg.INPUT.SCALE) == (9, 3, "fcos", 2)
    assert "rescale" in transforms(cfg)
    assert cfg.MODEL.FCOS_HEAD == config("fcos_r18_small").MODEL.FCOS_HEAD
    assert planned("SOLVER.MAX_EPOCHS", 2).SOLVER.MAX_ITER == 0


def test_a_typed_secret_is_not_written():
    write_boxes()
    planned("CHECKPOINT.KEEP", 2, "DATASETS.TRAIN.0.ARGS.split", "train")
    assert config("plan.yaml").CHECKPOINT.KEEP == 2
    Path("hook.py").write_text(
        "from framework import HOOKS, Hook\n@HOOKS.register('h')\nclass H(Hook):\n def __init__(self, token: str): ..."
    )
    planned("PLUGINS", "hook.py", "HOOKS", "[{NAME: h, ARGS: {token: sesame123}}]")
    assert "sesame123" not in Path("plan.yaml").read_text()


@pytest.mark.parametrize(("linear", "detr", "base"), [(30, 70, "detr_r50"), (70, 75, "faster_rcnn_r18_small")])
def test_detr_is_chosen_only_with_a_clear_lead(monkeypatch, linear, detr, base):
    write_boxes(images=16)
    monkeypatch.setattr(detection_rules, "_probe", lambda survey, plan, adapt=None: linear if adapt else detr)
    assert make_plan(["DATASETS.ROOT", "data"]).base == base


def test_without_the_extra_the_plan_says_what_it_would_add(monkeypatch):
    write_boxes(images=16)
    monkeypatch.setattr(detection_rules, "find_spec", lambda name: None)
    assert planned().MODEL.NAME == "faster_rcnn"
    assert "With the extra `transformers`" in Path("plan.yaml").read_text()


def test_a_failed_download_is_an_error_and_no_other_plan(monkeypatch):
    write_boxes(images=16)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    with pytest.raises(UserError, match=r"timm/resnet18\.a1_in1k"):
        make_plan(["DATASETS.ROOT", "data"])


def test_an_edited_plan_and_a_foreign_file_are_not_replaced(capsys):
    write_boxes()
    planned()
    for text in (Path("plan.yaml").read_text() + "SEED: 4\n", "notes: mine\n"):
        Path("plan.yaml").write_text(text)
        assert main(["plan", "--data", "data"]) == 2
        assert "would be replaced" in capsys.readouterr().err
        assert Path("plan.yaml").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [([], "Give --data"), (["--data", "none"], "does not exist"), (["--data", "data"], "fits no layout")],
)
def test_without_usable_data_nothing_is_planned(capsys, arguments, problem):
    Path("data").mkdir()
    for command in ("plan", "train"):
        assert main([command, *arguments]) == 2
        assert problem in capsys.readouterr().err


def test_a_run_that_has_saved_keeps_its_plan_and_one_that_has_not_follows_the_data(monkeypatch):
    write_boxes()
    with monkeypatch.context() as patch:
        patch.setattr("framework.training.train", lambda cfg: {})
        assert main(["train", "--data", "data", *SHORT]) == 0
    shutil.rmtree("data")
    write_classes()
    assert main(["train", "--data", "data", *SHORT_CLASSIFIER]) == 0
    assert "top1" in results("output/data")
    monkeypatch.setattr("framework.workbench.plan.planning.make_plan", None)
    assert main(["train", "--data", "data", *SHORT_CLASSIFIER, "SOLVER.MAX_ITER", "6"]) == 0
    assert main(["train", "--data", "data", "--eval-only", *SHORT_CLASSIFIER]) == 0


def test_a_folder_of_a_run_that_was_not_planned_is_left_alone(capsys):
    write_classes()
    assert (
        main(["train", "--config", "classify_r18", "--data", "data", *SHORT_CLASSIFIER, "OUTPUT_DIR", "output/data"])
        == 0
    )
    assert main(["train", "--data", "data", *SHORT_CLASSIFIER]) == 2
    assert "--config output/data/config.yaml" in capsys.readouterr().err
    assert not Path("output/data/plan.yaml").exists()


@pytest.mark.slow
def test_a_planned_run_that_is_killed_resumes_bit_for_bit_with_the_same_command():
    write_boxes((900, 1200), side=20, objects=20)
    plugins = [str(REPOSITORY / "tests" / f"{name}_plugin.py") for name in ("toy", "blocks")]
    command = ("--data", "data", *SHORT, "PLUGINS", plugins, "SOLVER.CHECKPOINT_PERIOD", 1, "INPUT.SCALE", 0.5)
    train_net(*command, "OUTPUT_DIR", "whole")
    train_net(*command, *sabotage("kill", 3, marker="killed"), status=-9)
    assert "Planning" not in train_net(*command, *sabotage("kill", 3, marker="killed"))
    torch.testing.assert_close(final_weights("output/data"), final_weights("whole"), rtol=0, atol=0)
    assert results("output/data") == results("whole")


@pytest.mark.slow
def test_several_processes_train_by_one_plan():
    write_classes()
    assert train_net("--data", "data", "--num-procs", 2, *SHORT_CLASSIFIER).count("Planning") == 1
    assert "top1" in results("output/data")


@pytest.mark.slow
@pytest.mark.real_data
def test_the_probes_choose_detr_for_photos_of_animals_under_other_names(real_data):
    from benchmarks.accuracy.fine_tuning import write_renamed_animals

    Path("data").mkdir()
    write_renamed_animals(real_data / "coco", Path("data"))
    assert planned().MODEL.NAME == "hf_detector"
