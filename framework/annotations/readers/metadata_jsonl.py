"""The metadata.jsonl of a Hugging Face image folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations.readers.pages import Page, PageReader
from framework.annotations.readers.records import LABEL_KEYS, label_of, shapes_of
from framework.registry import READERS


@READERS.register("metadata_jsonl", task="detection", tracks_files=True, fallback=True)
class MetadataJsonl(PageReader):
    """Hugging Face's metadata.jsonl, with `objects`"""

    may_be_corners = True

    def files(self) -> list[Path]:
        return self.sniff([".jsonl"], b'"file_name"', b'"objects"')

    def pages(self, file: Path) -> Iterator[Page]:
        for number, line in enumerate(self.data.read_text(file).split("\n"), 1):
            if not line.strip():
                continue
            try:
                record = msgspec.json.decode(line, type=dict[str, Any])
                if not isinstance(record.get("file_name"), str):
                    raise ValueError("it has no `file_name`")
                yield self.page(record)
            except (ValueError, msgspec.MsgspecError, RecursionError) as error:
                raise ValueError(f"line {number}: {error}") from None

    def page(self, record: dict[str, Any]) -> Page:
        return Page(record["file_name"], shapes_of(record, ()))


@READERS.register("metadata_labels", task="classification", tracks_files=True)
class MetadataLabels(MetadataJsonl):
    """Hugging Face's metadata.jsonl, with `label`"""

    def files(self) -> list[Path]:
        marked = (file for key in LABEL_KEYS for file in self.sniff([".jsonl"], b'"file_name"', f'"{key}"'.encode()))
        return sorted(set(marked).difference(super().files()))

    def page(self, record: dict[str, Any]) -> Page:
        if (label := label_of(record, ())) is None:
            raise ValueError("it has no label. Fill it in, or remove the line")
        return Page(record["file_name"], label=label)
