import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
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


def during_batch(monkeypatch, number, action):
    real, calls = Predictor._predict_batch, itertools.count(1)

    def predict_batch(self, samples):
        if next(calls) == number:
            action()
        return real(self, samples)

    monkeypatch.setattr(Predictor, "_predict_batch", predict_batch)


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


def test_a_folders_videos_and_images_are_all_predicted_or_named(capsys):
    Path("in/deep").mkdir(parents=True)
    clips = ["a.mkv", "a.mp4", "deep/a.asf", "deep/b.h264", "deep/c.nut", "deep/d.bin"]
    for name in clips:
        write_clip(Path("in", name).with_suffix(".ts") if name.endswith("bin") else f"in/{name}")
    Path("in/deep/d.ts").rename("in/deep/d.bin")
    Path("in/broken.mov").write_text("no video")
    Path("in/notes.txt").write_text("FFmpeg would play this as ANSI art.\n" * 50)
    pages = [Image.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    pages[0].save("in/pages.tif", save_all=True, append_images=pages[1:])

    found = predict("in", "--format", "yolo", status=2)
    assert [each["file"] for each in found] == ["pages.tif", *np.repeat(clips, len(TIMES))]
    drawn = [len(read_frames(file)) for file in Path("found/pictures").rglob("*.mp4")]
    assert drawn == [len(TIMES)] * len(clips)
    assert len(list(Path("found/labels").rglob("*.txt"))) == len(found)
    out, err = capsys.readouterr()
    assert "left out: notes.txt" in out
    assert "only the first is predicted: pages.tif" in out
    assert "broken.mov cannot be read as a video" in err
    assert len(predict("in/deep/d.bin")) == len(TIMES)


def test_drawn_videos_inside_the_input_are_not_predicted_again():
    Path("found").mkdir()
    write_clip("found/a.mp4")
    assert predict("found") == predict("found")


def test_without_pyav_a_folders_images_are_predicted_and_its_videos_named(monkeypatch, capsys):
    monkeypatch.setattr("framework.workbench.predict.video.find_spec", lambda name: None)
    write_clip("blocks/val/a.mp4")
    assert "a.mp4" not in [each["file"] for each in predict("blocks/val")]
    assert "left out: a.mp4. Video needs PyAV" in capsys.readouterr().out
    predict("blocks/val/a.mp4", status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_video_keeps_the_frames_so_far(monkeypatch, number):
    write_clip("a.mp4")
    during_batch(monkeypatch, 3, lambda: os.kill(os.getpid(), number))
    found = predict("a.mp4", "--batch-size", "2", "--format", "yolo", status=128 + number)
    assert [each["frame"] for each in found] == list(range(6))
    assert len(read_frames("found/pictures/a.mp4")) == len(list(Path("found/labels").iterdir())) == 6


def test_an_interrupted_command_loses_nothing_of_an_earlier_one(monkeypatch):
    write_clip("a.mp4")
    whole = predict("a.mp4", "--format", "yolo")
    for _ in range(2):
        during_batch(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGINT))
        assert len(predict("a.mp4", "--batch-size", "2", "--format", "yolo", status=130)) == 2
    assert json.loads(Path("found/predictions.json.bak").read_text()) == whole
    assert len(read_frames("found/pictures/a.mp4.bak")) == len(list(Path("found/labels").iterdir())) == len(TIMES)


def test_interrupted_images_keep_those_so_far(monkeypatch):
    during_batch(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGINT))
    assert len(predict("blocks/train", "--batch-size", "1", status=130)) == 4


def test_a_second_command_on_one_output_folder_is_refused(monkeypatch, capsys):
    write_clip("a.mp4")
    second, statuses = ["predict", "--weights", WEIGHTS, "--input", "blocks/val", "--output", "found"], []
    with ThreadPoolExecutor() as pool:
        during_batch(monkeypatch, 1, lambda: statuses.append(pool.submit(main, second).result()))
        assert {each["file"] for each in predict("a.mp4")} == {"a.mp4"}
    assert statuses == [2]
    assert f"in use by another predict command: process {os.getpid()}" in capsys.readouterr().err
    assert main(second) == 0
