"""Listing the checkpoints, which the upload does while the writer deletes old ones."""

import os

import pytest

from framework.checkpoint import store as store_module
from framework.checkpoint.store import CheckpointStore


@pytest.mark.parametrize("before", ["_is_ours", "is_intact"])
def test_a_checkpoint_that_is_deleted_during_the_listing_is_left_out(tmp_path, monkeypatch, before):
    store = CheckpointStore(tmp_path)
    store.save({"training": {"iter": 2}}, keep=2)
    old = store.path_of(1)
    old.write_bytes(store.path_of(2).read_bytes()[:100])
    check = getattr(store_module, before)

    def delete_and_check(file):
        old.unlink(missing_ok=True)
        return check(file)

    monkeypatch.setattr(store_module, before, delete_and_check)
    assert store.paths() == {2: store.path_of(2)}


def test_two_hosts_may_delete_one_sharded_checkpoint_at_once(tmp_path, monkeypatch):
    store, scandir = CheckpointStore(tmp_path), os.scandir
    (old := store.path_of(1, is_sharded=True)).mkdir()

    def delete_and_list(folder):
        if os.fspath(folder) == str(old):
            old.rmdir()
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", delete_and_list)
    store.keep_only([2], store.path_of(2, is_sharded=True))
    assert not old.exists()
