"""The `Plan` that a task's rules fill in: a recipe, and the keys that change it, each with its reason."""

import math
from dataclasses import dataclass, field
from typing import Any

_STEPS_PER_ROOT = 30  # times the square root of the samples in an epoch
_CPU_STEPS, _GPU_STEPS = (300, 750), (600, 20_000)
_GPU_LENGTH, _GPU_BATCH = 4, 4  # how many times the CPU's steps and batch a GPU gets
_GPU_EVALUATIONS = 5


@dataclass
class Plan:
    """Describes a config that `plan` is to write.

    Attributes:
        base: a recipe's name, or a config file's absolute path.
        reason: why that one.
        settings: for each dotted key that changes it, the value and the reason.
        notes: further sentences for the head of the file, such as what another extra would add.
    """

    base: str
    reason: str
    settings: dict[str, tuple[Any, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any, reason: str) -> None:
        """Sets a dotted key to a value that YAML can hold."""
        self.settings[key] = value, reason

    def set_length(self, samples: float, batch: int, has_gpu: bool, cost: float = 1.0) -> None:
        """Sets the batch and the number of steps by the built-in rule.

        Args:
            samples: how many an epoch has.
            batch: the batch size that suits a CPU.
            cost: the time of a step on a CPU, against that of faster_rcnn_r18_small. A dearer model gets fewer steps.
        """
        steps = _STEPS_PER_ROOT * math.sqrt(samples)
        if has_gpu:
            steps = min(max(steps * _GPU_LENGTH, _GPU_STEPS[0]), _GPU_STEPS[1])
        else:
            steps = min(max(steps, _CPU_STEPS[0]) / max(cost, 1), _CPU_STEPS[1] / cost)
        steps, batch = 5 * max(round(steps / 5), 1), batch * (_GPU_BATCH if has_gpu else 1)
        self.set("SOLVER.IMS_PER_BATCH", batch, f"For a {'GPU' if has_gpu else 'CPU'}, at this input size.")
        limit = "" if has_gpu else " On a CPU the run is kept to minutes, so more steps usually score higher."
        self.set("SOLVER.MAX_ITER", steps, f"About {steps * batch / samples:,.1f} passes over the data.{limit}")
        count = _GPU_EVALUATIONS if has_gpu else 1
        self.set("TEST.EVAL_PERIOD", steps // count, f"{count} evaluations." if has_gpu else "Once, at the end.")
