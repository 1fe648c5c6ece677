"""Measures shards against loose files: the rate of shuffled loading, and how indexing grows with the data."""

import argparse
import io
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.runs import REPOSITORY, write_record
from benchmarks.scaling.shard_files import write_shard
from benchmarks.speed.comparison.trial import reported
from framework.annotations.builder import Wanted
from framework.annotations.layouts import recognise
from framework.annotations.reading import read_split

_KINDS = {"tar": ".tar", "parquet": ".parquet"}
_ROUNDS, _RECORDS = 5, 2000


def loading_rates(photos: list[bytes], folder: Path) -> dict[str, float]:
    """Returns the images a second of classify_r18's loader, in one process. The layouts take turns."""
    import framework as vr

    for number, content in enumerate(photos):
        (file := folder / "files" / "train" / str(number % 2) / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(content)
    rates: dict[str, list[float]] = {kind: [] for kind in ("files", *_KINDS)}
    for kind in _KINDS:
        _write(folder / kind, kind, photos, len(photos))
    for kind in list(rates) * _ROUNDS:
        cfg = vr.get_cfg()
        cfg.merge_from_file("classify_r18")
        cfg.merge_from_list(["DATASETS", {"ROOT": str(folder / kind), "TEST": []}, "MODEL.BACKBONE.WEIGHTS", '""'])
        cfg.merge_from_list(["DATALOADER", {"NUM_WORKERS": 0, "CACHE": False}, "SOLVER.MAX_ITER", len(photos) // 32])
        loader, started = vr.make_data_loader(cfg), time.perf_counter()
        count = sum(len(images) for images, _ in loader.packed_batches())
        rates[kind].append(count / (time.perf_counter() - started))
    return {kind: round(statistics.median(each), 1) for kind, each in rates.items()}


def growth(kind: str, photos: list[bytes], folder: Path) -> dict[str, float]:
    """Returns the ratios of a first indexing: its time and its memory, for ten times the records."""
    small, figures = [_thumbnail(each) for each in photos], []
    for images, count in ((small, _RECORDS), (small, 10 * _RECORDS), (photos, _RECORDS // 2), (photos, 5 * _RECORDS)):
        _write(folder / kind, kind, images, count)
        figures.append(reported(["-m", "benchmarks", "shards", "--index", folder / kind]))
    few, many, light, heavy = figures
    return {
        "time_for_ten_times": round(many["seconds"] / few["seconds"], 1),
        "more_mib_of_photos": round(sum(map(len, photos)) / len(photos) * 4.5 * _RECORDS / 2**20),
        "more_mib_of_memory": round(heavy["added_mib"] - light["added_mib"]),
    }


def index(root: Path) -> None:
    def peak_mib() -> float:
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024

    layout, before, started = recognise(root), peak_mib(), time.perf_counter()
    read_split(layout, "train", Wanted(shapes=False))[1].announce()
    print(json.dumps({"seconds": time.perf_counter() - started, "added_mib": peak_mib() - before}))


def _write(root: Path, kind: str, images: list[bytes], count: int) -> None:
    # Bytes after a JPEG's end make each a file of its own, which parquet cannot store just once.
    samples = [(f"{n}.jpg", images[n % len(images)] + n.to_bytes(4), {"label": n % 2}) for n in range(count)]
    write_shard(root / f"train-0{_KINDS[kind]}", samples)


def _thumbnail(photo: bytes) -> bytes:
    with Image.open(io.BytesIO(photo)) as image:
        image.thumbnail((32, 32))
        image.save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with some hundred JPEG photos")
    parser.add_argument("--index", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.index:
        index(args.index)
        return 0
    photos = [file.read_bytes() for file in sorted(args.data.rglob("*.jpg"))[:512]]
    with tempfile.TemporaryDirectory() as name:
        os.environ["VISIONRIG_CACHE"] = f"{name}/cache"
        grown = {kind: growth(kind, photos, Path(name, "growth")) for kind in _KINDS}
        rates = loading_rates(photos, Path(name))
    ratios = {kind: round(rates[kind] / rates["files"], 2) for kind in _KINDS}
    write_record(REPOSITORY / "benchmarks/results/shards_cpu.json", {"rates": rates, "ratios": ratios, "growth": grown})
    is_linear = all(
        g["time_for_ten_times"] < 12 and g["more_mib_of_memory"] < g["more_mib_of_photos"] / 20 for g in grown.values()
    )
    return int(min(ratios.values()) < 0.9 or not is_linear)
