"""Config keys and registries that plugins declare."""

import pickle
from pathlib import Path

import pytest
import torch
import yaml

from framework import HEADS, MODELS, Key, Part, Predictor, UserError, build_model, declare_keys, get_cfg, train
from framework.config.node import stored_cfg
from framework.eval_only import evaluate
from framework.registry.recorded_config import recorded_config
from tests.digits import command
from tests.runs import REPOSITORY, TOY, config
from tests.test_docs import code_blocks

PLUGIN = REPOSITORY / "tests" / "keys_plugin.py"
SHORT = ("SOLVER.MAX_ITER", 2)
GATED = ("MODEL.NAME", "gated_net", *SHORT, "PLUGINS", PLUGIN)
WEIGHTS = "output/toy/model_final.pth"


def written():
    return yaml.safe_load(Path("output/toy/config.yaml").read_text())


def test_a_file_sets_the_keys_of_its_plugin_and_a_model_gets_them():
    Path("a.yaml").write_text(
        f"_BASE_: {TOY}\nMODEL:\n  NAME: gated_net\n  SHIFT: 1e-1\n  GATE.ARGS.factor: 2\n"
        f"  MORE_GATES: [scale, {{NAME: scale, ARGS: {{factor: 3}}}}]\nPLUGINS: [{PLUGIN}]"
    )
    model = build_model(pickle.loads(pickle.dumps(config("a.yaml"))), ["a", "b"])
    assert ([gate.factor for gate in model.gates], model.shift) == ([2, 1, 3], 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MODEL: {SHIFTT: 1}", "a.yaml:3: MODEL.SHIFTT is not a key. Did you mean MODEL.SHIFT?"),
        ("GATED: {GRETING: a}", "a.yaml:3: GATED.GRETING is not a key. Did you mean GATED.GREETING?"),
        ("GATD.GREETING: a", "Did you mean GATED.GREETING"),
        ("MODEL: {SHIFT: -1}", "a.yaml:3: MODEL.SHIFT: must be at least 0"),
        ("MODEL: {GATE: scael}", "a.yaml:3: MODEL.GATE.NAME: no gate is registered .* Did you mean scale"),
        ("MODEL: {MORE_GATES: [{NAME: scale, ARGS: {factr: 1}}]}", "MORE_GATES.0.ARGS.factr .* Did you mean factor"),
        ("MODEL: {NEK: fpn}", "Did you mean MODEL.NECK"),
    ],
)
def test_a_mistake_in_them_is_refused_with_its_line(text, message):
    Path("a.yaml").write_text(f"_BASE_: {TOY}\nPLUGINS: [{PLUGIN}]\n{text}")
    with pytest.raises(UserError, match=message):
        train(config("a.yaml"))
    assert not Path("output").exists()


def test_a_config_lists_the_keys_of_the_plugins_that_it_uses_and_no_others(toy, blocks):
    train(cfg := toy(*GATED))
    assert written()["MODEL"]["GATE"] == {"NAME": "scale", "ARGS": {"factor": 1.0}}
    assert written()["GATED"] == {"GREETING": "hello", "LICENCE": ""}
    assert "NECK" not in written()["MODEL"]
    assert "KEYPOINT_OKS_SIGMAS" not in written()["TEST"]

    before = repr(recorded_config(cfg))
    assert (cfg.MODEL.NECK.NAME, cfg.GATED.LICENCE) == ("fpn", "")
    assert repr(recorded_config(cfg)) == before
    assert "GATED" not in recorded_config(toy())
    assert "GATE" not in (detector := recorded_config(blocks())["MODEL"])
    assert {"NECK", "MASK_ON"} <= detector.keys()


def test_only_free_keys_may_change_on_resume_and_a_secret_one_is_masked(toy, capsys):
    train(toy(*GATED, "MODEL.SHIFT", 1, "GATED.LICENCE", "s3cr3t"))
    assert written()["GATED"]["LICENCE"] == "***"
    longer = (*GATED, "SOLVER.MAX_ITER", 3)
    with pytest.raises(UserError, match=r"MODEL\.SHIFT was 1\.0, and is now 0\.0"):
        train(toy(*longer))
    with pytest.raises(UserError, match=r"MODEL\.GATE\.ARGS\.factor was 1\.0, and is now 2\.0"):
        train(toy(*longer, "MODEL.SHIFT", 1, "MODEL.GATE.ARGS.factor", 2))
    train(toy(*longer, "MODEL.SHIFT", 1, "HOOKS", "greeter", "GATED.GREETING", "hi"))
    assert "Resuming at step 2" in (printed := capsys.readouterr().out)
    assert "hi from a gate of 7" in printed


def test_a_masked_key_is_never_replaced_by_its_default(toy):
    declare_keys({"MINE.RARE_TOKEN": Key(str, "sks")})
    train(toy(*SHORT, "MINE.RARE_TOKEN", "ohwx"))
    with pytest.raises(UserError, match=r"add MINE\.RARE_TOKEN VALUE"):
        train(toy("SOLVER.MAX_ITER", 3))
    assert train(toy("SOLVER.MAX_ITER", 3, "MINE.RARE_TOKEN", "ohwx"))


