"""Times recipes on a GPU against the plain loop, once each has settled into its pace."""

import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchvision import models

from benchmarks.runs import TRAIN_NET
from benchmarks.speed.comparison.rows import OURS, PLAIN, TUNED
from benchmarks.speed.comparison.trial import Figures, rates_between_lines, summary
from framework.distributed.cores import usable_cores
from framework.solver.precision import choose_precision

UNCACHED = "Visionrig, no cache"

_SPANS = 3


@dataclass(frozen=True)
class Timing:
    """How one recipe is timed. A trial warms up for one span of steps, and then three more are timed.

    Attributes:
        span: the steps in a span. Workers deliver in bursts, so it should be a multiple of their number.
        cached_span: the same for Visionrig's defaults, whose steps may be far shorter.
        plain_workers: the plain loop's workers, as a share of the cores.
        longest_side: in place of a detector's own, unless it is 0.
    """

    recipe: str
    backbone: str
    batch_size: int
    span: int
    cached_span: int
    plain_workers: float
    longest_side: int = 0

    def measure(self, data: Path) -> Figures:
        """Returns each contender's rate and its ratio to the plain loop's, on the dataset in `data`."""
        _write_random_weights(self.backbone, data)
        trials = {
            OURS: lambda: self._ours(data, self.cached_span),
            UNCACHED: lambda: self._ours(data, self.span, "DATALOADER.CACHE", False),
            PLAIN: lambda: self._plain(data),
            TUNED: lambda: self._plain(data, "--tuned"),
        }
        if self.cached_span == self.span:
            del trials[UNCACHED]
        contenders = {}
        for name, trial in trials.items():
            contenders[name] = trial()
            print(f"  {self.recipe}, {name}: {contenders[name]}", flush=True)
        for figures in contenders.values():
            figures["ratio"] = round(figures["rate"]["median"] / contenders[PLAIN]["rate"]["median"], 3)
        return {"batch_size": self.batch_size, "precision": _precision(), "contenders": contenders}

    def _ours(self, data: Path, span: int, *overrides: object) -> Figures:
        steps = _line_steps(span)
        with tempfile.TemporaryDirectory(dir=data) as folder:
            command = [TRAIN_NET, "--config", self.recipe, "--data", data, "OUTPUT_DIR", folder]
            command += ["INPUT.MAX_SIZE_TRAIN", self.longest_side] if self.longest_side else []
            command += ["MODEL.BACKBONE.WEIGHTS", data / f"{self.backbone}.safetensors", "DATASETS.TEST", "[]"]
            command += ["SOLVER.IMS_PER_BATCH", self.batch_size, "SOLVER.MAX_ITER", steps[-1]]
            command += ["SOLVER.CHECKPOINT_PERIOD", steps[-1], "LOG_INTERVAL", min(span, 16), *overrides]
            rates = rates_between_lines(command, self.batch_size, steps)
            lines = map(json.loads, Path(folder, "metrics.jsonl").read_bytes().splitlines())
            waits = [line["data_wait_share"] for line in lines if "data_wait_share" in line and line["iter"] > span]
        return {"rate": summary(rates), "steps": _SPANS * span, "waited": round(statistics.mean(waits), 4)}

    def _plain(self, data: Path, *options: str) -> Figures:
        steps, workers = _line_steps(self.span), max(1, round(self.plain_workers * usable_cores()))
        command = ["-m", "benchmarks.speed.comparison.plain_loop", self.recipe, "--data", data, "--workers", workers]
        command += ["--epochs", steps[-1], "--steps", steps[-1], "--log-interval", min(self.span, 16)]
        command += ["--batch-size", self.batch_size, "--longest-side", self.longest_side, *options]
        command += ["--precision", _precision()]
        rates = rates_between_lines(command, self.batch_size, steps)
        return {"rate": summary(rates), "steps": _SPANS * self.span, "workers": workers}


def _line_steps(span: int) -> list[int]:
    return [span * number for number in range(1, _SPANS + 2)]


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
