"""Reads a video a frame at a time, as a player shows it, through PyAV."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, ImageOps

from framework.errors import UserError
from framework.runtime.log import logger

NEEDS_PYAV = "Video needs PyAV: pip install 'visionrig[video]'"

_SUFFIX = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|mjpe?g|m2ts|m?ts|wmv|asf|flv|ogv|3gp|h26[45])", re.IGNORECASE)
_NOT_VIDEO = re.compile(r"tty|x?bin|adf|idf|image2|\w+_pipe")  # FFmpeg's formats for text and for single images
_STREAMED = ("mpegts", "mpeg", "flv")  # its formats from which a part can be lost with no trace but a pause
_PHOTO_BRANDS = re.compile(r"mif1|heic|heix")  # of HEIF, which holds a photo's tiles as video streams
_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG
_USUAL_RATE = 25
_SLACK_SECONDS = 0.5  # by which a whole file may end before its stated length
_MOST_DELAY = 32  # in frames, from a packet to its frame
_UNKNOWN_AVI_LENGTH = 2**30  # what FFmpeg states in a file that it cannot go back in
_MOST_STRETCH = 10  # a pixel's width to its height, or the reverse
_BLOCK_GAP = 1024  # the most bytes between blocks of Matroska, whose reader skips damage with no error


def has_pyav() -> bool:
    return find_spec("av") is not None


def has_video_suffix(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix))


def holds_video(path: Path) -> bool:
    """Tells whether FFmpeg finds a video in a file, whatever its suffix."""
    with suppress(UserError):
        if has_pyav():
            with read_video(path):
                return True
    return False


@dataclass(frozen=True)
class Frame:
    """An RGB frame, with square pixels and turned as a player shows it. `seconds` counts from the first."""

    image: Image.Image
    number: int
    seconds: float


class VideoReader:
    """Decodes a file's main video stream. Like a player, it goes on after a damaged part.

    Attributes:
        length: the number of frames, as far as the file tells it, or 0.
        rate: its usual frames a second.
        error: why frames are missing or spoilt, once all have been read.
    """

    def __init__(self, container: Any, file: BinaryIO, path: Path) -> None:
        from av.container import Flags
        from av.stream import Disposition

        self._container, self._file, self._path = container, file, path
        streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        self._format, brand = container.format.name, container.metadata.get("major_brand", "")
        is_still = _PHOTO_BRANDS.match(brand) or _NOT_VIDEO.fullmatch(self._format)
        if not streams or (is_still and not has_video_suffix(path)):  # Motion JPEG passes for one image
            raise UserError(f"{path} has no video stream.")
        self._stream = stream = best if (best := container.streams.best("video")) in streams else streams[0]
        if stream.codec_context is None:
            raise UserError(f"{path} is in a codec that FFmpeg cannot decode. Convert it to H.264.")
        container.flags &= ~Flags.gen_pts.value  # whose guesses are out of order for B-frames in AVI
        self._other_streams = len(streams) - 1
        self.rate = stream.guessed_rate or Fraction(_USUAL_RATE)
        self.length = stream.frames or round((container.duration or 0) / 1e6 * self.rate)
        self.error: UserError | None = None
        self._count, self._end = 0, 0.0  # of the frames so far, and of the packets, in seconds
        self._damaged_at: int | None = None
        self._lost_bytes_at = -math.inf  # the number of frames before the latest sign of that

    def __iter__(self) -> Iterator[Frame]:
        clock = _Clock(1 / float(self.rate))
        for frame in self._decode():
            if not self._count:
                self._warn_of_what_is_not_shown(frame)
            if frame.is_corrupt:
                self._note_damage()
            stamp = frame.dts if frame.pts is None else frame.pts
            seconds = clock.advance(None if stamp is None else float(stamp * self._stream.time_base))
            if clock.has_jumped and self._count - self._lost_bytes_at <= _MOST_DELAY:
                self._note_damage()
            yield Frame(_as_shown(frame, self._stream.sample_aspect_ratio), self._count, seconds)
            self._count += 1
        self._check_length(clock)

    def _decode(self) -> Iterator[Any]:
        import av

        block_end = 0
        for packet in self._demux():  # the sound too, which may outlast the picture
            if (time := packet.dts if packet.pts is None else packet.pts) is not None:
                self._end = max(self._end, float((time + (packet.duration or 0)) * packet.time_base))
            start = packet.pos or block_end  # the packets that are laced in one block share its position
            if packet.is_corrupt or ("matroska" in self._format and 0 < block_end < start - _BLOCK_GAP):
                self._lost_bytes_at = self._count
            block_end = max(start, block_end) + packet.size
            if packet.size and packet.stream.index == self._stream.index:
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    if self._count or packet.is_keyframe:  # a broadcast's recording starts between key frames
                        self._note_damage()
        try:
            yield from self._stream.decode(None)
        except av.FFmpegError:
            self._note_damage()

    def _demux(self) -> Iterator[Any]:
        """Yields the packets, and starts again after each error for as long as that gets further in the file."""
        import av

        position = -1
        while position < (position := self._file.tell()):
            try:
                yield from self._container.demux()
                return
            except av.FFmpegError:
                self._note_damage()

    def _note_damage(self) -> None:
        if self._damaged_at is None:
            self._damaged_at = self._count

    def _check_length(self, clock: "_Clock") -> None:
        stated, frames = (self._container.duration or 0) / 1e6, f"{self._count:,} frames"
        if self._format == "avi":  # whose `duration` is scaled by the file's size
            ticks = self._stream.frames
            stated = float(ticks * self._stream.time_base) if ticks < _UNKNOWN_AVI_LENGTH else 0
        if not self._count or self._end < stated - max(_SLACK_SECONDS, 2 / float(self.rate)):
            self.error = UserError(f"{self._path} is cut short, after {frames}: {self._end:.1f} of {stated:.1f} s.")
        elif self._damaged_at is not None:
            self.error = UserError(f"{self._path} is damaged near frame {self._damaged_at:,}. {frames} could be read.")
        elif self._format in _STREAMED and clock.longest_gap > _SLACK_SECONDS:
            logger.warning(f"{self._path} has no frames for {clock.longest_gap:.1f} s, so a part may be missing.")

    def _warn_of_what_is_not_shown(self, frame: Any) -> None:
        if self._other_streams:
            logger.warning(
                f"{self._path} has {self._other_streams + 1} video streams, and only stream {self._stream.index} is "
                "predicted. `ffmpeg -i FILE -map 0:N -c copy OTHER.mkv` extracts another."
            )
        if frame.color_trc in _HDR_TRANSFERS:
            logger.warning(
                f"{self._path} is HDR. It is not tone-mapped, so the model sees paler colours than a player."
            )


class _Clock:
    """Gives frames times that start at 0 and rise, though a file's may be missing or start again."""

    def __init__(self, interval: float) -> None:
        self._interval, self._seconds = interval, -interval
        self._origin: float | None = None
        self.has_jumped, self.longest_gap = False, 0.0

    def advance(self, stamp: float | None) -> float:
        seconds = self._seconds + self._interval
        if stamp is not None:
            if self._origin is None or stamp - self._origin < self._seconds - _SLACK_SECONDS:
                self._origin = stamp - seconds
            if stamp - self._origin > self._seconds:
                seconds = stamp - self._origin
        gap, self._seconds = seconds - self._seconds - self._interval, seconds
        self.has_jumped, self.longest_gap = gap > self._interval / 2, max(self.longest_gap, gap)
        return seconds


