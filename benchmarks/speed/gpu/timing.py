"""Times recipes on a GPU against the plain loop, once each has settled into its pace."""

import json
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchvision import models

from benchmarks.runs import TRAIN_NET, is_simulated
from benchmarks.speed.comparison.rows import OURS, PLAIN, TUNED
from benchmarks.speed.comparison.trial import Figures, rates_between_lines, summary
from benchmarks.speed.gpu.generated_coco import write_split
from framework.distributed.cores import usable_cores
from framework.solver.precision import choose_precision

UNCACHED, COMPILED = "Visionrig, no cache", "Visionrig, compiled"

_SPANS = 3
_CACHED_SPANS = 8  # with the image cache a classifier's steps are far shorter, so a span has this many times as many
_MOST_WAITED = 0.05  # the share of its time that the classifier may wait for data
# A detector's images all have one size, so that there is one shape to compile for.
_IMAGE_SIZE, _SHORT_SIDE = (640, 480), 800


@dataclass(frozen=True)
class Timing:
    """How one recipe is timed. A trial warms up for a span of steps, is timed for three, and then traces a few steps.

    Attributes:
        span: the steps in a span. Workers deliver in bursts, so it should be a multiple of their number.
        contenders: the first is the plain loop, which the others are compared with.
        target: the ratio that the second contender is to reach, or 0 for none.
    """

    recipe: str
    batch_size: int
    span: int
    contenders: tuple[str, ...]
    target: float = 0

    def measure(self, data: Path) -> Figures:
        """Generates a dataset in `data`, and returns each contender's figures on it. It prints them as they come."""
        if is_simulated():
            contenders = tuple(name for name in self.contenders if name != UNCACHED)
            return replace(self, batch_size=2 if self._is_classifier else 1, span=1, contenders=contenders)._run(data)
        return self._run(data)

    @property
    def _is_classifier(self) -> bool:
        return self.recipe == "coco_r18"

    @property
    def _backbone(self) -> str:
        return "resnet18" if self._is_classifier else "resnet50"

    def _run(self, data: Path) -> Figures:
        images, copies = (8, 2) if is_simulated() else (2048, 16) if self._is_classifier else (512, 8)
        write_split(data, "train2017", images, copies, None if self._is_classifier else _IMAGE_SIZE)
        _write_random_weights(self._backbone, data)
        found: dict[str, Figures] = {}
        for name in self.contenders:
            with tempfile.TemporaryDirectory(dir=data) as folder:
                trial = self._plain if name in (PLAIN, TUNED) else self._ours
                found[name] = figures = trial(name, data, Path(folder))
            figures["ratio"] = round(figures["rate"]["median"] / found[PLAIN]["rate"]["median"], 3)
            print(
                f"  {name}: {figures['rate']['median']} images a second, {figures['ratio']}× the plain loop. "
                f"A step takes {figures['wall_ms']} ms, and its kernels {figures['kernel_ms']} ms.",
                flush=True,
            )
        row = {"recipe": self.recipe, "batch_size": self.batch_size, "precision": _precision(), "contenders": found}
        if not self.target or is_simulated():
            return row
        ours = found[self.contenders[1]]
        is_fed = not self._is_classifier or ours["waited"] < _MOST_WAITED
        return row | {"target": self.target, "met": ours["ratio"] >= self.target and is_fed}

    def _ours(self, name: str, data: Path, folder: Path) -> Figures:
        is_cached = self._is_classifier and name == OURS and not is_simulated()
        steps = _line_steps(span := self.span * _CACHED_SPANS if is_cached else self.span)
        last = steps[-1] + _traced_steps()
        profiler = {"NAME": "profiler", "ARGS": {"start": steps[-1], "steps": _traced_steps()}}
        command = [TRAIN_NET, "--config", self.recipe, "--data", data, "OUTPUT_DIR", folder, "HOOKS", [profiler]]
        command += ["MODEL.BACKBONE.WEIGHTS", data / f"{self._backbone}.safetensors", "DATASETS.TEST", "[]"]
        command += ["SOLVER.IMS_PER_BATCH", self.batch_size, "SOLVER.MAX_ITER", last, "SOLVER.CHECKPOINT_PERIOD", last]
        command += ["LOG_INTERVAL", min(span, 16), *self._overrides(name)]
        figures = self._figures(command, steps, folder / "profile" / "trace_rank0.json")
        lines = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
        waits = [
            line["data_wait_share"] for line in lines if "data_wait_share" in line and span < line["iter"] <= steps[-1]
        ]
        return figures | {"waited": round(statistics.mean(waits), 4)}

    def _overrides(self, name: str) -> list[object]:
        overrides: list[object] = [] if self._is_classifier else ["INPUT.MIN_SIZE_TRAIN", _short_side()]
        if name == UNCACHED:
            overrides += ["DATALOADER.CACHE", False]
        if name == COMPILED and not is_simulated():  # the simulated GPU has no torch.compile
            overrides += ["MODEL.COMPILE", "reduce-overhead"]
        if "rcnn" in self.recipe and is_simulated():  # Triton's interpreter is slow
            overrides += ["MODEL.ARGS.regions_per_image", 8]
        return overrides

    def _plain(self, name: str, data: Path, folder: Path) -> Figures:
        steps, trace = _line_steps(self.span), folder / "trace.json"
        workers = 1 if is_simulated() else max(1, usable_cores() // (1 if self._is_classifier else 2))
        command = ["-m", "benchmarks.speed.comparison.plain_loop", self.recipe, "--data", data, "--workers", workers]
        command += ["--epochs", (last := steps[-1] + _traced_steps()), "--steps", last]
        command += ["--trace", trace, "--trace-after", steps[-1], "--log-interval", min(self.span, 16)]
        command += ["--batch-size", self.batch_size, "--precision", _precision()]
        if not self._is_classifier:
            command += ["--short-side", _short_side()]
        if name == TUNED:
            command.append("--tuned")
        return self._figures(command, steps, trace) | {"workers": workers}

    def _figures(self, command: list[object], steps: list[int], trace: Path) -> Figures:
        rate = summary(rates_between_lines(command, self.batch_size, steps))
        return {
            "rate": rate,
            "steps": steps[-1] - steps[0],
            "wall_ms": round(1000 * self.batch_size / rate["median"], 2),
            "kernel_ms": round(kernel_milliseconds(trace) / _traced_steps(), 2),
        }


def kernel_milliseconds(trace: Path) -> float:
    """Returns the time of all GPU kernels in a torch.profiler trace. Copies do not count."""
    events = json.loads(trace.read_bytes())["traceEvents"]
    return sum(event["dur"] for event in events if event.get("cat") == "kernel") / 1000


def _line_steps(span: int) -> list[int]:
    return [span * number for number in range(1, _SPANS + 2)]


def _traced_steps() -> int:
    return 1 if is_simulated() else 4


def _short_side() -> int:
    return 24 if is_simulated() else _SHORT_SIDE


def _precision() -> str:
    """The plain loop has no loss scaling, so on a GPU without bf16 it trains in fp32."""
    return "bf16" if choose_precision("auto", torch.device("cuda")).name == "bf16" else "fp32"


def _write_random_weights(name: str, data: Path) -> None:
    """Stands in for ImageNet's, with no network. Each block's branch is damped, or frozen norms would overflow."""
    torch.manual_seed(0)
    network = models.get_model(name, zero_init_residual=True)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.data.clamp_(min=0.1)
    save_file(network.state_dict(), data / f"{name}.safetensors")
