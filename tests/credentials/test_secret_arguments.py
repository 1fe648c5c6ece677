"""Secrets are masked wherever they would be written, and ordinary settings never are."""

import json
import pickle
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from framework import Predictor, UserError, get_cfg, train
from framework.credentials import masking as credentials
from framework.credentials.masking import mask_secrets
from framework.eval_only import evaluate
from framework.registry import signature
from framework.tracking import tracker
from framework.workbench.export.metadata import _describe_transform
from tests.digits import command, contents
from tests.runs import TOY, config
from tests.warm_start import visionrig

PLUGIN = Path(__file__).with_name("secrets_plugin.py")
MIXER = ("PLUGINS", PLUGIN, "MODEL.NAME", "mixer_net", "SOLVER.MAX_ITER", 2)
MAXPOOL, LONGER = ("MODEL.ARGS.token_mixer", "maxpool"), ("SOLVER.MAX_ITER", 3)
ORDINARY_NAMES = (
    "token_mixer tokenMixer token-mixer tokenizer num_tokens special_tokens cls_token use_cls_token clsToken "
    "mask_token sort_key key monkey keypoints secret_dim password_file author cookie high_pass"
)
SECRET_NAMES = (
    "token hf_token hftoken HF_TOKEN authToken X-Auth-Token backend_token api_key apikey APIKey x-api-key api_keys "
    "api_key2 access_key accessKey aws_secret_access_key secret_key private_key client_secret passwd password "
    "dbPassword pwd passphrase credentials auth Authorization Proxy-Authorization"
)
LOGIN = {
    "access_key": "s3cr3t-access",
    "passwd": 73737373,
    "headers": {"Authorization": "Bearer s3cr3t-bearer", "Accept": "text/plain"},
    "servers": [{"privateKey": "s3cr3t\nprivate"}],
}


@pytest.fixture(autouse=True)
def _knows_no_secret(monkeypatch):
    monkeypatch.setattr(credentials, "_known_secrets", set())


