import codecs
import copy
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yacs.config import CfgNode

from framework import UserError, get_cfg
from tests.runs import REPOSITORY, config


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_a_file_overrides_its_bases_and_the_command_line_overrides_both():
    write("bases/low.yaml", "SEED: 1\nLOG_INTERVAL: 1\nSOLVER: {MAX_ITER: 1, BASE_LR: 1}")
    write("bases/middle.yaml", "_BASE_: low.yaml\nSEED: 2\nSOLVER: {MAX_ITER: 2}")
    cfg = config(write("mine/top.yaml", "SEED: 3\n_BASE_: ../bases/middle.yaml"), "LOG_INTERVAL", "4")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.SEED, cfg.LOG_INTERVAL) == (1, 2, 3, 4)
    assert Path(cfg.OUTPUT_DIR) == Path("output/top")
    assert isinstance(cfg, CfgNode)


def test_the_recipe_is_found_by_name_and_has_its_stated_settings():
    cfg = config(write("mine.yaml", "_BASE_: coco_r18"))
    solver = cfg.SOLVER
    assert (solver.IMS_PER_BATCH, solver.OPTIMIZER.NAME, solver.BASE_LR, solver.MAX_EPOCHS) == (256, "adam", 1e-5, 50)
    assert (cfg.INPUT.SIZE, cfg.MODEL.BACKBONE.WEIGHTS) == ([224, 224], "hf://timm/resnet18.a1_in1k")
    assert [round(mean / 255, 6) for mean in cfg.MODEL.PIXEL_MEAN] == [0.485, 0.456, 0.406]
    assert [round(std / 255, 6) for std in cfg.MODEL.PIXEL_STD] == [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER:\n  BASE_RL: 1", r"a.yaml:2: SOLVER.BASE_RL is not a key. Did you mean SOLVER.BASE_LR\?"),
        ("BASE_LR: 1", r"a.yaml:1: BASE_LR is not a key. Did you mean SOLVER.BASE_LR\?"),
        ("solver: {BASE_LR: 1}", r"Did you mean SOLVER\?"),
        ("HOOKS:\n- NAME: a\n  PRIO: 1", r"a.yaml:3: HOOKS.0.PRIO is not a key. Did you mean HOOKS.0.PRIORITY"),
        ("SEED: 1\nSEED: 2", "a.yaml:2: SEED is given twice, first at a.yaml:1"),
        ("SOLVER: {BASE_LR: 1}\nSEED: 1\nSOLVER: {MAX_ITER: 1}", "a.yaml:3: SOLVER is given twice"),
        ("MODEL:\n  ARGS: {a: 1,\n    a: 2}", "a.yaml:3: a is given twice"),
        ("SOLVER.BASE_LR: 1\nSOLVER: {BASE_LR: 2}", "a.yaml: SOLVER.BASE_LR is given twice"),
        ("SEED: 1\n_BASE_: a.yaml", "a.yaml:2: _BASE_: the bases form a cycle: a.yaml -> a.yaml"),
        ("_BASE_: gone.yaml", "a.yaml:1: _BASE_: gone.yaml is neither a config file"),
        ("SOLVER:\n\tBASE_LR: 1", "a.yaml:2: broken YAML"),
        ("SEED: 1\nINPUT: {SIZE: [1, 2\nSEED: 1", "a.yaml:3: broken YAML.*from line 2"),
        ("SOLVER:\n  BASE_LR:\xa01\n  MAX_ITER: 1", "a.yaml:3: broken YAML.*no-break spaces"),
        ("SEED:1", "a space after each colon"),
        ("SOLVER:\n  OPTIMIZER:\n    NAME:adam", "a.yaml:2: SOLVER.OPTIMIZER holds keys"),
        ("SEED: !!python/object/apply:os.getpid []", "a.yaml:1: the tag python/object/apply:os.getpid is not allowed"),
        ("VERSION: 2\nNEW_KEY: 1", "config version 2"),
        ("SEED: &a [*a]", "nested more than 32 deep"),
        pytest.param("SEED: " + "[" * 100_000, "nested more than 32 deep", id="deep"),
        pytest.param("#" * 1_000_001, "larger than 1,000,000 bytes", id="large"),
        pytest.param(
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "more than 200,000 values",
            id="aliases",
        ),
    ],
)
def test_a_faulty_file_is_refused_with_the_place_and_the_cause(text, message):
    with pytest.raises(UserError, match=message):
        config(write("a.yaml", text))