def _as_shown(frame: Any, pixel_aspect: Fraction | None) -> Image.Image:
    width = frame.width
    if pixel_aspect and 1 / _MOST_STRETCH <= pixel_aspect <= _MOST_STRETCH:
        width = max(round(width * pixel_aspect), 1)
    image = Image.fromarray(frame.to_ndarray(format="rgb24", width=width, interpolation="BICUBIC"))
    a, b, c, d = _display_matrix(frame)
    if a * d < b * c:
        image = ImageOps.flip(image)
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)


def _display_matrix(frame: Any) -> tuple[float, float, float, float]:
    """Returns the (a, b, c, d) by which a stored (x, y) is shown at (ax + cy, bx + dy)."""
    from av.sidedata.sidedata import SideDataContainer

    with suppress(ValueError):  # for a kind of side data that PyAV has no name for
        # `frame.side_data` would make a reference cycle, which keeps the frame's pixels.
        if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]
            a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
            return a, b, c, d
    cosine, sine = math.cos(angle := math.radians(frame.rotation)), math.sin(angle)
    return cosine, -sine, sine, cosine


@contextmanager
def read_video(path: Path) -> Iterator[VideoReader]:
    """Opens a video. It reads this one file, so a playlist under a video's name cannot lead to others."""
    import av

    if path.exists() and not path.is_file():  # a FIFO would wait for ever
        raise UserError(f"{path} is not a file.")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            container = av.open(file, container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"{path} cannot be read as a video: {error.strerror}.") from None
        yield VideoReader(stack.enter_context(container), file, path)
