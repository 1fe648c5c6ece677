"""Reads DOTA's oriented boxes: a text file for each image, in labelTxt/."""

import reprlib
from collections.abc import Iterator
from pathlib import Path

from framework.annotations import limits
from framework.annotations.boxes import UPRIGHT_UNLESS_ORIENTED
from framework.annotations.builder import IndexBuilder
from framework.annotations.readers.geometry import shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader
from framework.registry import READERS

_HEADER_KEYS = ("imagesource:", "gsd:", "acquisition")


@READERS.register("dota", task="detection", tracks_files=True, fallback=True)
class Dota(ToolReader):
    """DOTA's text file for each image, in labelTxt/"""

    def files(self) -> list[Path]:
        return [file for file in self.data.files(".txt") if file.absolute().parent.name.lower().startswith("labeltxt")]

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        item = AnnotatedImage(self.image_named(file.stem, file) or file.stem)
        for number, line in enumerate(self.data.read_text(file, limits.LABEL_FILE_BYTES).splitlines(), 1):
            if not (words := line.split()) or line.lower().startswith(_HEADER_KEYS):
                continue
            try:
                values = list(map(float, words[:8]))
                *name, flag = words[8:] if len(words) > 9 and words[-1] in ("0", "1", "2") else [*words[8:], "0"]
                points = zip(values[::2], values[1::2], strict=True)
                item.shapes.append(shape(" ".join(name), points, is_outline=True, difficult=flag != "0"))
            except ValueError:
                raise ValueError(
                    f"line {number}, {reprlib.repr(line)}, is not four corners, a class and a flag, as in "
                    "`10 12 50 12 50 44 10 44 plane 0`"
                ) from None
        yield item

    def images_in(self, file: Path, index: IndexBuilder) -> Iterator[AnnotatedImage]:
        for item in self.read_file(file):
            if not index.wanted.contours:
                item.notes += [f"boxes are oriented, and {UPRIGHT_UNLESS_ORIENTED}, or as masks"] * len(item.shapes)
            yield item
