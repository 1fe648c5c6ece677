"""Writes the video with the predictions drawn on it, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from framework.io.files import PICTURE_MARK, atomic_write, has_mark

_TICK = Fraction(1, 90_000)  # of a second
_BT709 = 1  # FFmpeg's number for the colours that players assume of HD video


def is_own_video(path: Path) -> bool:
    return has_mark(path, rb"(?s)\xa9cmt.{4}data.{8}" + PICTURE_MARK.encode())


class VideoWriter:
    """Encodes pictures as H.264, at the size of the first."""

    def __init__(self, container: Any, rate: Fraction) -> None:
        self._container, self._last = container, -1
        self._size: tuple[int, int] | None = None
        # Each of x264's threads and frames of look-ahead holds a frame.
        self._stream = container.add_stream("libx264", rate, {"crf": "20", "preset": "veryfast", "threads": "2"})
        self._stream.time_base = self._stream.codec_context.time_base = _TICK
        self._stream.pix_fmt, self._stream.codec_context.colorspace = "yuv420p", _BT709

    def write(self, picture: Image.Image, seconds: float) -> None:
        import av

        if self._size is None:  # H.264's usual form needs even sides
            self._stream.width, self._stream.height = (side + side % 2 for side in picture.size)
            self._size = picture.size
        if picture.size != self._size:
            picture = ImageOps.pad(picture, self._size)
        frame = av.VideoFrame.from_image(picture)
        frame = frame.reformat(self._stream.width, self._stream.height, "yuv420p", dst_colorspace="ITU709")
        self._last = max(round(seconds / _TICK), self._last + 1)
        frame.pts, frame.time_base = self._last, _TICK
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        self._container.mux(self._stream.encode())


@contextmanager
def write_video(path: Path, rate: Fraction) -> Iterator[VideoWriter]:
    """Yields a writer of an MP4 file, which appears at `path` once the block has ended."""
    import av

    with atomic_write(path) as partial, partial.open("wb") as file, av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = PICTURE_MARK
        writer = VideoWriter(container, rate)
        yield writer
        writer.flush()
