"""Training from class folders: hold-out, damaged images, augmentation and per-class results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from framework import STEPS, TRANSFORMS, UserError, build_model, make_data_loader, train
from framework.classification.accuracy import Accuracy
from framework.eval_only import evaluate
from tests.dataset_files import boxes_in, labels_in, write, write_class_folders, write_coco, write_image
from tests.runs import TOY, config, final_weights, results
from tests.small_files import write_mnist

SIZES = {"ant": 20, "bee": 10, "cat": 5, "elk": 1}
MANY = {f"{label}{number}": label for label, count in SIZES.items() for number in range(count)}
SMALL = ("MODEL.NAME", "toy_net", "INPUT.SIZE", 8, "DATALOADER.NUM_WORKERS", 0, "SOLVER.BACKBONE_MULTIPLIER", 1)


def recipe(*overrides, name="classify_r18"):
    return config(name, *SMALL, "DATASETS.ROOT", "d", "SOLVER.MAX_ITER", 3, "OUTPUT_DIR", "output/toy", *overrides)


def log():
    return Path("output/toy/log.txt").read_text()


def test_at_least_one_image_is_held_out_and_it_has_objects():
    write_coco("d/a.json", "d", [(str(n), 20, 20, [("no", 2, 2, 9, 9)] * (n < 2)) for n in range(6)])
    ((_, _, objects),) = boxes_in(split="val", holdout=0.01).values()
    assert objects


def test_a_run_says_what_it_holds_out_and_leaves_a_test_split_alone():
    write_class_folders("d/train", MANY)
    write_class_folders("d/test", {"x": "ant"})
    trained = train(recipe("SEED", 3))
    held = len(labels_in(split="val", holdout=0.2))
    assert f"{held} of its 36 training images are held out" in log()
    assert f"{36 - held} images of 4 classes" in log()
    assert evaluate(recipe()) == trained
    assert len(make_data_loader(recipe("DATASETS.TEST", [])).dataset) == 36
    assert len(make_data_loader(recipe("DATASETS.TEST.0.ARGS.split", "test")).dataset) == 36


def test_validation_takes_trainings_classes_and_an_image_on_both_sides_is_named():
    write_class_folders("d/train", MANY)
    write_class_folders("d/valid", {"x": "bee", "y": "elk"})
    shutil.copy("d/train/bee/bee3.png", "d/valid/bee/renamed.png")
    train(recipe())
    matrix = json.loads(Path("output/toy/confusion_matrix.json").read_text())
    assert (matrix["classes"], np.sum(matrix["counts"], 1).tolist()) == (list(SIZES), [0, 2, 0, 1])
    assert (results()["top5"], results()["top1-ant"]) == (None, None)
    assert (
        "1 of the 3 validation images are identical to training images, so the results will be too good: bee/ren"
        in log()
    )
    write_image("d/valid/fox/z.png")
    with pytest.raises(UserError, match="training does not declare: 'fox'"):
        train(recipe("OUTPUT_DIR", "other"))


def cut_short(file):
    write(file, Path(file).read_bytes()[:45])


def test_a_damaged_training_image_is_named_and_replaced_alike_with_any_workers():
    write_class_folders("d/train", MANY)
    write_class_folders("d/val", {"x": "bee"})
    cut_short("d/train/ant/ant1.png")
    write("d/train/bee/bee1.png", "<html>Not found</html>")
    train(recipe())
    train(recipe("DATALOADER.NUM_WORKERS", 2, "OUTPUT_DIR", "workers"))
    torch.testing.assert_close(final_weights(), final_weights("workers"), rtol=0, atol=0)
    for text in (log(), Path("workers/log.txt").read_text()):
        assert [text.count(f"{name}.png is damaged") for name in ("ant1", "bee1")] == [1, 1]


def test_too_many_damaged_images_stop_the_run():
    write_class_folders("d", MANY)
    for number in range(6):
        cut_short(f"d/ant/ant{number}.png")
    with pytest.raises(UserError, match="6 of the 36 training images are damaged, and the limit is 5"):
        train(recipe("DATASETS.TEST", []))


@pytest.mark.parametrize("damage", [cut_short, lambda file: write(file, "")])
def test_a_damaged_validation_image_stops_the_run(damage):
    write_class_folders("d/train", MANY)
    write_class_folders("d/val", {"x": "bee"})
    damage("d/val/bee/x.png")
    with pytest.raises(UserError, match=r"x\.png"):
        train(recipe())


def test_data_in_another_layout_replaces_the_recipes_dataset():
    write_class_folders("d", MANY)
    assert "top1-elk" in train(recipe(name="coco_r18"))
    write_mnist(Path("digits"))
    assert "top1-9" in train(recipe("DATASETS.ROOT", "digits", "OUTPUT_DIR", "other"))


def test_per_class_accuracy_and_the_matrix_are_those_counted_by_hand(tmp_path):
    accuracy = Accuracy(["a", "loss", "c"], tmp_path)
    accuracy.process(torch.eye(3)[[0, 0, 1]], torch.tensor([0, 0, 0]))
    accuracy.process(torch.eye(3)[[2, 1]], torch.tensor([1, 1]))
    found = accuracy.compute()
    names = ("top1", "top1-a", "top1-loss", "top1-c", "mean_class_top1")
    assert [found[name] for name in names] == pytest.approx([60, 200 / 3, 50, None, 175 / 3])
    assert json.loads(Path("confusion_matrix.json").read_text())["counts"] == [[2, 1, 0], [0, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("name", ["mixup", "cutmix", "mixup_or_cutmix"])
def test_a_mixed_image_has_as_much_of_each_class_as_its_target_says(name):
    labels, seen = torch.tensor([0, 1, 2]), []
    images = torch.eye(3).view(3, 3, 1, 1).repeat(1, 1, 16, 16)  # a channel for each class
    for seed in range(8):
        torch.manual_seed(seed)
        STEPS.entries()[name].target(lambda *batch: seen.append(batch), (images, labels), num_classes=3)
    for mixed, shares in seen:
        torch.testing.assert_close(mixed.mean((2, 3)), shares)
    assert any(0.05 < shares[0, 0] < 0.95 for _, shares in seen)


def test_label_smoothing_follows_its_formula():
    cfg = config(TOY, "MODEL", {"NAME": "classifier", "ARGS": {"label_smoothing": 0.3}})
    model, images = build_model(cfg), torch.randn(2, 3, 32, 32)
    logs = model(images).log_softmax(1)
    expected = -(0.7 * logs[[0, 1], [2, 0]] + 0.3 * logs.mean(1)).mean()
    torch.testing.assert_close(model(images, torch.tensor([2, 0]))["loss_cls"], expected)


def test_center_crop_takes_the_middle_without_stretching_it():
    image = torch.zeros(3, 20, 60, dtype=torch.uint8)
    image[:, 5:15, 25:35] = 255
    cropped, label = TRANSFORMS.entries()["center_crop"].target((tv_tensors.Image(image), 7), [4], fraction=0.5)
    assert (cropped.shape, int(cropped.min()), label) == ((3, 4, 4), 255, 7)


def test_each_option_changes_what_is_learnt_and_repeats_exactly():
    write_class_folders("d", MANY)
    options = [
        (),
        ("INPUT.TRAIN_TRANSFORMS", "[random_resized_crop, flip, rand_augment]"),
        ("INPUT.TRAIN_TRANSFORMS", "[random_resized_crop, flip, random_erasing]"),
        ("SOLVER.STEP", "mixup"),
        ("SOLVER.STEP", "cutmix"),
    ]
    learnt = set()
    for number, option in enumerate(options * 2):
        train(recipe(*option, "OUTPUT_DIR", number))
        learnt.add(final_weights(str(number))["head.weight"].numpy().tobytes())
    assert len(learnt) == len(options)


def test_an_augmentation_that_would_leave_boxes_behind_is_refused(blocks):
    with pytest.raises(UserError, match="rand_augment is for a classifier"):
        train(blocks("INPUT.TRAIN_TRANSFORMS", "rand_augment"))
