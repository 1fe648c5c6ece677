"""Counts a compiled detector's graphs and its batches' shapes, and times it on a CPU against the uncompiled one."""

import argparse
import functools
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import framework as vr
from benchmarks.runs import REPOSITORY, write_record
from framework.runtime.memory import ask_for_huge_pages, tune_malloc

MOST_GRAPHS, MOST_IMAGE_SHAPES, MOST_SHAPES, MOST_PIXELS = 4, 8, 12, 1.2
DETECTORS = {
    "fcos": "fcos_r18_small",
    "retinanet": "fcos_r18_small",
    "faster_rcnn": "faster_rcnn_r18_small",
    "mask_rcnn": "mask_rcnn_r18_small",
}
EPOCH = 117_266  # the images of COCO's train2017 that have objects
STEPS_IN_ROUND = 3

Result = tuple[Any, bool]  # the figures, and whether they meet their targets


def make_config(recipe: str, overrides: list[Any]) -> Any:
    cfg = vr.get_cfg()
    cfg.merge_from_file(recipe)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "DATASETS.TEST", [], *overrides])
    return cfg


def count_graphs(overrides: list[str]) -> Result:
    """Trains each detector for twelve steps, with a backend that counts the graphs and runs them as they are."""
    import torch
    from torch._dynamo.testing import CompileCounter
    from torch._dynamo.utils import counters

    rows = {}
    for name, recipe in DETECTORS.items():
        torch.compiler.reset()
        counters.clear()
        backend, settings = CompileCounter(), ["MODEL.NAME", name, "MODEL.COMPILE", True, "SOLVER.MAX_ITER", 12]
        counting = mock.patch("torch.compile", functools.partial(torch.compile, backend=backend))
        with tempfile.TemporaryDirectory() as folder, counting:
            vr.train(make_config(recipe, [*settings, "OUTPUT_DIR", folder, *overrides]))
        rows[name] = {"graphs": backend.frame_count, "breaks": sum(counters["graph_break"].values())}
    return rows, all(0 < row["graphs"] <= MOST_GRAPHS and not row["breaks"] for row in rows.values())


def count_shapes(overrides: list[str]) -> Result:
    """Plans an epoch of mask_rcnn_r50_fpn_1x, and gives the most shapes of any process, and the pixels of all.

    A part of COCO is repeated to the length of the whole. No image is loaded.
    """
    import numpy as np
    import torch

    from framework.data.orders import Shuffle
    from framework.data.sampler import TrainingSampler
    from framework.detection.data.padding import PaddedSides, padded_points, padded_rows

    static = ["MODEL.STATIC_SHAPES", True, "MODEL.BACKBONE.WEIGHTS", ""]
    cfg = make_config("mask_rcnn_r50_fpn_1x", [*static, *overrides])
    dataset = vr.make_data_loader(cfg).dataset
    task: Any = dataset.task
    sizes, targets = dataset.sizes(), map(dataset.parts[0].samples.target, range(len(dataset)))
    objects, points = zip(*((len(each["boxes"]), each["masks"].polygons().shape[1]) for each in targets), strict=True)
    images = np.resize(np.flatnonzero(objects), EPOCH)
    short_sides = np.random.RandomState(cfg.SEED).choice(cfg.INPUT.MIN_SIZE_TRAIN, EPOCH)
    groups = np.array(task.batch_groups(dataset.sizes, training=True), dtype=np.int64)[images]
    sampler = TrainingSampler(Shuffle(EPOCH), cfg.SOLVER.IMS_PER_BATCH, cfg.SEED, groups)
    usual_size = PaddedSides(cfg.INPUT.PAD_MULTIPLE, is_fixed=True)

    @functools.cache
    def resized(size: tuple[int, int], short_side: int) -> tuple[int, int]:
        blank = torch.zeros(1, *size, dtype=torch.uint8), 0
        return vr.TRANSFORMS.get("resize_short_side")(blank, [short_side], cfg.INPUT.MAX_SIZE_TRAIN)[0].shape[1:]

    rows = []
    for processes in (1, 8):
        shapes: list[set[tuple[Any, ...]]] = [set() for _ in range(processes)]
        padded = usual = 0
        for step, rank in itertools.product(range(sampler.iters_per_epoch), range(processes)):
            places = sampler.plan(step, rank, processes).indices
            own, count = [resized(sizes[images[place]], short_sides[place]) for place in places], len(places)
            fullest, longest = (max(each[image] for image in images[places]) for each in (objects, points))
            shapes[rank].add((task.padded_size(own), count, padded_rows(fullest), padded_points(longest)))
            padded += count * math.prod(task.padded_size(own))
            usual += count * math.prod(usual_size(own))
        rows.append(
            {
                "batch_of_a_process": cfg.SOLVER.IMS_PER_BATCH // processes,
                "image_shapes": max(len({shape[0] for shape in each}) for each in shapes),
                "shapes": max(map(len, shapes)),
                "pixels": round(padded / usual, 3),
            }
        )
    limits = {"image_shapes": MOST_IMAGE_SHAPES, "shapes": MOST_SHAPES, "pixels": MOST_PIXELS}
    is_met = all(row[name] <= limit for row in rows for name, limit in limits.items())
    return {"distinct_images": len(set(images.tolist())), "rows": rows}, is_met


