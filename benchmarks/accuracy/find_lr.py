"""Trains mnist_cnn at find-lr's learning rate and at each of a grid, and compares their accuracy."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.runs import write_record
from framework import get_cfg, train
from framework.config.node import Config
from framework.workbench.find_lr.ramp import Ramp
from framework.workbench.find_lr.ramp_run import run_ramp

GRIDS = {"adam": (3e-4, 1e-3, 3e-3, 1e-2, 3e-2), "sgd": (3e-3, 1e-2, 3e-2, 0.1, 0.3)}
OPTIMIZERS = {"adam": "adam", "sgd": {"NAME": "sgd", "ARGS": {"momentum": 0.9}}}
MOST_POINTS_LOST = 1.0


def config(data: Path, *overrides: object) -> Config:
    cfg = get_cfg()
    cfg.merge_from_file("mnist_cnn")
    cfg.merge_from_list(["DATASETS.ROOT", data, *overrides])
    return cfg


def top1(cfg: Config, learning_rate: float) -> float | None:
    """Returns None for a run that diverges."""
    cfg = cfg.clone()
    with tempfile.TemporaryDirectory() as folder:
        cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR = folder, learning_rate
        try:
            return train(cfg)["top1"]
        except FloatingPointError:
            return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="MNIST's folder")
    parser.add_argument("--seeds", type=int, default=5, help="of the ramp. Every training has the seed 0")
    parser.add_argument("--output", type=Path, default=Path("output/find_lr_benchmark.json"))
    args = parser.parse_args()

    figures, is_met = {}, True
    for name, grid in GRIDS.items():
        optimizer = ("SOLVER.OPTIMIZER", OPTIMIZERS[name])
        cfg = config(args.data, *optimizer)
        curves = [run_ramp(config(args.data, *optimizer, "SEED", seed), Ramp()) for seed in range(args.seeds)]
        rates = [curve.suggestion if curve else None for curve in curves]
        scores = {rate: rate and top1(cfg, rate) for rate in {*rates, *grid}}
        suggested, of_grid = ([{"lr": rate, "top1": scores[rate]} for rate in each] for each in (rates, grid))
        figures[name] = {"suggested": suggested, "grid": of_grid}
        best = max(each["top1"] or 0 for each in of_grid)
        is_met &= all((each["top1"] or 0) >= best - MOST_POINTS_LOST for each in suggested)
    write_record(args.output, figures)
    return 0 if is_met else 1
