"""metrics.jsonl."""

import json
import mmap
import os
from pathlib import Path

from framework.io.files import scalars_as_json


class MetricsFile:
    """What it holds after step `keep_until` is dropped, since those steps are about to be redone."""

    def __init__(self, folder: Path, keep_until: int) -> None:
        self._file = (folder / "metrics.jsonl").open("a+b")
        if self._file.seek(0, os.SEEK_END):
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                length = _length_until(text, keep_until)
            self._file.truncate(length)

    def write(self, step: int, epoch: int, scalars: dict[str, float]) -> None:
        self._file.write(scalars_as_json({"iter": step, "epoch": epoch, **scalars}).encode())
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _length_until(text: mmap.mmap, step: int) -> int:
    """From the end, so that a long run resumes as fast as a short one."""
    end = text.rfind(b"\n", 0) + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        try:
            if json.loads(text[start:end])["iter"] <= step:
                break
        except (ValueError, KeyError, TypeError):
            pass  # a machine that loses power can leave anything there
        end = start
    return end
