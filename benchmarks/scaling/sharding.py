"""Measures what each of two processes holds of ResNet-101 and its AdamW state, under ddp and under fsdp."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import framework as vr
from benchmarks.runs import TRAIN_NET, write_record
from benchmarks.scaling import noise

MAX_RATIO, STEPS = 0.6, 3


@vr.HOOKS.register("held_memory")
class HeldMemory(vr.Hook):
    """Counts the storage behind the tensors, so a slice that keeps its whole tensor alive counts in full."""

    def __init__(self, output_dir: Path) -> None:
        self._folder = output_dir

    def after_train_iter(self, runner: vr.Runner) -> None:
        weights = list(runner.model.parameters())
        state = [value for each in runner.optimizer.state.values() for value in each.values()]
        figures = {
            "weights_and_optimizer_mib": _mebibytes([*weights, *state]),
            "gradients_mib": _mebibytes(weight.grad for weight in weights),
            "peak_resident_mib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024),
        }
        (self._folder / f"held_{runner.rank}.json").write_text(json.dumps(figures))


def _mebibytes(tensors: Iterable[Any]) -> float:
    slices = (each.to_local() if hasattr(each, "to_local") else each for each in tensors if torch.is_tensor(each))
    storages = {storage.data_ptr(): storage.nbytes() for storage in (each.untyped_storage() for each in slices)}
    return round(sum(storages.values()) / 2**20, 1)


def held(strategy: str) -> dict[str, float]:
    """Of each figure, the larger of the two processes', after the last step and before its checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "PLUGINS": [__file__, noise.__name__],
            "OUTPUT_DIR": folder,
            "HOOKS": ["held_memory"],
            "MODEL": {"BACKBONE": {"NAME": "resnet101"}},
            "DATASETS": {"TRAIN": [{"NAME": "noise", "ARGS": {"size": 64}}]},
            "DATALOADER": {"NUM_WORKERS": 0},
            "SOLVER": {"IMS_PER_BATCH": 4, "MAX_ITER": STEPS, "OPTIMIZER": "adamw", "PRECISION": "fp32"},
            "DISTRIBUTED": {"STRATEGY": strategy},
        }
        Path(folder, "run.yaml").write_text(json.dumps(config))
        subprocess.run(
            [sys.executable, TRAIN_NET, "--config", Path(folder, "run.yaml"), "--num-procs", "2"], check=True
        )
        ranks = [json.loads(Path(folder, f"held_{rank}.json").read_bytes()) for rank in range(2)]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/sharding_benchmark.json"))
    args = parser.parse_args()

    ddp, fsdp = held("ddp"), held("fsdp")
    ratios = {name.removesuffix("_mib"): round(fsdp[name] / ddp[name], 3) for name in ddp}
    write_record(args.output, {"ddp": ddp, "fsdp": fsdp, "ratios": ratios})
    return 0 if ratios["weights_and_optimizer"] <= MAX_RATIO else 1
