"""Reads Hugging Face's parquet files, which have the images' bytes in a column."""

import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.annotations.packs import Member
from framework.annotations.readers.coco.fields import class_name
from framework.annotations.readers.hf_records import CATEGORY_KEYS, LABEL_KEYS, OBJECT_KEYS, first_key, has_objects
from framework.annotations.readers.shards import ShardReader, require_within_limit
from framework.registry import READERS

_IMAGE_KEYS = ("image", "img", "jpg", "png", "webp")
_ROWS_AT_ONCE, _BUFFER_BYTES = 16, 1 << 20


@READERS.register("parquet", task="classification", tracks_files=True, fallback=True)
class Parquet(ShardReader):
    """Hugging Face's parquet files, with `image` and `label`"""

    suffixes = (".parquet",)

    def fits(self, file: Path) -> bool:
        if not importlib.util.find_spec("pyarrow"):
            return False
        with _open_parquet(file) as table:
            return bool(table.metadata.num_rows and _image_column(table.schema_arrow)) and self._is_labelled(table)

    def records(self, file: Path) -> Iterator[tuple[Member, Mapping[str, Any]]]:
        with _open_parquet(file) as table:
            schema, column = table.schema_arrow, _image_column(table.schema_arrow)
            if column is None:
                raise ValueError(f"it has no column of images, but only {', '.join(schema.names)}")
            require_within_limit(table.metadata.num_rows)
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            with self.unpacking(file) as store:
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    image = row[column] if isinstance(row[column], dict) else {"bytes": row[column]}
                    if not image["bytes"]:
                        raise ValueError(f"row {number} has no image in it. Export the data with its images embedded")
                    name = f"{number}/{os.path.basename(image.get('path') or '')}".rstrip("/")
                    yield self.member(file, name, image["bytes"], store(image["bytes"])), row

    def _is_labelled(self, table: Any) -> bool:
        """Returns whether the table has the labels that this reader wants. A test split's may be withheld."""
        columns = table.schema_arrow.names
        has_boxes = any(map(has_objects, next(table.iter_batches(1)).to_pylist()))
        if self.reads_objects or has_boxes:
            return self.reads_objects and has_boxes
        key = first_key(LABEL_KEYS, columns)
        batches = table.iter_batches(columns=[key]) if key else ()
        return any(each not in (None, -1) for batch in batches for each in batch[key].to_pylist())

    def class_names(self, file: Path) -> dict[int, str]:
        """Returns the class names that the `datasets` library stored in the schema."""
        with _open_parquet(file) as table:
            schema = table.schema_arrow
        features = _find_nested(json.loads((schema.metadata or {}).get(b"huggingface", "{}")), "features") or {}
        if self.reads_objects:
            objects = features.get(first_key(OBJECT_KEYS, features), features)
            feature = next(filter(None, (_find_nested(objects, key) for key in CATEGORY_KEYS)), None)
        else:
            feature = features.get(first_key(LABEL_KEYS, schema.names))
        names = map(class_name, _find_nested(feature, "names") or ())
        return {number: name for number, name in enumerate(names) if name}


@READERS.register("parquet_boxes", task="detection", tracks_files=True, fallback=True)
class ParquetBoxes(Parquet):
    """Hugging Face's parquet files, with `image` and `objects`"""

    reads_objects = True


def _open_parquet(file: Path) -> Any:
    from pyarrow import parquet

    # Stream the file. By default pyarrow loads a whole row group, which may be the whole file.
    try:
        return parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except ValueError as error:
        raise ValueError(f"it is damaged, or is no parquet file: {error}") from None


def _image_column(schema: Any) -> str | None:
    kinds = {field.name: str(field.type) for field in schema}
    columns = [
        name for name, kind in kinds.items() if kind.endswith("binary") or ("bytes: " in kind and kind[0] == "s")
    ]
    return columns[0] if len(columns) == 1 else first_key(_IMAGE_KEYS, columns)


def _find_nested(node: Any, key: str) -> Any:
    """Returns the first value under that key, at any depth."""
    if isinstance(node, dict) and key in node:
        return node[key]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return next(filter(None, (_find_nested(child, key) for child in children)), None)
