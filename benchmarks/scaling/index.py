"""Loads annotations the size of COCO train2017, against pycocotools, and watches the workers' memory over an epoch."""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.runs import write_record

IMAGES, OBJECTS = 118_000, 860_000
LIMITS = {"first_time": 1.0, "cached_time": 0.05, "memory": 0.25, "tenfold_time": 12.0}
MAX_GROWTH = 0.05
_FILE = Path("annotations", "instances_train2017.json")


def replicate(source: Path, folder: Path, images: int, objects: int) -> None:
    """The real records over and over under new ids. Each image is a hard link to a real one."""
    real = json.loads((source / _FILE).read_bytes())
    of_image: dict[int, list[dict[str, Any]]] = {image["id"]: [] for image in real["images"]}
    for record in real["annotations"]:
        of_image[record["image_id"]].append(record)
    shutil.copytree(source / "train2017", originals := folder / ".originals", copy_function=shutil.copyfile)
    originals.chmod(0o755)
    (folder / "train2017").mkdir()
    listed: list[dict[str, Any]] = []
    records: list[dict[str, Any]] = []
    for number, image in zip(range(1, images + 1), itertools.cycle(real["images"])):
        listed.append(image | {"id": number, "file_name": f"{number:012d}.jpg"})
        os.link(originals / image["file_name"], folder / "train2017" / listed[-1]["file_name"])
        for record in of_image[image["id"]][: number * objects // images + 500 - len(records)]:
            records.append(record | {"id": len(records) + 1, "image_id": number})
    (folder / _FILE).parent.mkdir()
    (folder / _FILE).write_text(json.dumps(real | {"images": listed, "annotations": records[:objects]}))


def load(folder: Path, kind: str) -> dict[str, float]:
    """The seconds that it takes, and the resident memory that it adds."""
    from pycocotools.coco import COCO

    from framework import Task
    from framework.detection.data.dataset import DetectionDataset

    task = Task()
    task.fields = (kind,)

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    loaded: Any = COCO(folder / _FILE) if kind == "pycocotools" else DetectionDataset(folder, task=task)
    seconds, added = time.perf_counter() - started, psutil.Process().memory_info().rss - before
    return {
        "seconds": seconds,
        "mib": added / 2**20,
        "objects": len(loaded.anns if kind == "pycocotools" else loaded.labels),
    }


def workers_memory(folder: Path) -> dict[str, list[float]]:
    """The larger worker's MiB, as the median of each tenth of an epoch.

    `private` also rises when the parent writes to a page that they shared. `anonymous` counts shared pages too.
    """
    import framework as vr

    cfg = vr.get_cfg()
    cfg.merge_from_file("fcos_r18_small")
    cfg.merge_from_list(["DATASETS", {"ROOT": str(folder), "TEST": []}, "DATALOADER.NUM_WORKERS", 2])
    cfg.merge_from_list(["INPUT.MIN_SIZE_TRAIN", 32, "SOLVER", {"MAX_ITER": 0, "MAX_EPOCHS": 1, "IMS_PER_BATCH": 16}])
    loader = vr.make_data_loader(cfg)
    tenths: list[list[tuple[int, int]]] = [[] for _ in range(10)]
    for step, _ in enumerate(loader):
        if step % 50 == 25:
            memories = [worker.memory_full_info() for worker in psutil.Process().children()]
            tenths[10 * step // loader.iters_per_epoch].append(max((m.uss, m.rss - m.shared) for m in memories))
    loader.close()
    return {
        name: [round(statistics.median(pair[place] for pair in each) / 2**20, 1) for each in tenths]
        for place, name in enumerate(("private", "anonymous"))
    }


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(root: Path, rounds: int) -> dict[str, dict[str, float]]:
    trials: dict[str, list[dict[str, float]]] = {}
    for _ in range(rounds):
        shutil.rmtree(root / "cache", ignore_errors=True)
        plan = [("pycocotools", "full", "pycocotools")]
        for kind in ("boxes", "masks"):
            plan += [
                (f"{kind}_first", "full", kind),
                (f"{kind}_cached", "full", kind),
                (f"{kind}_tenth", "tenth", kind),
            ]
        for name, size, kind in plan:
            trials.setdefault(name, []).append(in_new_process(load, root / size, kind))
    return {
        name: {key: round(statistics.median(trial[key] for trial in each), 3) for key in each[0]}
        for name, each in trials.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO 2017, or a few hundred images of it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--part", choices=("loads", "workers"), default="loads", help="workers decodes a whole epoch")
    parser.add_argument("--output", type=Path, default=Path("output/index_benchmark.json"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["VISIONRIG_CACHE"] = str(root / "cache")
        for name, share in (("full", 1), ("tenth", 10)):
            in_new_process(replicate, args.data, root / name, IMAGES // share, OBJECTS // share)
        if args.part == "workers":
            workers = in_new_process(workers_memory, root / "full")
            growth = round(workers["private"][-1] / workers["private"][1] - 1, 3)
            write_record(args.output, {"worker_mib": workers, "growth": growth})
            return int(growth > MAX_GROWTH)
        loads = measure(root, args.rounds)
    theirs, ratios = loads["pycocotools"], {}
    for kind in ("boxes", "masks"):
        first, cached, tenth = (loads[f"{kind}_{name}"] for name in ("first", "cached", "tenth"))
        ratios[kind] = {
            "first_time": round(first["seconds"] / theirs["seconds"], 3),
            "cached_time": round(cached["seconds"] / theirs["seconds"], 3),
            "memory": round(max(first["mib"], cached["mib"]) / theirs["mib"], 3),
            "tenfold_time": round(first["seconds"] / tenth["seconds"], 2),
        }
    write_record(args.output, {"loads": loads, "ratios": ratios})
    return int(any(each[name] > limit for each in ratios.values() for name, limit in LIMITS.items()))
