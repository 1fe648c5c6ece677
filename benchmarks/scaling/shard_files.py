"""Samples in shards, as pyarrow and the webdataset package write them. A sample is (name, image bytes, fields)."""

import json
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet as pq

Samples = list[tuple[str, bytes, dict[str, Any]]]


def parquet(file: Path | str, samples: Samples, features: Any = None) -> None:
    rows = [{"image": {"bytes": content, "path": name}, **fields} for name, content, fields in samples]
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), file, row_group_size=100)


def webdataset(file: Path | str, samples: Samples) -> None:
    from webdataset import TarWriter

    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as opened, TarWriter(opened, encoder=False, compress=str(file).endswith("gz")) as writer:
        for name, content, fields in samples:
            key, _, suffix = name.rpartition(".")
            labels = ("cls", str(fields["label"])) if "label" in fields else ("json", json.dumps(fields))
            writer.write({"__key__": key, suffix: content, labels[0]: labels[1].encode()})


def write_shard(file: Path | str, samples: Samples) -> None:
    (parquet if str(file).endswith(".parquet") else webdataset)(file, samples)
