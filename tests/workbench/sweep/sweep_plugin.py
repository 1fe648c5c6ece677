"""Hooks for the tests of sweeps."""

import json
import math
import os
import signal
import time
from pathlib import Path
from typing import Annotated

from framework import HOOKS, Hook, Supplied, Validator
from framework.distributed.cores import usable_cores


@HOOKS.register("notes_start", affects_training=False)
class NotesStart(Hook):
    """Adds a line to `starts`. With `meet`, it then waits until that many runs have started."""

    def __init__(self, output_dir: Path, meet: int = 0):
        self.name, self.meet = "/".join(output_dir.parts[-2:]), meet

    def before_run(self, runner):
        facts = {"run": self.name, "step": runner.steps_done, "pid": os.getpid(), "cores": usable_cores()}
        with open("starts", "a") as file:
            print(json.dumps(facts | {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}), file=file)
        deadline = time.monotonic() + 120
        while len(Path("starts").read_text().splitlines()) < self.meet:
            assert time.monotonic() < deadline, "the others never started"
            time.sleep(0.05)


@HOOKS.register("ends_sweep", affects_training=False)
class EndsSweep(Hook):
    """Signals the sweep that started this run, as the file `plot` says: in which start, at which step, and how."""

    def before_train_iter(self, runner):
        plot = json.loads(Path("plot").read_text()) if Path("plot").exists() else {}
        step, how = plot.get(str(len(Path("starts").read_text().splitlines())), (None, None))
        if step != runner.iter:
            return
        time.sleep(0.2)  # for the checkpoint that is being written
        if how == "kill_all":
            os.killpg(os.getppid(), signal.SIGKILL)  # the tests' sweep leads a process group of its own
        os.kill(os.getppid(), signal.SIGKILL if how == "kill_sweep" else signal.SIGTERM)
        while not runner._received:
            time.sleep(0.01)


@HOOKS.register("known_error")
class KnownError(Hook):
    """Adds the result `error`, which is least at x = 0.3 and the colour red.

    With the file `patient`, a run with an error over 50 waits at its third step until it is stopped.
    """

    def __init__(self, validator: Annotated[Validator, Supplied()], x: float = 1.0, colour: str = "red", n: int = 1):
        self.error = abs(math.log10(x / 0.3)) + 100 * (colour != "red")
        validator.add_results(lambda runner: {"error": self.error + 1 / runner.steps_done}, {"error": "min"})

    def before_train_iter(self, runner):
        deadline = time.monotonic() + 120
        while runner.iter == 2 and self.error > 50 and Path("patient").exists() and not runner._received:
            assert time.monotonic() < deadline, "it was never stopped"
            time.sleep(0.01)
