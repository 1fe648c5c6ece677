import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from framework import Predictor, train
from framework.cli import main
from tests.videos import TIMES, read_frames, write_clip

WEIGHTS = "output/blocks/model_final.pth"


def predict(source, *options, status=0):
    assert main(["predict", "--weights", WEIGHTS, "--input", source, "--output", "found", *options]) == status
    return json.loads(Path("found/predictions.json").read_text())


@pytest.fixture(autouse=True)
def _weights(blocks):
    train(blocks("MODEL.NAME", "colour_finder", "SOLVER.MAX_ITER", 1))


def test_a_videos_detections_are_those_of_its_frames_and_are_drawn_at_the_same_times():
    write_clip("my clip.MKV")
    found, images = predict("my clip.MKV", "--batch-size", "4"), [image for _, image in read_frames("my clip.MKV")]
    assert [(each["file"], each["frame"]) for each in found] == [("my clip.MKV", n) for n in range(len(TIMES))]
    assert [each["predictions"] for each in found] == Predictor(WEIGHTS)(images)
    assert [each["predictions"][0]["box"][0] for each in found] == pytest.approx(8 * np.arange(len(TIMES)), abs=2)

    times, pictures = zip(*read_frames("found/pictures/my clip.mp4"), strict=True)
    assert list(times) == [each["seconds"] for each in found] == pytest.approx(np.divide(TIMES, 10))
    x1, _, x2, y2 = np.multiply(found[-1]["predictions"][0]["box"], pictures[-1].width / 150)
    assert sum(pictures[-1].getpixel(((x1 + x2) / 2, y2 - 1))) > 350  # the outline, which is lighter than the block
    assert predict("my clip.MKV") == found  # over its own output


def test_a_phones_rotation_is_applied():
    write_clip("upright.mp4", rotation=-90)  # as a phone records in portrait: players turn it clockwise
    turned = read_frames("upright.mp4")[0][1].transpose(Image.Transpose.ROTATE_270)
    assert predict("upright.mp4")[0]["predictions"] == Predictor(WEIGHTS)(turned)


@pytest.mark.parametrize(("file", "options"), [("cut.mp4", {"movflags": "faststart"}), ("cut.mkv", {})])
def test_a_video_that_is_cut_short_keeps_its_frames_and_exits_2(capsys, file, options):
    write_clip(file, **options)
    Path(file).write_bytes(Path(file).read_bytes()[:-400])
    assert 0 < len(predict(file, status=2)) == len(read_frames("found/pictures/cut.mp4")) < len(TIMES)
    assert f"{file} is" in capsys.readouterr().err


def test_what_is_no_video_and_a_users_file_in_the_way_are_refused(capsys):
    write_clip("a.mp4")
    Path("text.mp4").write_text("no video")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    Path("found/pictures").mkdir(parents=True)
    write_clip("found/pictures/a.mp4")
    for source, message in (("text.mp4", "cannot be read as a video"), ("list.mp4", "list.mp4"), ("a.mp4", "replaced")):
        assert main(["predict", "--weights", WEIGHTS, "--input", source, "--output", "found"]) == 2
        assert message in capsys.readouterr().err
    assert [file.name for file in Path("found").rglob("*.*")] == ["a.mp4"]


def test_a_videos_frames_become_a_dataset():
    write_clip("a.mp4")
    predict("a.mp4", "--format", "yolo", "--no-pictures")
    assert len(list(Path("found/images").glob("a_*.jpg"))) == len(list(Path("found/labels").iterdir())) == len(TIMES)
    assert main(["check-data", "--data", "found"]) == 0
