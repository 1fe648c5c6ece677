"""A validation split that has the training images counts as none."""

import json
import shutil
from pathlib import Path

import pytest

from framework import train
from framework.eval_only import evaluate
from tests.dataset_files import open_detection, write, write_coco, write_image
from tests.digits import command, on_digits, write_digits

IMAGES = [(f"i{number}", 24, 20, [("cat", 2, 2, 12, 12)]) for number in range(30)]


def write_yolo(validation):
    for name, *_ in IMAGES:
        write_image(f"d/images/{name}.png")
        write(f"d/labels/{name}.txt", "0 0.5 0.5 0.4 0.4\n")
    write("d/all.txt", "".join(f"./images/{name}.png\n" for name, *_ in reversed(IMAGES)))
    write("d/data.yaml", f"names: [cat]\ntrain: images\nval: {validation}\n")


def write_two_coco_files():
    for split in ("train", "val"):
        write_coco(f"d/annotations/{split}.json", "d/images", IMAGES, ["cat"])


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: write_yolo("images"), "d"),
        (lambda: write_yolo("./images/"), "d/data.yaml"),
        (lambda: write_yolo("all.txt"), "d"),
        (write_two_coco_files, "d"),
    ],
)
def test_it_is_held_out_as_usual(make, path, capsys):
    make()
    datasets = (open_detection(Path(path), split, holdout=0.2) for split in ("train", "val"))
    kept, held = ({each.file_name(position) for position in range(len(each))} for each in datasets)
    assert (kept & held, len(kept | held)) == (set(), 30)
    assert 0 < len(held) < 15
    capsys.readouterr()
    assert command("check-data", "--data", path) == 0
    assert f"{len(held)} of its 30 training images are held out" in " ".join(capsys.readouterr().out.split())


def test_a_validation_split_with_one_image_of_its_own_is_the_users():
    write_digits("digits/train")
    shutil.copytree("digits/train", "digits/val")
    write_digits("digits/val", "a", count=1, seed=1)
    train(on_digits())
    assert "60 of the 61 validation images are identical" in Path("run/log.txt").read_text()


def test_a_copied_folder_is_scored_on_its_held_out_part_by_the_run_and_by_its_weights():
    write_digits("digits/train")
    shutil.copytree("digits/train", "digits/val")
    assert train(on_digits()) == pytest.approx(evaluate(on_digits()))
    for folder in ("run", "run/eval"):
        assert 0 < sum(map(sum, json.loads(Path(folder, "confusion_matrix.json").read_text())["counts"])) < 25
    assert "`val` has the same images as the training split" in Path("run/log.txt").read_text()