def time_compiled(overrides: list[str], rounds: int = 3) -> Result:
    """Times fcos_r18_small's steps on a CPU at one size of image, compiled and not, in alternating rounds."""
    import torch

    from framework.distributed.build import make_strategy

    one_size = ["INPUT.TRAIN_TRANSFORMS", ["resize", "flip"], "INPUT.SIZE", [320, 448]]
    settings = [*one_size, "SOLVER.BASE_LR", 1e-12, *overrides]  # so that every round does the same work

    def make_round(compiles: bool) -> Callable[[], float]:
        cfg = make_config("fcos_r18_small", [*settings, "MODEL.COMPILE", compiles])
        loader = vr.make_data_loader(cfg)
        batches = list(itertools.islice(vr.Prefetcher(loader, torch.device("cpu")), STEPS_IN_ROUND))
        model = vr.build_model(cfg, loader.classes).train()
        optimizer = vr.make_optimizer(cfg, model)
        strategy = make_strategy(cfg, model, torch.device("cpu"), loader.dataset.task.has_static_shapes)

        def run_round() -> float:
            started = time.perf_counter()
            for batch in batches:
                optimizer.zero_grad()
                losses = strategy.forward(functools.partial(vr.train_step, batch=batch))
                torch.stack(list(losses.values())).sum().backward()
                optimizer.step()
            return time.perf_counter() - started

        return run_round

    sides = {"uncompiled": make_round(False), "compiled": make_round(True)}
    first = {side: round(run_round(), 1) for side, run_round in sides.items()}
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in reversed(sides) if number % 2 else sides:
            seconds[side].append(sides[side]())
    speedups = [plain / compiled for plain, compiled in zip(*seconds.values(), strict=True)]
    return {
        "seconds_of_first_round": first,
        "seconds_a_step": {side: round(statistics.median(each) / STEPS_IN_ROUND, 3) for side, each in seconds.items()},
        "speedup": round(statistics.median(speedups), 3),
        "speedup_range": [round(min(speedups), 3), round(max(speedups), 3)],
    }, True


def main() -> int:
    parts: dict[str, Callable[..., Result]] = {"graphs": count_graphs, "shapes": count_shapes, "speed": time_compiled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="COCO, or a part of it")
    parser.add_argument("--only", choices=parts, help="the record keeps the other parts' figures")
    parser.add_argument("--output", type=Path, default=REPOSITORY / "benchmarks" / "results" / "static_shapes_cpu.json")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()
    ask_for_huge_pages()  # both as `visionrig train` does
    tune_malloc()
    earlier = json.loads(args.output.read_bytes()) if args.output.exists() else {}
    record, misses = {name: earlier[name] for name in parts if name in earlier}, 0
    for name in [args.only] if args.only else parts:
        figures, is_met = parts[name](["DATASETS.ROOT", args.data, *args.overrides])
        record[name], misses = {**figures, "overrides": args.overrides}, misses + (not is_met)
    write_record(args.output, record)
    return int(misses > 0)
