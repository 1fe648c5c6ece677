"""The command in a new process that has its libraries imported already, which is most of a short run's time."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torchvision", "torch.distributed.fsdp", "tensorboard.summary", __name__])


def visionrig(*arguments, timeout=300):
    """As `subprocess.run`, with both streams in `stdout`. Ranks and a sweep's runs are forked, and not spawned."""
    from tests.tiers import require_slow_marker  # not into the fork server, which has no use for pytest

    require_slow_marker()
    arguments = list(map(str, arguments))
    with tempfile.NamedTemporaryFile("r") as printed:
        process = _CONTEXT.Process(target=_run, args=(arguments, dict(os.environ), Path.cwd(), printed.name))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            os.killpg(process.pid, signal.SIGKILL)
            raise subprocess.TimeoutExpired(arguments, timeout, printed.read())
        return subprocess.CompletedProcess(arguments, process.exitcode, printed.read())


def _run(arguments, variables, folder, printed):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    with open(printed, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())

    from framework.cli import main
    from framework.distributed import launch

    def as_if_spawned(*arguments, run_rank=launch._run_rank):
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_rank(*arguments)

    launch._START_METHOD, launch._run_rank = "fork", as_if_spawned
    if arguments[0] == "sweep":
        from framework.workbench.sweep import pool

        pool._START_METHOD = "fork"
    sys.exit(main(arguments))
