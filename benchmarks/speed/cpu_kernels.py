"""Times a recipe's fp32 training steps with one CPU kernel on, against all of them off, in alternating rounds."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import framework as vr
from benchmarks.runs import REPOSITORY, write_record
from framework.runtime.memory import ask_for_huge_pages, tune_malloc

REQUIRED_SPEEDUP = 1.15  # that a kernel has to show on some recipe
# The kernel, the recipe, the images in a batch, and the steps in a round.
ROWS = (
    ("winograd", "coco_r18", 32, 1),
    ("winograd", "faster_rcnn_r18_small", 4, 2),
    ("roi_align", "faster_rcnn_r18_small", 4, 2),
    ("roi_align", "mask_rcnn_r18_small", 4, 2),
)


def time_kernel(kernel: str, recipe: str, batch_size: int, steps: int, rounds: int, overrides: list[str]) -> Any:
    """Returns each side's median rate, and the median, lowest and highest of the rounds' speed-ups."""
    import torch

    cfg = vr.get_cfg()
    cfg.merge_from_file(recipe)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", batch_size])
    cfg.merge_from_list(["SOLVER.BASE_LR", 1e-12, *overrides])  # so that every round does the same work
    loader = vr.make_data_loader(cfg)
    batches = list(itertools.islice(vr.Prefetcher(loader, torch.device("cpu")), steps))

    def make_round(kernels: list[str]) -> Callable[[], float]:
        cfg.MODEL.CPU_KERNELS = kernels
        model = vr.build_model(cfg, loader.classes).train()
        optimizer = vr.make_optimizer(cfg, model)

        def run_round() -> float:
            torch.manual_seed(0)
            started = time.perf_counter()
            for images, targets in batches:
                optimizer.zero_grad()
                torch.stack(list(model(images, targets).values())).sum().backward()
                optimizer.step()
            return len(batches) * cfg.SOLVER.IMS_PER_BATCH / (time.perf_counter() - started)

        run_round()  # to warm up
        return run_round

    sides = {"on": make_round([kernel]), "off": make_round([])}
    rates: dict[str, list[float]] = {"on": [], "off": []}
    for number in range(rounds):
        for side in ("on", "off") if number % 2 else ("off", "on"):
            rates[side].append(sides[side]())
    speedups = [on / off for on, off in zip(rates["on"], rates["off"], strict=True)]
    return {
        "kernel": kernel,
        "recipe": recipe,
        "batch_size": cfg.SOLVER.IMS_PER_BATCH,
        "images_per_second": {side: round(statistics.median(each), 2) for side, each in rates.items()},
        "speedup": round(statistics.median(speedups), 3),
        "speedup_range": [round(min(speedups), 3), round(max(speedups), 3)],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="COCO, or a part of it")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--output", type=Path, default=REPOSITORY / "benchmarks" / "results" / "cpu_kernels_cpu.json")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()
    ask_for_huge_pages()  # both as `visionrig train` does
    tune_malloc()
    rows = [time_kernel(*row, args.rounds, ["DATASETS.ROOT", args.data, *args.overrides]) for row in ROWS]
    write_record(args.output, {"rounds": args.rounds, "overrides": args.overrides, "rows": rows})
    fast_enough = {row["kernel"] for row in rows if row["speedup"] >= REQUIRED_SPEEDUP}
    return int(fast_enough != {row["kernel"] for row in rows})
