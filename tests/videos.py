"""Writes and reads small videos."""

from fractions import Fraction

import av
import numpy as np

TIMES = [0, 1, 2, 3, 4, 6, 9, 10, 11, 12, 20]  # in tenths of a second, as unevenly as a phone films


def write_clip(file, rotation=0, **options):
    """A red block that moves to the right."""
    with av.open(file, "w", container_options=options) as container:
        stream = container.add_stream("libx264", 10, {"g": "1"}, width=150, height=90, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for number, time in enumerate(TIMES):
            pixels = np.zeros((90, 150, 3), dtype=np.uint8)
            pixels[10:50, 8 * number : 8 * number + 30, 0] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_frames(file):
    with av.open(file) as container:
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]
