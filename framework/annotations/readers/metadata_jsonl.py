"""Reads the metadata.jsonl of a Hugging Face image folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from framework.annotations.readers.hf_records import LABEL_KEYS, label_of, with_objects
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader
from framework.registry import READERS


@READERS.register("metadata_jsonl", task="detection", tracks_files=True, fallback=True)
class MetadataJsonl(ToolReader):
    """Hugging Face's metadata.jsonl, with `objects`"""

    may_be_corners = True

    def files(self) -> list[Path]:
        return self.sniff([".jsonl"], b'"file_name"', b'"objects"')

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        for number, line in enumerate(self.data.read_text(file).split("\n"), 1):
            if not line.strip():
                continue
            try:
                record = msgspec.json.decode(line, type=dict[str, Any])
                if not isinstance(record.get("file_name"), str):
                    raise ValueError("it has no `file_name`")
                yield self.parse_record(record)
            except (ValueError, msgspec.MsgspecError, RecursionError) as error:
                raise ValueError(f"line {number}: {error}") from None

    def parse_record(self, record: dict[str, Any]) -> AnnotatedImage:
        return with_objects(AnnotatedImage(record["file_name"]), record, {})


@READERS.register("metadata_labels", task="classification", tracks_files=True)
class MetadataLabels(MetadataJsonl):
    """Hugging Face's metadata.jsonl, with `label`"""

    def files(self) -> list[Path]:
        marked = (file for key in LABEL_KEYS for file in self.sniff([".jsonl"], b'"file_name"', f'"{key}"'.encode()))
        return sorted(set(marked).difference(super().files()))

    def parse_record(self, record: dict[str, Any]) -> AnnotatedImage:
        if (label := label_of(record, {})) is None:
            raise ValueError("it has no label. Fill it in, or remove the line")
        return AnnotatedImage(record["file_name"], label=label)
