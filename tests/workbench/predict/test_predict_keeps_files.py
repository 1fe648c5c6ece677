"""What `predict` has to leave alone in its output folder."""

import json
import shutil
from pathlib import Path

import pytest

from framework import train
from framework.cli import main
from tests.videos import write_clip

WEIGHTS = "output/blocks/model_final.pth"


def predict(source, *options):
    return main(["predict", "--weights", WEIGHTS, "--input", source, "--output", "found", "--no-pictures", *options])


def contents(folder="found"):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def as_released():
    """Turns the ledger into that of the release 0da0089."""
    ledger = Path("found/.predicted.json")
    ledger.write_text(json.dumps({"format": 1, "files": json.loads(ledger.read_text())["files"]}))


@pytest.fixture(autouse=True)
def _batches(blocks):
    train(blocks("MODEL.NAME", "colour_finder", "SOLVER.MAX_ITER", 1))
    for batch, numbers in (("monday", "01"), ("tuesday", "23")):
        Path(batch).mkdir()
        for number in numbers:
            shutil.copy(f"blocks/val/{number}.png", batch)


def link_to_the_copy():
    Path("monday/0.png").unlink()
    Path("monday/0.png").symlink_to("../found/images/0.png")


@pytest.mark.parametrize(
    ("change", "second"),
    [
        (lambda: Path("monday/0.png").unlink(), "tuesday"),
        (lambda: shutil.copy("tuesday/2.png", "monday/0.png"), "monday"),  # a camera that counts from 0 again
        (link_to_the_copy, "tuesday"),
        (as_released, "tuesday"),
    ],
)
def test_a_copy_whose_original_is_gone_or_changed_is_never_deleted(change, second, capsys):
    assert predict("monday", "--format", "yolo") == 0
    change()
    before = contents()
    assert predict(second, "--format", "coco") == 2
    assert "images/0.png" in capsys.readouterr().err
    assert contents() == before


def test_frames_are_replaced_only_while_their_video_exists():
    write_clip("a.mp4")
    assert [predict(each, "--format", "yolo") for each in ("a.mp4", "monday", "a.mp4")] == [0, 0, 0]
    Path("a.mp4").unlink()
    assert predict("monday", "--format", "yolo") == 2
    assert Path("found/images/a_000000.jpg").exists()


@pytest.mark.parametrize("change", [lambda: None, as_released])
def test_originals_that_have_moved_to_the_new_input_count(change):
    assert predict("monday", "--format", "yolo") == 0
    change()
    Path("monday").rename("tuesday/earlier")
    assert predict("tuesday", "--format", "yolo") == 0
    assert sorted(contents("found/images").values()) == sorted(contents("tuesday").values())


def test_an_edited_predictions_file_is_not_replaced(capsys):
    assert predict("monday") == predict("tuesday") == 0
    file = Path("found/predictions.json")
    file.write_text(edited := file.read_text().replace('"label": "', '"label": "dark ', 1))
    assert predict("monday") == 2
    assert "has been edited" in capsys.readouterr().err
    assert file.read_text() == edited
    file.unlink()
    assert predict("monday") == 0


def test_a_released_predictions_file_is_kept_beside_the_new_one():
    assert predict("monday") == 0
    Path("found/.predicted.json").unlink()
    earlier = Path("found/predictions.json").read_text()
    assert predict("tuesday") == predict("monday/0.png") == 0
    assert Path("found/predictions.json.bak").read_text() == earlier
