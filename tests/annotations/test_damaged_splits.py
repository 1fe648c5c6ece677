"""A split whose files are damaged or missing does not pass for no split."""

import json
from pathlib import Path

import pytest

from benchmarks.scaling.shard_files import write_shard
from framework import UserError
from tests import tool_files as tools
from tests.annotations.test_shards import as_columns, each_kind, samples
from tests.dataset_files import IMAGES, boxes_in, labels_in, write, write_coco, write_table, write_voc
from tests.digits import command

DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[:9],
    "zeros": lambda content: bytes(len(content)),
    "pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
}


def coco(images, root):
    write_coco(f"{root}/_annotations.coco.json", root, images)


def voc(images, root):
    write_voc(root, root, images)


def check(capsys):
    status = command("check-data", "--data", "d", "--json")
    return status, json.loads(capsys.readouterr().out)


@each_kind
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["val-000", "validation/000"])
def test_a_damaged_validation_shard_is_an_error(suffix, damage, name, capsys):
    write_shard(f"d/train-000{suffix}", samples(as_columns))
    write(file := f"d/{name}{suffix}", DAMAGE[damage](Path(f"d/train-000{suffix}").read_bytes()))
    status, report = check(capsys)
    assert (status, [error.partition(": ")[0] for error in report["errors"]]) == (2, [str(Path(file).absolute())])
    with pytest.raises(UserError, match="damaged"):
        boxes_in(split="val", holdout=0.3)


@pytest.mark.parametrize("damage", ["empty", "cut", "pointer"])
@pytest.mark.parametrize(
    "tool",
    [coco, voc, tools.cvat, tools.labelme, tools.label_studio, tools.via, tools.box_table, tools.metadata_jsonl],
    ids=lambda tool: tool.__name__,
)
def test_damaged_validation_files_are_an_error(tool, damage):
    tool(IMAGES, "d/train")
    tool(IMAGES, "d/valid")
    for file in (each for each in Path("d/valid").glob("*.*") if each.suffix != ".png"):
        write(file, DAMAGE[damage](file.read_bytes()))
    with pytest.raises(UserError, match="d/valid/"):
        boxes_in(split="val", holdout=0.3)


def test_an_empty_table_of_validation_labels_is_an_error():
    write_table()
    Path("d/labels.csv").rename("d/train.csv")
    write("d/val.csv", "")
    with pytest.raises(UserError, match=r"val\.csv"):
        labels_in(split="val", holdout=0.3)


def test_a_validation_split_that_no_reader_takes_is_named(caplog):
    write_shard("d/train-000.tar", samples(as_columns))
    write("d/val.py", "")
    boxes_in()
    assert not caplog.text.count("No labels were read")
    write("d/val-000.tar.part", "")
    boxes_in()
    assert "No labels were read from d/val-000.tar.part, so" in caplog.text


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("train-000 train-002 train-006 val-000", "1, 3 to 5"),
        ("train-003 train-004", "1 to 2"),
        ("train-8 train-10", "9"),
        ("train-001 train-002", None),
        ("train-000 val-001 train-002", None),
        ("train2017", None),
    ],
)
def test_a_gap_in_the_numbers_of_shards_is_named(names, missing, caplog):
    for name in names.split():
        write_shard(f"d/{name}.tar", samples(as_columns, [(name, *IMAGES[0][1:])]))
    boxes_in()
    told = [text.rpartition(": ")[2] for text in caplog.messages if "may be missing" in text]
    assert told == ([f"{missing}."] if missing else [])
