import enum
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework import UserError, get_cfg
from framework.registry import Registry
from framework.registry.component import Component
from tests.runs import config


def from_file(key, text):
    Path("a.yaml").write_text(
        "".join(f"{'  ' * n}{part}:\n" for n, part in enumerate(key.split(".")))[:-1] + f" {text}"
    )
    return config("a.yaml")


def from_command_line(key, text):
    cfg = get_cfg()
    cfg.merge_from_list([key, text])
    return cfg


def same(value, expected):
    return repr(value) == repr(expected)


both_sources = pytest.mark.parametrize("source", [from_file, from_command_line])


@both_sources
@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("SOLVER.BASE_LR", "1e-4", 1e-4),
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", ".5", 0.5),
        ("SOLVER.MAX_ITER", "1e3", 1000),
        ("SOLVER.MAX_ITER", "90_000", 90000),
        ("SOLVER.MAX_ITER", "010", 10),
        ("SOLVER.WEIGHT_DECAY", "null", None),
        ("SOLVER.WEIGHT_DECAY", "None", None),
        ("SOLVER.WEIGHT_DECAY", "0", 0.0),
        ("SOLVER.CLIP_GRADIENTS.NORM_TYPE", "inf", float("inf")),
        ("SOLVER.SCALE_WITH_WORLD_SIZE", "none", "none"),
        ("SOLVER.PRECISION", "FP32", "fp32"),
        ("MODEL.CHANNELS_LAST", "true", True),
        ("MODEL.CHANNELS_LAST", "True", True),
        ("MODEL.CHANNELS_LAST", "no", False),
        ("INPUT.SIZE", "[64, 32]", [64, 32]),
        ("INPUT.SIZE", "(64, 32)", [64, 32]),
        ("INPUT.SIZE", "(64,)", [64]),
        ("INPUT.SIZE", "64", [64]),
        ("OUTPUT_DIR", "2024", "2024"),
        ("OUTPUT_DIR", "007", "007"),
        ("OUTPUT_DIR", "1.10", "1.10"),
        ("OUTPUT_DIR", "1e-4", "1e-4"),
        ("OUTPUT_DIR", "12:30", "12:30"),
        ("OUTPUT_DIR", "2024-01-31", "2024-01-31"),
        ("OUTPUT_DIR", "no", "no"),
        ("MODEL.BACKBONE.WEIGHTS", '""', ""),
        ("MODEL.BACKBONE.WEIGHTS", "", ""),
        ("MODEL.BACKBONE.WEIGHTS", "None", ""),
    ],
)
def test_a_value_takes_the_type_of_its_key(source, key, text, expected):
    value = source(key, text)
    for part in key.split("."):
        value = value[part]
    assert same(value, expected)


@both_sources
@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("SOLVER.MAX_ITER", "1.5"),
        ("SOLVER.MAX_ITER", "true"),
        ("SOLVER.MAX_ITER", "90,000"),
        ("SOLVER.MAX_ITER", "1e999"),
        ("SOLVER.BASE_LR", "0,001"),
        ("SOLVER.BASE_LR", "nan"),
        ("SOLVER.BASE_LR", "null"),
        ("SOLVER.BASE_LR", "-1"),
        ("SOLVER.IMS_PER_BATCH", "0"),
        ("SOLVER.PRECISION", "fp8"),
        ("MODEL.CHANNELS_LAST", "maybe"),
        ("INPUT.SIZE", "[64, big]"),
        ("SOLVER", "3"),
    ],
)
def test_a_value_with_no_such_reading_is_refused_by_key(source, key, text):
    with pytest.raises(UserError, match=key):
        source(key, text)


class Mode(enum.Enum):
    NEAREST = "near"


def converted_argument(cfg, annotation, default=None):
    def constructor(value=default):
        return value

    if annotation is not None:
        constructor.__annotations__["value"] = annotation
    registry = Registry("thing", ())
    registry.register("classifier")(constructor)
    return Component(registry, cfg.MODEL).build()


@both_sources
@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (float, "1e-4", 1e-4),
        (float, "1", 1.0),
        ("float", "1", 1.0),
        (int, "1e3", 1000),
        (bool, "True", True),
        (bool, "off", False),
        (str, "007", "007"),
        (str, "1.10", "1.10"),
        (str, "no", "no"),
        (str | None, "007", "007"),
        (list[str], "[007, 1e3]", ["007", "1e3"]),
        (list[int], "3", [3]),
        (Sequence[float], "(1, 2e-1)", [1.0, 0.2]),
        (tuple[float, float], "[0.9, 1]", (0.9, 1.0)),
        (tuple[int, ...], "3", (3,)),
        (Sequence[int] | int, "3", 3),
        (int | Sequence[int], "[3]", [3]),
        (int | float, "0.5", 0.5),
        (float | torch.Tensor, "1", 1.0),
        (int | None, "null", None),
        (Literal["a", 2], "2", 2),
        (Mode, "nearest", Mode.NEAREST),
        (dict[str, float], "{layer.1: 1}", {"layer.1": 1.0}),
        (Any, "{0: 1, '1': 2, 007: 3}", {0: 1, "1": 2, "007": 3}),
        (int, "null", None),
        (Sequence[float] | float, "10", 10.0),
        (numbers.Number | Sequence, "10", 10),
        (Any, "1e-4", 1e-4),
        ("OnlyForTypeCheckers", "[1, a]", [1, "a"]),
        (None, "1e-4", 1e-4),
    ],
)
def test_an_argument_takes_the_type_of_its_annotation(source, annotation, text, expected):
    assert same(converted_argument(source("MODEL.ARGS.value", text), annotation), expected)


@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [(10, "1e3", 1000), (0, "1e-4", 1e-4), (True, "no", False), ((1, 2), "[3, 4]", (3, 4)), ("a", "007", "007")],
)
def test_without_an_annotation_the_default_is_a_hint(default, text, expected):
    assert same(converted_argument(from_file("MODEL.ARGS.value", text), None, default), expected)


def test_a_wrong_argument_is_refused_with_its_file_and_line():
    with pytest.raises(UserError, match=r"a.yaml:3: MODEL.ARGS.value: expected a whole number, not 'wide'"):
        converted_argument(from_file("MODEL.ARGS.value", "wide"), int)


def test_a_path_argument_expands_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert converted_argument(from_file("MODEL.ARGS.value", "~/données 1"), Path) == tmp_path / "données 1"


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**20), 10**20),
    st.floats(allow_nan=False),
    st.text(),
    st.sampled_from(["1e3", "007", "None", "true", "(1, 2)", "[a]", "~", "inf", "1_000", '""']),
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(-9, 9), inner), max_leaves=6
)


@given(values)
def test_a_dumped_config_reads_back_the_same(value):
    cfg = get_cfg()
    cfg.OUTPUT_DIR = "somewhere"
    cfg.MODEL.ARGS.value = value
    Path("a.yaml").write_text(cfg.dump(), encoding="utf-8")
    assert config("a.yaml").to_dict() == cfg.to_dict()
