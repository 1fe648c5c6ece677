import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from framework import UserError
from framework.checkpoint import lock


def take_in_another_thread(cfg):
    def take():
        with lock.lock_run_folders(cfg):
            pass

    with ThreadPoolExecutor() as pool:
        pool.submit(take).result()


def test_the_lock_lasts_until_the_outermost_block_ends(toy, monkeypatch):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.01)
    with lock.lock_run_folders(cfg := toy()):
        with lock.lock_run_folders(cfg):
            pass
        with pytest.raises(UserError, match=f"in use by another run: process {os.getpid()} on"):
            take_in_another_thread(cfg)
    take_in_another_thread(cfg)
    assert not Path("output/toy/.lock").exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(toy, monkeypatch, caplog, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    with lock.lock_run_folders(toy()):
        assert "nothing keeps a second run out" in caplog.text
