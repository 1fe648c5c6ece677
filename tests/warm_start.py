"""Python in a new process that has the libraries imported already, which is most of a short run's time.

Nothing of `framework` is imported beforehand, so PYTHONPATH can name another version of it. A variable that Python or
torch reads as it starts has no effect: a test of one needs a new interpreter.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

_LIBRARIES = [
    *("torchvision.transforms.v2", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"),
    *("tensorboard.summary", "safetensors.torch", "filelock", "msgspec", "psutil", "tqdm", "yacs.config"),
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_LIBRARIES)


def visionrig(*arguments, env=None, timeout=300):
    """As `subprocess.run`, with both streams in `stdout`. Ranks and a sweep's runs are forked, and not spawned."""
    return _in_new_process(_run_command, arguments, env or {}, timeout)


def warm_python(*arguments, env=None, timeout=300):
    """As `tests.runs.python`, for a script, `-m` or `-c`."""
    return _in_new_process(_run_python, arguments, env or {}, timeout)


def _in_new_process(function, arguments, env, timeout):
    from tests.tiers import require_slow_marker  # not into the new process, which has no use for pytest

    require_slow_marker()
    arguments, variables = list(map(str, arguments)), {**os.environ, **env}
    with tempfile.NamedTemporaryFile("r") as printed:
        process = _CONTEXT.Process(target=_start, args=(function, arguments, variables, Path.cwd(), printed.name))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            os.killpg(process.pid, signal.SIGKILL)
            raise subprocess.TimeoutExpired(arguments, timeout, printed.read())
        return subprocess.CompletedProcess(arguments, process.exitcode, printed.read())


def _start(function, arguments, variables, folder, printed):
    gc.freeze()  # or a collection goes through the libraries, and so copies their pages
    multiprocessing.set_start_method(None, force=True)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.dont_write_bytecode = False
    with open(printed, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(arguments)


def _run_python(arguments):
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, os.getcwd())  # not "", which spawning replaces with the folder where pytest started
            exec(code, vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")


def _run_command(arguments):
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
