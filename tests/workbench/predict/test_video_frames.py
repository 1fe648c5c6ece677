"""Compares a video's frames with those that the ffmpeg program gives."""

import subprocess
from pathlib import Path

import av
import numpy as np
import pytest

from framework.workbench.predict.video import read_video

pytestmark = pytest.mark.ffmpeg

PATTERN = "-f lavfi -i testsrc2=size=160x96:rate=25:duration="


def ffmpeg(arguments):
    return subprocess.run(["ffmpeg", "-v", "error", *arguments.split()], check=True, stdout=subprocess.PIPE).stdout


def read(file):
    with read_video(Path(file)) as video:
        return list(video), video.error


def assert_as_ffmpeg_shows(file, size):
    frames, error = read(file)
    assert error is None
    assert frames[0].image.size == size
    raw = ffmpeg(f"-i {file} -vf scale=iw*sar:ih -vsync passthrough -f rawvideo -pix_fmt rgb24 -")
    expected = np.frombuffer(raw, np.uint8).reshape(-1, *size[::-1], 3).astype(int)
    assert len(frames) == len(expected)
    assert np.abs(np.array([each.image for each in frames]) - expected).mean() < 4  # versions interpolate differently
    return frames


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_orientation(degrees, is_mirrored):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=32, pix_fmt="yuv420p")
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:16, :24] = 255
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    assert_as_ffmpeg_shows("a.mp4", (32, 64) if degrees % 180 else (64, 32))


@pytest.mark.parametrize(
    ("options", "file", "width"),
    [
        ("-vf setsar=2", "a.mp4", 320),
        ("-aspect 4:3", "a.mkv", 128),
        ("-vf scale=out_color_matrix=bt709 -colorspace bt709", "a.mp4", 160),
        ("-vf scale=out_range=full -color_range pc -c:v libvpx-vp9 -cpu-used 8", "a.webm", 160),
        ("-c:v libx264 -bf 3 -b_strategy 0", "a.avi", 160),
        ("-c:v mpeg4 -bf 2", "a.avi", 160),
        ("", "a.h264", 160),
        ("", "a.mjpeg", 160),
        ("", "a.asf", 160),
    ],
)
def test_shape_colours_and_times(options, file, width):
    ffmpeg(f"{PATTERN}0.6 {options} {file}")
    frames = assert_as_ffmpeg_shows(file, (width, 96))
    assert [each.seconds for each in frames] == pytest.approx(np.arange(15) / 25)


@pytest.mark.parametrize("is_zeroed", [False, True])
@pytest.mark.parametrize("file", ["a.ts", "a.mkv", "a.avi"])
def test_a_hole_is_an_error_and_the_frames_after_it_are_read(file, is_zeroed):
    ffmpeg(f"{PATTERN}4 -c:v libx264 -preset ultrafast -g 10 -crf 1 {file}")
    whole, content = read(file)[0], Path(file).read_bytes()
    start, end = (len(content) * quarters // 4 // 188 * 188 for quarters in (1, 3))
    assert end - start > 2**16  # where FFmpeg stops looking for the next packet of a .ts
    Path(file).write_bytes(content[:start] + bytes((end - start) * is_zeroed) + content[end:])
    frames, error = read(file)
    assert file in str(error)
    assert 35 < len(frames) < 60
    assert frames[-1].image == whole[-1].image


def test_an_avi_that_was_written_to_a_pipe_is_whole():
    Path("a.avi").write_bytes(ffmpeg(f"{PATTERN}0.6 -f avi -"))
    assert_as_ffmpeg_shows("a.avi", (160, 96))


def test_times_go_on_where_two_recordings_were_joined():
    ffmpeg(f"{PATTERN}1 -c:v libx264 a.ts")
    Path("a.ts").write_bytes(2 * Path("a.ts").read_bytes())
    assert [each.seconds for each in read("a.ts")[0]] == pytest.approx(np.arange(50) / 25)


def test_a_second_video_stream_and_hdr_are_named(caplog):
    ffmpeg(f"{PATTERN}0.1 -map 0 -map 0 -color_trc arib-std-b67 a.mkv")
    read("a.mkv")
    assert "has 2 video streams" in caplog.text
    assert "is HDR" in caplog.text
