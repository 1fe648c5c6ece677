"""Prints the images a second that one loader, with no workers, makes of COCO's JPEGs at 224×224."""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.speed.comparison.jobs import coco_images

_SECONDS = 4


def batches_of(args: argparse.Namespace) -> Iterator[Any]:
    if args.loader == "plain":
        return itertools.chain.from_iterable(itertools.repeat(DataLoader(coco_images(args.data), 256, shuffle=True)))
    import framework as vr
    from framework.runtime.memory import ask_for_huge_pages, tune_malloc

    ask_for_huge_pages()  # as the command does
    tune_malloc()
    cfg = vr.get_cfg()
    cfg.merge_from_file("coco_r18")
    cfg.merge_from_list(["DATASETS.ROOT", args.data, "DATALOADER.NUM_WORKERS", 0, "SOLVER.MAX_ITER", 10**9])
    cfg.merge_from_list(args.overrides)
    return vr.make_data_loader(cfg) if args.loader == "uint8" else vr.Prefetcher(vr.make_data_loader(cfg), "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader", choices=("plain", "uint8", "normalised"))
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    batches = batches_of(parser.parse_args())
    for _ in range(2):
        next(batches)
    images, started = 0, time.perf_counter()
    while time.perf_counter() - started < _SECONDS:
        images += len(next(batches)[1])
    print(json.dumps({"rate": round(images / (time.perf_counter() - started), 1)}))


if __name__ == "__main__":
    main()
