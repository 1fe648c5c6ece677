"""Measures the peak memory of `predict` on a video, and on one with ten times the frames."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import av
from PIL import Image

from benchmarks.runs import REPOSITORY, write_record

WIDTH, HEIGHT = 1280, 720


def write_pan(photo: Path, file: Path, frames: int) -> None:
    """Writes a video that pans across the photo."""
    wide = Image.open(photo).convert("RGB").resize((2 * WIDTH, 2 * HEIGHT))
    with av.open(str(file), "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for number in range(frames):
            left = 8 * number % WIDTH
            frame = av.VideoFrame.from_image(wide.crop((left, HEIGHT // 2, left + WIDTH, HEIGHT // 2 + HEIGHT)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def peak_megabytes(*arguments: object) -> int:
    process = subprocess.Popen([sys.executable, REPOSITORY / "tools" / "predict.py", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("predict failed.")
    return round(usage.ru_maxrss * 1024 / 1e6)  # Linux counts in KiB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, required=True)
    parser.add_argument("--weights", default="hf://facebook/detr-resnet-50")
    parser.add_argument("--size", type=int, default=128, help="the short side that the model sees")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("output/video.json"))
    args = parser.parse_args()

    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for frames in (args.frames, 10 * args.frames):
            write_pan(args.photo, file := Path(folder, "pan.mp4"), frames)
            options = ("--weights", args.weights, "--size", args.size, "--output", Path(folder, "found"))
            peaks[frames] = peak_megabytes("--input", file, *options)
    write_record(args.output, {"weights": args.weights, "size": args.size, "peak_megabytes_by_frames": peaks})
    return 0 if max(peaks.values()) <= 1.05 * min(peaks.values()) else 1