def test_weights_bring_their_plugins_keys(toy, capsys):
    results = train(toy(*GATED, "MODEL.SHIFT", 1, "MODEL.GATE.ARGS.factor", -2, "MODEL.MORE_GATES", "scale"))
    assert evaluate(toy(*GATED)) == results
    assert "MODEL.SHIFT is 1.0, as the weights were trained" in capsys.readouterr().out
    model = Predictor(WEIGHTS).model
    assert ([gate.factor for gate in model.gates], model.shift) == ([-2, 1], 1)
    assert ["gate", "scale"] in torch.load(WEIGHTS)["from_plugins"]


def test_a_stored_config_opens_without_its_plugins_and_never_imports_them():
    Path("loud.py").write_text("raise SystemError")
    cfg = stored_cfg({"PLUGINS": ["loud.py"], "LOUD": {"LEVEL": 3}, "MODEL": {"LOUDNESS": 1, "NUM_CLASSES": 2}})
    assert cfg.MODEL.NUM_CLASSES == 2
    assert list(cfg.plugin_keys()) == []


def test_a_key_that_a_stored_config_lacks_has_its_earlier_value():
    declare_keys({"MINE.RATE": Key(float, 0.5, earlier=0.1)})
    assert (stored_cfg({}).MINE.RATE, get_cfg().MINE.RATE) == (0.1, 0.5)


def test_python_sets_a_built_in_plugins_keys_as_it_does_the_cores():
    cfg = get_cfg()
    cfg.MODEL.NECK.ARGS.channels = 8
    cfg.MODEL.MASK_ON = "yes"
    cfg.freeze()
    assert cfg.to_dict()["MODEL"]["NECK"] == {"NAME": "fpn", "ARGS": {"channels": 8}}
    assert cfg.MODEL.MASK_ON is True
    with pytest.raises(AttributeError, match="frozen"):
        cfg.MODEL.ANCHORS.NAME = "other"


def test_a_new_detector_has_slots_of_its_own(blocks):
    declare_keys({"MODEL.MY_HEAD": Part(HEADS, "fcos_towers")})

    @MODELS.register("mine", task="detection")
    def mine(num_classes, make_my_head):
        return make_my_head(in_channels=32, num_anchors=1, num_outputs=num_classes)

    head = build_model(blocks("MODEL.NAME", "mine", "MODEL.MY_HEAD.ARGS.convs", 1), ["a"])
    theirs = HEADS.get("fcos_towers")(in_channels=32, num_outputs=1, convs=1)
    assert head.state_dict().keys() == theirs.state_dict().keys()
    with pytest.raises(UserError, match=r"is for MODEL\.RPN_HEAD"):
        build_model(blocks("MODEL.NAME", "mine", "MODEL.MY_HEAD", "rpn"), ["a"])


def test_a_plugins_key_wins_over_a_built_in_plugins(blocks):
    cfg = blocks("MODEL.ANCHORS.ARGS", {})
    declare_keys({"MODEL.ANCHORS": Part(HEADS, "rpn")})
    assert recorded_config(cfg)["MODEL"]["ANCHORS"]["NAME"] == "rpn"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"SOLVER.BASE_LR": Key(float, 1)}, "one of the core's keys"),
        ({"SOLVER.OPTIMIZER": Key(float, 1)}, "one of the core's keys"),
        ({"RATE": Key(float, 1)}, "in no section"),
        ({"MODEL.ARGS.WIDTH": Key(int, 1)}, "one of the core's keys"),
        ({"MODEL.SHIFT": Key(float, 1)}, "declared by both keys_plugin and"),
        ({"MODEL.SHIFT.X": Key(float, 1)}, "MODEL.SHIFT holds a value"),
        ({"my.rate": Key(float, 1)}, "in capitals"),
        ({"MY.RATE": 0.5}, "with a Key or a Part"),
        ({"MY.RATE": Key(float, "fast")}, "does not fit its type"),
    ],
)
def test_a_wrong_declaration_is_refused(keys, message, toy):
    toy("PLUGINS", PLUGIN, "MODEL.SHIFT", 1)
    with pytest.raises((UserError, TypeError), match=message):
        declare_keys(keys)


def test_a_plugins_registry_is_listed(capsys):
    assert command("list", "--config", TOY, "--plugins", PLUGIN) == 0
    assert "\nGATES\n  scale(factor: float = 1.0)" in capsys.readouterr().out


def test_the_example_of_the_docs_trains(toy):
    for _, code in code_blocks("extending/keys.md"):
        Path(Path(code.splitlines()[0]).name).write_text(code)
    train(config(TOY, "PLUGINS", "model.py", "MODEL", config("pooled.yaml").MODEL, "MODEL.DEVICE", "cpu", *SHORT))
    model = Predictor(WEIGHTS).model
    assert (model.head.in_features, model.pool.keywords) == (32, {"power": 4})
