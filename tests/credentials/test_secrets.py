"""Files that are made to be shared hold no secret, and no local path."""

import base64
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from framework import HOOKS, MODELS, Hook, Predictor, UserError, train
from framework.credentials.masking import mask_secrets
from framework.eval_only import evaluate
from framework.io.http import fetch
from tests.digits import command, contents, on_digits, write_digits
from tests.runs import config, final_weights, sabotage

ToyNet = MODELS.entries()["toy_net"].target

TOKEN, KEY = "t0ken-in-the-url", "key-of-the-tracker"


@pytest.fixture
def with_secrets(server):
    """Returns the overrides of a run that has both kinds, for a token and a key."""
    keys = []

    @HOOKS.register("tracker")
    class Tracker(Hook):
        def __init__(self, api_key: str, max_tokens: int = 5):
            keys.append(api_key)

        def before_run(self, runner):
            runner.logger.info(f"Logging in with {keys[-1]}")

    torch.save(ToyNet(3).state_dict(), content := io.BytesIO())
    server.files[f"/w.pth?token={TOKEN}"] = content.getvalue()

    def overrides(token=TOKEN, key=KEY):
        hooks = [{"NAME": "tracker", "ARGS": {"api_key": key}}, sabotage("raise", step=8, marker="failed")[1]]
        return "MODEL.WEIGHTS", f"{server.url}/w.pth?token={token}", "HOOKS", hooks, "CHECKPOINT.REMOTE", "mirror"

    overrides.keys = keys
    return overrides


def test_no_file_and_no_message_has_a_secret_and_renewed_ones_resume(toy, with_secrets, capsys):
    with pytest.raises(ZeroDivisionError):
        train(toy(*with_secrets()))
    train(toy(*with_secrets("renewed-token", "renewed-key")))
    assert with_secrets.keys == [KEY, "renewed-key"]
    assert command("report", "output/toy", "--output", "output/report.html") == 0

    files = contents("output") | contents("mirror") | {"printed": "".join(capsys.readouterr()).encode()}
    assert b"Resuming at step 5" in files["printed"]
    assert len(files) > 25
    secrets = [each.encode() for each in (TOKEN, KEY, "renewed-")]
    assert [name for name, content in files.items() if any(secret in content for secret in secrets)] == []
    assert config("output/toy/config.yaml").HOOKS[0].ARGS == {"api_key": "***", "max_tokens": 5}


def test_a_masked_value_that_is_needed_is_refused_with_its_key(toy, with_secrets):
    with pytest.raises(ZeroDivisionError):
        train(toy(*with_secrets()))
    own, key = "output/toy/config.yaml", ("HOOKS.0.ARGS.api_key", KEY)
    with pytest.raises(UserError, match=r"Add it to the command: HOOKS\.0\.ARGS\.api_key VALUE"):
        train(config(own))
    with pytest.raises(UserError, match=r"Add it to the command: MODEL\.WEIGHTS VALUE"):
        train(config(own, *key, "OUTPUT_DIR", "repeated", "CHECKPOINT.REMOTE", ""))
    assert train(config(own, *key))  # a resume has no need of the first weights


@pytest.mark.parametrize(
    ("given", "masked"),
    [
        ("https://me:p@ss/w@host/w.pth", "https://***@host/w.pth"),
        ("https://ghp_abc@host/w.pth?X-Amz-Signature=1&b=2", "https://***@host/w.pth?***"),
        ("hf://owner/repo@v1/w.pth", "hf://owner/repo@v1/w.pth"),
        ("http://host:8080/a@b.pth", "http://host:8080/a@b.pth"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ({"HF_Token": "a", "db": {"password": ["b"]}}, {"HF_Token": "***", "db": {"password": ["***"]}}),
        ({"class_token": True, "num_tokens": 4, "secret": ""}, {"class_token": True, "num_tokens": 4, "secret": ""}),
    ],
)
def test_what_counts_as_a_secret(given, masked):
    assert mask_secrets(given) == masked


def test_a_urls_name_and_password_are_sent_and_not_shown(server):
    server.files["/w"] = b"weights"
    fetch(server.url.replace("://", "://me:hunter2@") + "/w", Path("w"))
    assert server.authorization == "Basic " + base64.b64encode(b"me:hunter2").decode()
    with pytest.raises(UserError, match="404") as raised:
        fetch(server.url.replace("://", "://me:hunter2@") + "/gone", Path("gone"))
    assert "hunter2" not in str(raised.value)


def test_weights_and_reports_hold_no_absolute_path(tmp_path, tmp_path_factory):
    write_digits(data := tmp_path_factory.mktemp("private") / "digits")
    train(on_digits("DATASETS.ROOT", data, "OUTPUT_DIR", "first"))
    train(
        on_digits("DATASETS.ROOT", data, "MODEL.WEIGHTS", "first/model_final.pth", "CHECKPOINT.DIR", data.parent / "c")
    )
    assert command("report", tmp_path / "run", "--output", "one.html") == 0
    assert command("report", "first", "run", "--output", "two.html") == 0
    for file in ("run/model_final.pth", "run/model_best.pth", "one.html", "two.html"):
        assert bytes(tmp_path_factory.getbasetemp()) not in Path(file).read_bytes(), file
    assert "first/model_final.pth" in json.dumps(torch.load("run/model_final.pth")["config"])


def test_a_model_that_needs_a_file_predicts_once_that_is_given_again(toy, tmp_path_factory, monkeypatch):
    @MODELS.register("reads_a_file")
    class ReadsAFile(ToyNet):
        def __init__(self, num_classes: int, table: Path):
            super().__init__(int(table.read_text()))

    (table := tmp_path_factory.mktemp("private") / "table.txt").write_text("3")
    for name, path in (("far", table), ("near", shutil.copy(table, "."))):
        train(toy("MODEL", {"NAME": "reads_a_file", "ARGS": {"table": path}}, "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", name))
    assert Predictor("near/model_final.pth").classes
    with pytest.raises(UserError, match=r"MODEL\.ARGS\.table VALUE"):
        Predictor("far/model_final.pth")
    model = Predictor("far/model_final.pth", overrides=["MODEL.ARGS.table", table]).model
    torch.testing.assert_close(dict(model.state_dict()), dict(final_weights("far")), check_device=False)
    own = config("near/config.yaml")
    monkeypatch.chdir(table.parent.parent)
    assert evaluate(own)


def test_a_report_can_leave_out_the_validation_images(toy):
    train(toy("SOLVER.MAX_ITER", 1))
    for name, flags in (("with.html", ()), ("without.html", ("--no-images",))):
        assert command("report", "output/toy", "--output", name, *flags) == 0
    assert ["data:image" in Path(name).read_text() for name in ("with.html", "without.html")] == [True, False]
