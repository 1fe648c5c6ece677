"""CHECKPOINT.REMOTE, against moto's S3 server and against a folder."""

import os
import shutil
import signal
import urllib.request
from pathlib import Path

import fsspec
import pytest
import torch

from benchmarks.reliability.kills import differences
from framework import UserError, train
from framework.checkpoint.remote.store import Remote
from tests.processes import free_port, has_printed, in_background, wait_until
from tests.runs import (
    NOISY,
    STACKED,
    TOY,
    TRAIN_NET,
    config,
    final_weights,
    sabotage,
    train_net,
    train_on_hosts,
    train_reference,
)

# `make gpu-check` collects this file on machines without them.
boto3, moto_server = pytest.importorskip("boto3"), pytest.importorskip("moto.server")

SECRET = "do-not-print-this-secret"
REMOTE = ("CHECKPOINT.REMOTE", "s3://runs/a b/ü")


class S3:
    """moto keeps its objects when its server stops."""

    def __init__(self):
        self.port = free_port()
        self.url, self.server = f"http://127.0.0.1:{self.port}", None

    def start(self):
        self.server = moto_server.ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()

    def stop(self):
        if self.server:
            self.server.stop()
            self.server._server.server_close()
        self.server = None

    def names(self):
        listed = boto3.client("s3").list_objects_v2(Bucket="runs").get("Contents", [])
        return sorted(entry["Key"].removeprefix("a b/ü/") for entry in listed)

    def checkpoints(self):
        return [name.removeprefix("checkpoints/") for name in self.names() if name.startswith("checkpoints/")]


@pytest.fixture
def s3(monkeypatch):
    store = S3()
    variables = {"ENDPOINT_URL": store.url, "ACCESS_KEY_ID": "an-access-key", "SECRET_ACCESS_KEY": SECRET}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    store.start()
    urllib.request.urlopen(urllib.request.Request(f"{store.url}/moto-api/reset", method="POST")).close()
    boto3.client("s3").create_bucket(Bucket="runs")
    yield store
    store.stop()