@contextmanager
def as_in_format_6():
    """Masks by any part of a name, and knows no marks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(credentials, "is_secret_name", lambda name, _: re.search("password|secret|token|api_key", name))
        patch.setattr(credentials, "_BEARER", re.compile("(?!)"))
        patch.setattr(credentials, "_known_secrets", set())
        patch.setattr(signature, "_secret_marks", lambda target: {})
        patch.setattr(signature, "_is_choice", lambda annotation: False)
        yield


def leaks(*folders, printed=""):
    files = {name: content for folder in folders for name, content in contents(folder).items()}
    return [
        name for name, text in (files | {"printed": printed.encode()}).items() if re.search(b"s3cr3t|7373737", text)
    ]


@pytest.mark.parametrize("name", ORDINARY_NAMES.split())
def test_an_ordinary_name_is_not_masked(name):
    for value in ("text", ["text"], {"inner": "text"}, 4, 0.5, True, None):
        assert mask_secrets({name: value}) == {name: value}


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secrets_name_is_masked_at_any_depth(name):
    given = {"a": [{name: "text"}, {name: ["text", {"b": "text"}]}, {name: True}, {name: None}, {name: ""}]}
    masked = {"a": [{name: "***"}, {name: ["***", {"b": "***"}]}, {name: True}, {name: None}, {name: ""}]}
    assert mask_secrets(given) == masked


@pytest.mark.parametrize(
    ("given", "masked"),
    [
        ({"passwd": 1234, "max_token": 1234}, {"passwd": "***", "max_token": 1234}),
        (
            {"headers": {"Cookie": "a", "X-Key": "b", "Host": "c"}},
            {"headers": {"Cookie": "***", "X-Key": "***", "Host": "c"}},
        ),
        ({"headers": ["Authorization: Basic a", "Host: c"]}, {"headers": ["***", "Host: c"]}),
        ({"headers": [["Cookie", "a"], ["Host", "c"]]}, {"headers": [["Cookie", "***"], ["Host", "c"]]}),
        ({"headers": ["key", "label"], "login": "Bearer a"}, {"headers": ["key", "label"], "login": "***"}),
        ({"STREAMS": {"secret": {"NAME": "a"}}}, {"STREAMS": {"secret": {"NAME": "a"}}}),
    ],
)
def test_numbers_and_headers(given, masked):
    assert mask_secrets(given) == masked


def test_an_ordinary_setting_is_saved_and_may_not_change_on_resume(toy):
    settings = {"token_mixer": "maxpool", "pool_token": "last", "rare_token": "ohwx"}
    train(toy(*MIXER, "MODEL.ARGS", settings))
    assert config("output/toy/config.yaml").to_dict()["MODEL"]["ARGS"] == settings | {"licence": ""}
    assert Predictor("output/toy/model_final.pth").model.token_mixer == "maxpool"
    for name, other in {"token_mixer": "avgpool", "pool_token": "first", "rare_token": "sks"}.items():
        with pytest.raises(UserError, match=f"{name} was '{settings[name]}', and is now '{other}'"):
            train(toy(*MIXER, *LONGER, "MODEL.ARGS", settings | {name: other}))


def test_no_secret_reaches_a_file_the_log_or_a_tracker_and_a_renewed_one_resumes(toy, capsys, monkeypatch):
    monkeypatch.setattr(tracker, "SenderProcess", sender := MagicMock())

    def secrets(end):
        hooks = [{"NAME": "notify_more", "ARGS": LOGIN | {"webhook": f"s3cr3t-hook{end}", "pin": 7373737}}, "tracked"]
        nested = {"NAME": "wraps", "ARGS": {"inner": {"NAME": "stamp", "ARGS": {"licence": f"s3cr3t-nested{end}"}}}}
        return "HOOKS", hooks, "MODEL.ARGS.licence", f"s3cr3t-model{end}", "INPUT.TEST_TRANSFORMS", [nested]

    train(toy(*MIXER, *secrets(1), "CHECKPOINT.REMOTE", "output/mirror"))
    train(cfg := toy(*MIXER, *secrets(2), "CHECKPOINT.REMOTE", "output/mirror", *LONGER))
    assert evaluate(cfg)
    assert command("report", "output/toy", "--output", "output/report.html") == 0
    printed = "".join(capsys.readouterr())
    assert "Resuming at step 2" in printed
    assert "Its token is ***" in printed
    tracked = pickle.loads(sender.call_args.args[-1])[1].config
    exported = _describe_transform(cfg, cfg.INPUT.TEST_TRANSFORMS[0])
    assert tracked["HOOKS"][0]["ARGS"]["headers"] == {"Authorization": "***", "Accept": "text/plain"}
    assert exported["args"]["inner"]["ARGS"] == {"licence": "***"}
    assert leaks("output", printed=printed + str(tracked)) == []
    with pytest.raises(UserError, match=r"MODEL\.ARGS\.licence VALUE"):
        Predictor("output/toy/model_final.pth")


@pytest.mark.parametrize(
    "words",
    [
        ["HOOKS.0.ARGS.webhook", "s3cr3t-value", "SEED"],
        ["HOOKS", "[{NAME: notify, ARGS: {webhook: s3cr3t-value}"],
        ["HOOKS", "notify", "HOOKS.0.ARGS", "{webhook: s3cr3t-value"],
        ["HOOKS", "notify", "HOOKS.0.ARGS.pin", "s3cr3t-value" * 10],
        ["HOOKS", "notify", "HOOKS.0.ARGS.webhook", "s3cr3t-value", "HOOKS.0.NAME", "notify_more", "SEED", "x"],
    ],
)
def test_a_mistake_is_reported_without_the_secret(words, capsys):
    assert command("train", "--config", TOY, *MIXER, *words) == 2
    assert leaks(printed="".join(capsys.readouterr())) == []


def test_a_setting_that_format_6_masked_is_never_replaced_by_its_default(toy, capsys):
    with as_in_format_6():
        train(toy(*MIXER, *MAXPOOL))
    weights, needed = "output/toy/model_final.pth", r"MODEL\.ARGS\.token_mixer VALUE"
    assert torch.load(weights)["config"]["MODEL"]["ARGS"]["token_mixer"] == "***"
    for cfg in (toy(*MIXER, *LONGER), config("output/toy/config.yaml", *LONGER)):
        for action in (train, evaluate):
            with pytest.raises(UserError, match=needed):
                action(cfg)
    with pytest.raises(UserError, match=needed):
        Predictor(weights)

    assert Predictor(weights, overrides=MAXPOOL).model.token_mixer == "maxpool"
    for action in (evaluate, train):
        capsys.readouterr()
        assert action(toy(*MIXER, *MAXPOOL, *LONGER))
        assert "token_mixer was saved masked, so it cannot be checked. It is 'maxpool'" in capsys.readouterr().out
    assert config("output/toy/config.yaml").MODEL.ARGS.token_mixer == "maxpool"


def test_a_masked_argument_does_not_let_the_recipes_test_transforms_replace_the_weights(toy):
    def stamp(**arguments):
        return "INPUT.TEST_TRANSFORMS", [{"NAME": "stamp", "ARGS": arguments}]

    train(toy(*MIXER, *stamp(token_mixer="maxpool", licence="s3cr3t-value")))
    with pytest.raises(UserError, match=r"TEST_TRANSFORMS\.0\.ARGS\.licence VALUE"):
        evaluate(toy(*MIXER))
    Path("recipe.yaml").write_text(toy(*MIXER, *stamp(licence="s3cr3t-value")).dump())
    cfg = get_cfg()
    cfg.merge_from_file("recipe.yaml")
    Path("stamped").unlink()
    evaluate(cfg)
    assert Path("stamped").read_text() == "maxpool"


def test_secrets_that_format_6_stored_are_in_no_report_and_in_no_new_file(toy, capsys):
    hook = "HOOKS", {"NAME": "notify", "ARGS": LOGIN}
    with as_in_format_6():
        train(toy(*MIXER, *hook))
    assert leaks("output")
    capsys.readouterr()
    train(toy(*MIXER, "OUTPUT_DIR", "other"))
    assert command("report", "output/toy", "--output", "new/one.html") == 0
    assert command("report", "output/toy", "other", "--output", "new/two.html") == 0
    train(toy(*MIXER, *hook, *LONGER))
    assert leaks("new", printed="".join(capsys.readouterr())) == []
    assert not {"model_final.pth", "config.yaml"} & {file.name for file in leaks("output")}


@pytest.mark.slow
def test_a_sweep_over_secrets_names_them_nowhere():
    values = (
        "--set",
        "MODEL.ARGS.licence=s3cr3t-one,s3cr3t-two",
        "HOOKS",
        json.dumps({"NAME": "notify", "ARGS": LOGIN}),
    )
    result = visionrig("sweep", "--config", TOY, *MIXER, *values, "--seeds", 1, "--output", "out")
    assert result.returncode == 0, result.stdout
    assert len(list(Path("out").glob("*/seed_0/model_final.pth"))) == 2
    assert leaks("out", printed=result.stdout + str(list(Path("out").iterdir()))) == []
