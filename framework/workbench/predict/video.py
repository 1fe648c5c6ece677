"""Reads and writes video a frame at a time, through PyAV."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from framework.errors import UserError
from framework.io.files import PICTURE_MARK, atomic_write, has_mark

_SUFFIX = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m2ts|m?ts|wmv|flv|ogv|3gp)", re.IGNORECASE)
_TICK = Fraction(1, 90_000)  # of a second, in the video that is written
_USUAL_RATE = 25
_SLACK_SECONDS = 0.5  # by which a whole file may end before its stated length
_BT709 = 1  # FFmpeg's number for the colours that players assume of HD video


def is_video(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix)) and not path.is_dir()


def is_own_video(path: Path) -> bool:
    return has_mark(path, rb"(?s)\xa9cmt.{4}data.{8}" + PICTURE_MARK.encode())


def require_pyav() -> None:
    if find_spec("av") is None:
        raise UserError("Video needs PyAV: pip install 'visionrig[video]'")


@dataclass(frozen=True)
class Frame:
    """An RGB frame, turned as a player shows it. `seconds` counts from the first."""

    image: Image.Image
    number: int
    seconds: float


class VideoReader:
    """Decodes a file's main video stream.

    Attributes:
        length: the number of frames, as far as the file tells it, or 0.
        rate: its usual frames a second.
        error: why the frames ended early, once they have.
    """

    def __init__(self, container: Any, path: Path) -> None:
        self._container, self._path = container, path
        self._stream = stream = container.streams.best("video")
        if stream is None:
            raise UserError(f"{path} has no video stream.")
        self.rate = stream.guessed_rate or Fraction(_USUAL_RATE)
        self.length = stream.frames or round((container.duration or 0) / 1e6 * self.rate)
        self.error: UserError | None = None

    def __iter__(self) -> Iterator[Frame]:
        import av

        count, start, seconds, end = 0, None, -1 / float(self.rate), 0.0
        try:
            for packet in self._container.demux():  # the sound too, which may outlast the picture
                if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
                for frame in packet.decode() if packet.stream.index == self._stream.index else ():
                    start = frame.time if start is None else start
                    seconds = seconds + 1 / float(self.rate) if frame.time is None else frame.time - (start or 0)
                    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                    yield Frame(image.rotate(frame.rotation, expand=True) if frame.rotation else image, count, seconds)
                    count += 1
        except av.FFmpegError as error:
            self.error = UserError(f"{self._path} is damaged after {count:,} frames: {error.strerror}.")
            return
        stated = (self._container.duration or 0) / 1e6
        if not count or end < stated - max(_SLACK_SECONDS, 2 / float(self.rate)):
            self.error = UserError(f"{self._path} is cut short, after {count:,} frames: {end:.1f} of {stated:.1f} s.")


@contextmanager
def read_video(path: Path) -> Iterator[VideoReader]:
    """Opens a video. It reads this one file, so a playlist under a video's name cannot lead to others."""
    import av

    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            container = av.open(file, container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"{path} cannot be read as a video: {error.strerror}.") from None
        yield VideoReader(stack.enter_context(container), path)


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
