"""Times the search for near copies as the images grow tenfold, and within a first start, and lists what it joins."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.runs import write_record
from benchmarks.scaling.index import in_new_process

IMAGES, FRAMES, PHOTOS = 100_000, 10, 4_000
MAX_TENFOLD_TIME, MAX_ADDED = 12.0, 0.2


def write_scenes(folder: Path) -> None:
    """Writes thumbnails of random blobs. In turn, FRAMES are a pan over one scene, and FRAMES are a scene each."""
    for number in range(IMAGES):
        turn, frame = divmod(number, FRAMES)
        if (file := folder / f"{number // 1000}" / f"{number}.jpg").exists():
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng([turn, frame if turn % 2 else 0]).integers(0, 256, (12, 16), dtype=np.uint8)
        scene = Image.fromarray(noise).resize((85, 64), Image.Resampling.BICUBIC)
        scene.crop((2 * frame, 0, 2 * frame + 64, 64)).save(file)


def group(files: list[Path]) -> tuple[list[list[int]], float]:
    """Returns the positions of each group of near copies, and the seconds that finding them took with no cache."""
    from framework.annotations.content import image_hashes
    from framework.annotations.image_groups import group_images
    from framework.data.datasets.holdout import _index_of

    with tempfile.TemporaryDirectory() as cache:
        os.environ["VISIONRIG_CACHE"] = cache
        index = _index_of(files)
        hashes = image_hashes(index)
        started = time.perf_counter()
        groups = group_images(index, hashes, stretches=5)
        return [each.positions for each in groups if each.photos > 1], time.perf_counter() - started


def measure_growth(folder: Path, rounds: int) -> dict[str, Any]:
    files = [folder / f"{number // 1000}" / f"{number}.jpg" for number in range(IMAGES)]
    group(files[:100])  # the imports
    seconds = []
    for _ in range(rounds):
        tenth, (groups, whole) = group(files[: IMAGES // 10])[1], group(files)
        seconds.append((tenth, whole))
    clips = {frozenset(range(start, start + FRAMES)) for start in range(0, IMAGES, 2 * FRAMES)}
    return {
        "seconds": np.round(seconds, 2).tolist(),
        "tenfold_time": _spread([whole / tenth for tenth, whole in seconds]),
        "clips": len(clips),
        "clips_found_whole": len(clips & set(map(frozenset, groups))),
        "groups_of_several_scenes": sum(
            len({n if n // FRAMES % 2 else n - n % FRAMES for n in each}) > 1 for each in groups
        ),
    }


def first_start(recipe: str, data: Path) -> tuple[float, float]:
    """Returns the seconds of the search, and those of everything else from the imports to the first step."""
    started, searching, total = time.perf_counter(), [], 0.0
    import framework as vr
    from framework.annotations import holdout, overlap

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before = time.perf_counter()
            result = function(*args, **kwargs)
            searching.append(time.perf_counter() - before)
            return result

        return call

    @vr.HOOKS.register("stop_at_first_step")
    class Stop(vr.Hook):
        def before_train_iter(self, runner: vr.Runner) -> None:
            nonlocal total
            total = time.perf_counter() - started
            raise SystemExit

    holdout.group_images = timed(holdout.group_images)
    overlap.describe_near_overlap = timed(overlap.describe_near_overlap)
    with tempfile.TemporaryDirectory() as folder, suppress(SystemExit):
        os.environ["VISIONRIG_CACHE"] = f"{folder}/cache"
        cfg = vr.get_cfg()
        cfg.merge_from_file(recipe)
        cfg.merge_from_list(["DATASETS.ROOT", str(data), "OUTPUT_DIR", f"{folder}/run", "HOOKS", "stop_at_first_step"])
        cfg.merge_from_list(["MODEL.BACKBONE.WEIGHTS", "", "SOLVER.IMS_PER_BATCH", 16])
        vr.train(cfg)
    return sum(searching), total - sum(searching)


def measure_starts(data: Path, folder: Path, rounds: int) -> dict[str, Any]:
    photos = sorted(data.glob("coco/*2017/*.jpg"))
    cases = {"coco_with_its_validation_split": ("coco_r18", data / "coco")}
    for count in (500, PHOTOS):
        cases[f"holdout_of_{count}_photos"] = ("classify_r18", root := folder / f"photos_{count}")
        for number, photo in zip(range(count), itertools.cycle(photos)):
            (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            (root / "ab"[number % 2] / f"{number}.jpg").write_bytes(photo.read_bytes() + b"%d" % number)  # no two equal
    starts = {name: [in_new_process(first_start, *case) for _ in range(rounds)] for name, case in cases.items()}
    return {
        name: {"seconds": np.round(each, 2).tolist(), "added": _spread([search / rest for search, rest in each])}
        for name, each in starts.items()
    }


def list_joined(data: Path) -> dict[str, Any]:
    sets = {"coco": sorted(data.glob("coco/*2017/*.jpg")), "bccd": sorted(data.glob("bccd/JPEGImages/*.jpg"))}
    return {
        name: {"images": len(files), "joined": [[files[each].name for each in found] for found in group(files)[0]]}
        for name, files in sets.items()
    }


def _spread(ratios: list[float]) -> dict[str, float]:
    return {each.__name__: round(each(ratios), 3) for each in (statistics.median, min, max)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with coco/ and bccd/, as for the tests")
    parser.add_argument("--part", choices=("growth", "start"), default="growth")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the generated images, for another run")
    parser.add_argument("--output", type=Path, default=Path("output/near_copies_benchmark.json"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        if args.part == "start":
            starts = measure_starts(args.data, folder, args.rounds)
            write_record(args.output, {"starts": starts, "joined": list_joined(args.data)})
            return int(any(each["added"]["median"] >= MAX_ADDED for each in starts.values()))
        write_scenes(folder / "scenes")
        growth = measure_growth(folder / "scenes", args.rounds)
    write_record(args.output, growth)
    return int(growth["tenfold_time"]["median"] > MAX_TENFOLD_TIME or growth["groups_of_several_scenes"] > 0)
