"""A hook that prints a run's memory at every 200th step, as JSON in its last line."""

import atexit
import json

import psutil

from framework import HOOKS, Hook, Runner


@HOOKS.register("memory")
class Memory(Hook):
    """In MiB: the process's resident size, and its workers' private memory."""

    def __init__(self) -> None:
        self.samples: list[float] = []
        atexit.register(lambda: print(json.dumps({"mib": self.samples})))

    def after_train_iter(self, runner: Runner) -> None:
        if runner.steps_done % 200 == 0:
            process = psutil.Process()
            used = process.memory_info().rss + sum(child.memory_full_info().uss for child in process.children())
            self.samples.append(round(used / 2**20, 1))