def test_a_fault_in_a_base_names_the_base():
    write("base.yaml", "\nSEEED: 1")
    with pytest.raises(UserError, match=r"^base.yaml:2: SEEED"):
        config(write("a.yaml", "_BASE_: base.yaml"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVR.BASE_LR", "1"], "SOLVR.BASE_LR is not a key. Did you mean SOLVER.BASE_LR"),
        (["SEED"], "KEY VALUE pairs"),
        (["SEED.X", "1"], "SEED.X is not a key"),
        (["DATASETS.TRAIN.1.NAME", "a"], "DATASETS.TRAIN has entries 0"),
    ],
)
def test_a_faulty_override_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        config("coco_r18", *overrides)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_a_file_saved_on_windows_in_a_home_folder_with_accents_reads_the_same(encode, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("mes données/base é.yaml", "SEED: 5")
    Path("mes données/a.yaml").write_bytes(encode("_BASE_: ~/mes données/base é.yaml\nOUTPUT_DIR: été 1\n"))
    cfg = config("~/mes données/a.yaml")
    assert (cfg.SEED, cfg.OUTPUT_DIR) == (5, "été 1")


def test_anchors_and_merge_keys_work():
    cfg = config(write("a.yaml", "DATASETS:\n  TRAIN: &d {NAME: a, ARGS: {n: 1}}\n  TEST: {<<: *d, NAME: b}"))
    assert cfg.DATASETS.TEST == [{"NAME": "b", "ARGS": {"n": 1}}]


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("{NAME: adam}", [], {}),
        ("adam", [], {}),
        ("{ARGS: {eps: 1}, NAME: adam}", [], {"eps": 1}),
        ("{NAME: sgd, ARGS: {nesterov: true}}", [], {"momentum": 0.9, "nesterov": True}),
        ("{}", ["SOLVER.OPTIMIZER.ARGS.eps", "1", "SOLVER.OPTIMIZER.NAME", "adam"], {"eps": 1}),
    ],
)
def test_a_new_name_drops_the_arguments_of_the_old_one(text, overrides, expected):
    write("base.yaml", "SOLVER: {OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9}}}")
    cfg = config(write("a.yaml", f"_BASE_: base.yaml\nSOLVER:\n  OPTIMIZER: {text}"), *overrides)
    assert expected == cfg.SOLVER.OPTIMIZER.ARGS


def test_a_list_of_components_takes_names_mappings_and_numbered_overrides():
    cfg = config("coco_r18", "HOOKS", "[a, {NAME: b, PRIORITY: 7}]", "HOOKS.0.ARGS.n", "2")
    assert cfg.to_dict()["HOOKS"] == [
        {"NAME": "a", "ARGS": {"n": 2}, "PRIORITY": None},
        {"NAME": "b", "ARGS": {}, "PRIORITY": 7},
    ]


def test_plugins_are_relative_to_the_file_that_names_them_and_add_up(tmp_path):
    write("low/base.yaml", "PLUGINS: [one.py, some.module]")
    cfg = config(write("high/a.yaml", "_BASE_: ../low/base.yaml\nPLUGINS: two.py"), "PLUGINS", "three.py")
    expected = [tmp_path / "low/one.py", "some.module", tmp_path / "high/two.py", tmp_path / "three.py"]
    assert list(map(str, expected)) == cfg.PLUGINS


@pytest.mark.parametrize(
    "change",
    [
        lambda cfg: setattr(cfg, "SEED", 1),
        lambda cfg: cfg.SOLVER.__setitem__("BASE_LR", 1),
        lambda cfg: cfg.merge_from_list(["SEED", 1]),
        lambda cfg: cfg.merge_from_file("coco_r18"),
        lambda cfg: cfg.update(SEED=1),
        lambda cfg: cfg.pop("SEED"),
        lambda cfg: setattr(cfg.DATASETS.TRAIN[0].ARGS, "split", "other"),
    ],
)
@pytest.mark.parametrize("duplicate", [lambda cfg: cfg, copy.deepcopy, lambda cfg: pickle.loads(pickle.dumps(cfg))])
def test_a_frozen_config_cannot_be_changed(change, duplicate):
    with pytest.raises(AttributeError, match="frozen"):
        change(duplicate(config("coco_r18")))


def test_assignments_in_python_are_checked_like_a_file():
    cfg = get_cfg()
    cfg.SOLVER.BASE_LR, cfg.OUTPUT_DIR, cfg.HOOKS = 1, Path("out"), ("a",)
    assert (repr(cfg.SOLVER.BASE_LR), cfg.OUTPUT_DIR, cfg.HOOKS[0].NAME) == ("1.0", "out", "a")
    with pytest.raises(UserError, match=r"Did you mean SOLVER\.BASE_LR"):
        cfg.SOLVER.BASE_RL = 1
    with pytest.raises(UserError, match="not function"):
        cfg.MODEL.ARGS.activation = lambda x: x


@given(st.data())
def test_a_damaged_recipe_loads_or_gives_a_message(data):
    text = (REPOSITORY / "configs" / "coco_r18.yaml").read_text()
    start = data.draw(st.integers(text.index("MODEL"), len(text)))
    insert = data.draw(st.text(" \n\t:-[]{},.#&*!?'\"01eA\0", max_size=3))
    write("a.yaml", text[:start] + insert + text[start + data.draw(st.integers(0, 12)) :])
    try:
        outcome = config("a.yaml").OUTPUT_DIR + ".yaml"
    except UserError as error:
        outcome = str(error)
    assert "a.yaml" in outcome


def test_a_list_of_bases_is_merged_from_left_to_right_and_a_shared_one_once():
    write("bases/shared.yaml", "SEED: 1\nLOG_INTERVAL: 1\nSOLVER: {MAX_ITER: 1, BASE_LR: 1}")
    write("bases/left.yaml", "_BASE_: shared.yaml\nSEED: 2\nLOG_INTERVAL: 2")
    write("right.yaml", "_BASE_: [bases/shared.yaml]\nLOG_INTERVAL: 3\nSOLVER: {MAX_ITER: 3}")
    cfg = config(write("a.yaml", "SOLVER: {MAX_ITER: 4}\n_BASE_:\n  - bases/left.yaml\n  - right.yaml"))
    assert (cfg.SOLVER.BASE_LR, cfg.SEED, cfg.LOG_INTERVAL, cfg.SOLVER.MAX_ITER) == (1, 2, 3, 4)
    assert config(write("b.yaml", "_BASE_: []")).SEED == 0
    write("right.yaml", "_BASE_: [coco_r18, a.yaml]")
    with pytest.raises(UserError, match=r"right.yaml:1: _BASE_: the bases form a cycle: a.yaml -> right.yaml -> a"):
        config("a.yaml")
