"""Validation never holds what was trained on, and a run knows its images by their content."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from framework import DATASETS, UserError, make_data_loader, train
from framework.annotations import content
from framework.eval_only import evaluate
from framework.resolve import resolve_config
from tests.dataset_files import open_classification, write_image
from tests.digits import on_digits, write_digits
from tests.runs import sabotage

FINAL = ("MODEL.WEIGHTS", "run/model_final.pth")


def sides(root="digits", **options):
    """The files of each side, as paths."""
    datasets = (open_classification(Path(root), split, holdout=0.2, **options) for split in ("train", "val"))
    return [[Path(each.file_name(position)) for position in range(len(each))] for each in datasets]


def held_content(root="digits", **options):
    return {file.read_bytes() for file in sides(root, **options)[1]}


def trained_content(cfg):
    dataset = make_data_loader(resolve_config(cfg)).dataset
    return {Path(dataset.describe(index)).read_bytes() for index in range(len(dataset))}


def rename_all(root):
    for number, file in enumerate(sorted(Path(root).rglob("*.png"), reverse=True)):
        file.rename(file.with_name(f"renamed_{number}.png"))


def scored_images(folder):
    return int(np.sum(json.loads(Path(folder, "confusion_matrix.json").read_text())["counts"]))


def test_renaming_moving_and_adding_images_move_none_across():
    write_digits(count=100)
    before, all_before = held_content(), {file.read_bytes() for file in Path("digits").rglob("*.png")}
    assert len(before) == pytest.approx(60, abs=21)  # three deviations
    assert before != held_content(seed=1)
    rename_all("digits")
    os.rename("digits", "moved")
    write_digits("moved", "abcd", seed=1)
    assert held_content("moved") & all_before == before


def test_the_runs_seed_does_not_pick_it():
    write_digits()
    assert trained_content(on_digits("SEED", 1)) == trained_content(on_digits())
    assert trained_content(on_digits("DATASETS.HOLDOUT_SEED", 1)) != trained_content(on_digits())


@pytest.mark.parametrize("seed", range(5))
def test_every_class_is_trained_on_and_every_one_with_two_images_is_validated(seed):
    for name, count in zip("abcdefg", (1, 1, 1, 2, 2, 3, 9), strict=True):
        write_digits(classes=name, count=count)
    kept, held = ({file.parent.name for file in side} for side in sides(seed=seed))
    assert (kept, held) == (set("abcdefg"), set("defg"))


def test_the_score_is_the_same_after_renaming_through_a_link_and_after_tuning_at_a_rate_of_0():
    write_digits()
    write_digits(classes="d", count=2)
    trained = pytest.approx(train(on_digits()), abs=1e-6)
    rename_all("digits")
    Path("link").symlink_to("digits")
    assert evaluate(on_digits(*FINAL, "DATASETS.ROOT", "link", "OUTPUT_DIR", "scores")) == trained
    other = ("SEED", 5, "DATASETS.HOLDOUT_SEED", 5, "SOLVER.BASE_LR", 0)
    assert train(on_digits(*FINAL, *other, "OUTPUT_DIR", "tuned")) == trained


def test_a_small_classs_exceptions_stay_with_the_weights_when_it_grows():
    for name in "abcdefg":
        write_digits(classes=name, count=1 + (name < "d"), seed=ord(name))
    at_first, everything = trained_content(on_digits()), {each.read_bytes() for each in Path("digits").rglob("*.png")}
    train(on_digits())
    write_digits(classes="abcdefg", seed=1)
    assert trained_content(on_digits("OUTPUT_DIR", "afresh")) & everything != at_first
    assert trained_content(on_digits(*FINAL, "OUTPUT_DIR", "tuned")) & everything == at_first


def test_weights_that_were_trained_on_every_image_get_no_holdout_of_them():
    write_digits()
    train(on_digits("DATASETS.TEST", []))
    for score in (evaluate, train):
        with pytest.raises(UserError, match="the weights have been trained on its images"):
            score(on_digits(*FINAL, "OUTPUT_DIR", score.__name__))


def test_data_that_the_weights_have_not_seen_is_scored_whole_whatever_its_name():
    write_digits()
    train(on_digits())
    shutil.rmtree("digits")
    write_digits(seed=1)
    evaluate(on_digits())
    assert scored_images("run/eval") == 60


def test_with_each_file_present_twice_no_held_out_image_is_a_training_image():
    write_digits()
    for file in list(Path("digits").rglob("*.png")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    kept, held = (Counter(file.read_bytes() for file in side) for side in sides())
    assert (set(kept.values()), set(held.values())) == ({2}, {2})


def test_a_run_whose_second_dataset_repeats_held_out_images_resumes():
    write_digits()
    shutil.copytree("digits", "extra")
    main, extra = ({"NAME": "classification", "ARGS": {"root": root}} for root in ("digits", "extra"))
    datasets = {"ROOT": "", "TRAIN": [main, extra], "TEST": [main | {"ARGS": {"root": "digits", "split": "val"}}]}
    train(on_digits("DATASETS", datasets))
    assert train(on_digits("DATASETS", datasets, "SOLVER.MAX_ITER", 8))


def test_roboflows_copies_of_a_photo_stay_on_one_side():
    for number in range(120):
        write_image(f"digits/{'ab'[number % 2]}/IMG_{number % 40}_jpg.rf.{number:032x}.png")
    kept, held = ({file.name.partition(".")[0] for file in side} for side in sides())
    assert (kept & held, len(kept | held)) == (set(), 40)


def test_bitmaps_that_start_alike_are_no_copies():
    write_digits(count=40)
    Path("digits/d").mkdir()
    for number in range(10):
        pixels = np.zeros((80, 80, 3), np.uint8)
        pixels[0, number] = 255  # a BMP's last row
        Image.fromarray(pixels).save(f"digits/d/{number}.bmp")
    assert 0 < sum(file.parent.name == "d" for file in sides()[1]) < 10


@pytest.mark.parametrize("steps", [6, 12], ids=["finished", "resumed"])
@pytest.mark.parametrize("dataset", ["classification", "own_folders"])
def test_one_image_with_other_pixels_is_other_data_and_a_copy_is_not(steps, dataset):
    DATASETS.register("own_folders")(lambda root: ImageFolder(root))
    write_digits()
    settings = ("DATASETS", {"TRAIN": dataset, "TEST": []})
    train(on_digits(*settings))
    shutil.copytree("digits", "copied")
    before = os.stat(file := "digits/a/0_3.png")
    Image.open(file).rotate(90).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="holds a run on other data"):
        train(on_digits(*settings, "SOLVER.MAX_ITER", steps))
    train(on_digits(*settings, "SOLVER.MAX_ITER", steps, "DATASETS.ROOT", "copied"))


def test_a_later_start_reads_only_the_images_that_have_changed(monkeypatch):
    monkeypatch.setattr("framework.annotations.folder.clock_tick_ns", lambda time: 0)
    write_digits()
    settings = sabotage("raise", step=5, marker="failed")
    with pytest.raises(ZeroDivisionError):
        train(on_digits(*settings))
    read, read_one = [], content._read
    monkeypatch.setattr(content, "_read", lambda path: read.append(Path(path).name) or read_one(path))
    os.utime("digits/b/0_7.png", (1, 1))
    train(on_digits(*settings))
    assert read == ["0_7.png"]