def assert_as_undisturbed(toy):
    train_reference(toy(*NOISY, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_on_an_empty_disk(s3, toy):
    command = ("--config", TOY, *NOISY, *REMOTE, *sabotage("sleep", step=13, marker="asleep"))
    with in_background(TRAIN_NET, *command):
        wait_until(lambda: "step_00000012.pth" in s3.checkpoints())
    shutil.rmtree("output")
    printed = train_net(*command)
    assert "Resuming at step 12" in printed
    assert_as_undisturbed(toy)
    assert len(s3.checkpoints()) <= 3
    assert {"checkpoints/step_00000020.pth", "model_final.pth", "metrics.jsonl"} <= set(s3.names())
    kept = [printed.encode(), *(file.read_bytes() for file in Path("output").rglob("*") if file.is_file())]
    assert not any(SECRET.encode() in content for content in kept)


@pytest.mark.slow
def test_an_outage_stops_no_training_and_the_run_ends_only_once_it_is_over(s3, toy, capsys):
    hooks = ("HOOKS", "dawdles")
    with in_background(TRAIN_NET, "--config", TOY, *NOISY, *REMOTE, *hooks) as run:
        wait_until(s3.checkpoints)
        s3.stop()
        Path("hurry").touch()
        wait_until(has_printed("The final weights are in"))
        wait_until(has_printed("WARNING: The upload to s3://runs"))
        assert run.poll() is None
        s3.start()
        assert run.wait(100) == 0
    assert SECRET not in Path("printed.txt").read_text()
    shutil.rmtree("output")
    train(toy(*NOISY, *REMOTE, *hooks))
    assert "is finished, at step 20" in "".join(capsys.readouterr())
    assert_as_undisturbed(toy)


def test_an_outage_that_lasts_fails_the_run_and_the_same_command_uploads_it(s3, toy, monkeypatch):
    settings = (*NOISY, *REMOTE, "CHECKPOINT.REMOTE_TIMEOUT", 0)
    train(toy(*settings, "SOLVER.MAX_ITER", 4))
    s3.stop()
    with pytest.raises(UserError, match="finished and saved on this machine"):
        train(toy(*settings))
    with pytest.raises(UserError, match="does not start afresh"):
        train(toy(*settings, "OUTPUT_DIR", "empty"))
    s3.start()
    train(toy(*settings))
    assert s3.checkpoints()[-1] == "step_00000020.pth"


@pytest.mark.slow
def test_a_signal_uploads_the_step_that_it_saves(s3):
    train_net("--config", TOY, *REMOTE, *sabotage("terminate", step=7), status=128 + signal.SIGTERM)
    assert s3.checkpoints()[-1] == "step_00000007.pth"


def run_sharded_on_two_hosts(*settings, disks=("disk_0", "disk_1")):
    meeting = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = ("--config", STACKED, "DISTRIBUTED.STRATEGY", "fsdp", *settings, "OUTPUT_DIR")
    train_on_hosts(*(((*command, disk), meeting | {"RANK": str(rank)}) for rank, disk in enumerate(disks)))


@pytest.mark.slow
@pytest.mark.parametrize("disks", [("shared", "shared"), ("disk_0", "disk_1")])
def test_a_store_that_is_slower_than_the_checkpoints_still_gets_whole_ones(disks):
    saving = ("CHECKPOINT", "{REMOTE: mirror, KEEP: 1}", "SOLVER.CHECKPOINT_PERIOD", 1, "HOOKS", "slow_store")
    run_sharded_on_two_hosts(*saving, disks=disks)
    assert int(Path("whole_in_time").read_text()) >= 1
    assert {file.parts[2] for file in Path("mirror").glob("checkpoints/*/*")} == {"step_00000020"}
    assert not list(Path().glob("*/checkpoints/.sending*"))


@pytest.mark.slow
def test_shards_on_two_hosts_disks_make_one_checkpoint_and_half_of_one_is_never_chosen(s3, capsys):
    for steps in (5, 10):
        run_sharded_on_two_hosts(*REMOTE, "SOLVER.MAX_ITER", steps)
    assert {file.name for file in Path("disk_1").rglob("*.distcp")} == {"__1_0.distcp"}
    assert [name.rpartition("/")[2] for name in s3.checkpoints()].count("state.pth") == 2

    boto3.client("s3").delete_object(Bucket="runs", Key="a b/ü/checkpoints/step_00000010/state.pth")
    train(config(STACKED, *REMOTE))
    assert "Resuming at step 5" in capsys.readouterr().out
    train(config(STACKED, "OUTPUT_DIR", "one"))
    torch.testing.assert_close(final_weights(), final_weights("one"), atol=1e-5, rtol=0)


def test_a_missing_bucket_is_refused_before_training_and_not_made(s3, toy):
    with pytest.raises(UserError, match="that its bucket exists"):
        train(toy("CHECKPOINT.REMOTE", "s3://rnus/a"))
    assert [bucket["Name"] for bucket in boto3.client("s3").list_buckets()["Buckets"]] == ["runs"]


def test_a_half_written_or_damaged_copy_in_a_folder_is_passed_over(toy, capsys):
    remote = ("CHECKPOINT.REMOTE", Path("mirror").absolute().as_uri())
    for steps in (8, 16, 20):
        train(toy(*remote, "SOLVER.MAX_ITER", steps, "SOLVER.CHECKPOINT_PERIOD", 50))
    shutil.rmtree("output")
    newest, damaged = (Path(f"mirror/checkpoints/step_000000{step}.pth") for step in (20, 16))
    newest.rename(f"{newest}.partial")
    damaged.write_bytes(damaged.read_bytes()[:-100])
    capsys.readouterr()
    train(toy(*remote))
    printed = capsys.readouterr().out
    assert "step_00000016.pth is damaged" in printed
    assert "Resuming at step 8" in printed
    train_reference(toy("OUTPUT_DIR", "undisturbed"))
    torch.testing.assert_close(final_weights(), final_weights("undisturbed"), rtol=0, atol=0)


def test_the_remote_mends_a_machine_whose_checkpoints_are_all_damaged(toy):
    train(toy(*NOISY, "CHECKPOINT.REMOTE", "mirror"))
    for file in Path("output/toy/checkpoints").iterdir():
        file.write_bytes(b"")
    train(toy(*NOISY, "CHECKPOINT.REMOTE", "mirror"))
    assert_as_undisturbed(toy)


@pytest.mark.parametrize("has_own_checkpoint", [False, True])
def test_another_runs_remote_is_refused_and_left_alone(toy, has_own_checkpoint):
    train(toy("CHECKPOINT.REMOTE", "mirror", "OUTPUT_DIR", "other", "SOLVER.MAX_ITER", 2))
    files = {path: path.read_bytes() for path in Path("mirror").rglob("*") if path.is_file()}
    if has_own_checkpoint:
        train(toy("SEED", 1, "SOLVER.MAX_ITER", 5))
    with pytest.raises(UserError, match=r"(?s)holds another run.*SEED was 0.*CHECKPOINT.REMOTE of its own"):
        train(toy("CHECKPOINT.REMOTE", "mirror", "SEED", 1))
    assert {path: path.read_bytes() for path in Path("mirror").rglob("*") if path.is_file()} == files


def test_a_folder_that_another_run_wrote_itself_is_no_remote(toy):
    train(toy("OUTPUT_DIR", "other", "SOLVER.MAX_ITER", 2))
    with pytest.raises(UserError, match="files that were not mirrored there"):
        train(toy("CHECKPOINT.REMOTE", "other"))


@pytest.mark.slow
@pytest.mark.parametrize("url", [f"s3://key:a/{SECRET}@runs/a", f"az://runs/a?sig={SECRET}"])
def test_credentials_in_the_url_are_refused_and_not_shown(url):
    printed = train_net("--config", TOY, "CHECKPOINT.REMOTE", url, status=2)
    assert "through the environment" in printed
    assert SECRET not in printed
    assert os.listdir() == []


def test_a_librarys_message_loses_its_credentials(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"password": "from-a-file"})
    error = OSError("from-the-environment from-a-file http://me:typed@host/x?Signature=signed")
    assert Remote("s3://runs").describe(error) == "OSError: *** *** http://***@host/x?***"


def test_an_unknown_protocol_is_named(toy):
    with pytest.raises(UserError, match="s4://runs cannot be opened"):
        train(toy("CHECKPOINT.REMOTE", "s4://runs"))
