"""The comparison's rows: who is measured in each, and whether Visionrig meets its targets."""

import functools
import gzip
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.runs import TRAIN_NET
from benchmarks.speed.against_commit import LEAST_RATIO
from benchmarks.speed.comparison import against_detectron2, scoring
from benchmarks.speed.comparison.trial import ALL_CORES, Figures, alternating, at_once, reported, summary, timed
from framework.solver.precision import choose_precision

OURS, PLAIN, TUNED, CACHED = "Visionrig", "Plain loop", "Plain loop, tuned", "Visionrig, cached"
UNTUNED, AUTO, NO_KERNELS = "Visionrig, untuned", "Visionrig, bf16", "Visionrig, no CPU kernels"
PEERS = {"Lightning": "with_lightning", "MMEngine": "with_mmengine"}

_UNTUNED = ("MODEL.CHANNELS_LAST", False, "SOLVER.OPTIMIZER.ARGS.fused", False)
Contender = Callable[[int], Figures]


@dataclass(frozen=True)
class Bench:
    """`data` holds coco/, mnist/ and bccd/. `epochs` are those of a trial of coco_r18.

    `detectron2` is the interpreter of an environment that has Detectron2.
    """

    data: Path
    scratch: Path
    rounds: int
    epochs: int
    detectron2: str = ""

    def ours(self, recipe: str, data: Path, epochs: int, *overrides: object, cores: slice = ALL_CORES) -> Contender:
        def trial(seed: int) -> Figures:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                # The others never evaluate, so this does only at the end: within its memory, and outside its time.
                length = ["SOLVER.MAX_EPOCHS", epochs, "SOLVER.MAX_ITER", 0, "TEST.EVAL_PERIOD", 10**9]
                command = [TRAIN_NET, "--config", recipe, "--data", data, "OUTPUT_DIR", folder, "SEED", seed, *length]
                figures = timed([*command, "SOLVER.PRECISION", "fp32", *overrides], epochs, cores)
                lines = map(json.loads, Path(folder, "metrics.jsonl").read_bytes().splitlines())
                figures["steps"] = max(line["iter"] for line in lines)
                for file in Path(folder).glob("results.json"):
                    figures["accuracy"] = round(next(iter(json.loads(file.read_bytes()).values())), 2)
            return figures

        return trial

    def theirs(self, script: str, job: str, epochs: int, *arguments: object, **variables: str) -> Contender:
        def trial(seed: int) -> Figures:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                command = [*_module(script), job, "--epochs", epochs, "--output", folder, *arguments]
                return timed(command, epochs, ALL_CORES, **variables)

        return trial

    def training(self, recipe: str, data: Path, epochs: int, more: dict[str, Contender] | None = None) -> Figures:
        """All the others get the number of workers that the plain loop is fastest with."""
        cores, arguments = len(os.sched_getaffinity(0)), ("--data", data)
        tried = {
            count: self.theirs("plain_loop", recipe, 1, *arguments, "--workers", count)(0)["rate"]
            for count in sorted({0, cores // 4, cores // 2, cores})
        }
        common = (recipe, epochs, *arguments, "--workers", max(tried, key=tried.__getitem__))
        contenders = {
            OURS: self.ours(recipe, data, epochs),
            PLAIN: self.theirs("plain_loop", *common),
            **{name: self.theirs(script, *common) for name, script in PEERS.items()},
            TUNED: self.theirs("plain_loop", *common, "--tuned", THP_MEM_ALLOC_ENABLE="1"),
        }
        row = _with_ratios(alternating(contenders | (more or {}), self.rounds), PLAIN)
        return row | {"epochs": epochs, "plain_rate_by_workers": tried}


def coco_r18(bench: Bench) -> Figures:
    """Also shows whether the default CPU kernels pay on this machine."""
    job = ("coco_r18", bench.data / "coco", bench.epochs)
    row = bench.training(*job, {NO_KERNELS: bench.ours(*job, "MODEL.CPU_KERNELS", False)})
    row["against"] = {name: _ratio(row["contenders"], OURS, name) for name in (TUNED, NO_KERNELS)}
    row["matmul"] = peak = reported(_module("matmul"))
    row["matmul_share"] = round(_median(row, OURS, "rate") * peak["gflop_an_image"] / peak["gflops"], 3)
    kernels_pay = row["against"][NO_KERNELS]["high"] >= LEAST_RATIO
    return row | {"met": _median(row, OURS) >= 1.3 and _is_ahead(row) and kernels_pay}


def mnist_cnn(bench: Bench) -> Figures:
    """Its 10,000 test images also show whether tuning and bf16 keep the accuracy."""
    raw = bench.scratch / "mnist" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for file in (bench.data / "mnist").glob("*-ubyte.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    variants = {UNTUNED: _UNTUNED} | ({AUTO: ("SOLVER.PRECISION", "auto")} if _has_bf16() else {})
    data = raw.parents[1]
    more = {name: bench.ours("mnist_cnn", data, 1, *keys) for name, keys in variants.items()}
    row = bench.training("mnist_cnn", data, 1, more)
    row["mean_accuracy"] = means = {
        name: round(statistics.mean(row["contenders"][name]["accuracy"]["all"]), 2) for name in (OURS, *variants)
    }
    is_as_good = all(abs(mean - means[UNTUNED]) <= 0.5 for mean in means.values())
    return row | {"met": _median(row, OURS) >= 2.5 and _is_ahead(row) and is_as_good}


def detector(recipe: str, bench: Bench) -> Figures:
    row = bench.training(recipe, bench.data / "bccd", 1)
    return row | {"met": _median(row, OURS) >= 1.2}


def detectron2(family: str, bench: Bench) -> Figures:
    measured = against_detectron2.measure(family, bench.detectron2, bench.data / "coco", bench.scratch, bench.rounds)
    row = _with_ratios(measured, "Detectron2") | {"builds": against_detectron2.build_ratio(bench.detectron2)}
    return row | {"met": _median(row, OURS) >= 2.5}


def loading(bench: Bench) -> Figures:
    def loader(kind: str, *overrides: object) -> Contender:
        return lambda _: reported([*_module("loading"), kind, bench.data / "coco", *overrides], slice(1))

    contenders = {
        "Plain pipeline": loader("plain"),
        OURS: loader("uint8"),
        "Visionrig, normalised too": loader("normalised"),
        "Visionrig, decoded whole": loader("uint8", "INPUT.REDUCED_DECODING", False),
        CACHED: loader("uint8", "DATALOADER.CACHE", True),
        "Visionrig, cached and normalised": loader("normalised", "DATALOADER.CACHE", True),
    }
    row = _with_ratios(alternating(contenders, bench.rounds), "Plain pipeline")
    return row | {"met": _median(row, OURS) >= 2 and _median(row, CACHED) >= 30}


def coco_scoring(bench: Bench) -> Figures:
    files = bench.scratch / "truth.json", bench.scratch / "results.json"
    scoring.write_files(bench.data / "coco" / "annotations" / "instances_val2017.json", *files)

    def scorer(name: str) -> Contender:
        return lambda _: reported([*_module("scoring"), name.lower(), *files])

    measured = alternating({name: scorer(name) for name in (OURS, "pycocotools")}, bench.rounds)
    ours, theirs = (torch.tensor(each.pop("scores")["all"], dtype=torch.float64) for each in measured.values())
    row = _with_ratios(measured, "pycocotools") | {"scores": theirs[0].tolist()}
    row["largest_difference"] = difference = (ours - theirs).abs().max().item()
    return row | {"met": _median(row, OURS) >= 20 and difference < 1e-6}


def two_processes(bench: Bench) -> Figures:
    """Two processes train two epochs, so that each has the work of one alone."""

    def run(processes: int, cores: slice) -> Contender:
        keys = ("DATASETS.TEST", "[]", "SOLVER.IMS_PER_BATCH", 95 * processes)
        return bench.ours("coco_r18", bench.data / "coco", processes, *keys, "--num-procs", processes, cores=cores)

    alone = [run(1, slice(core, core + 1)) for core in (0, 1)]
    contenders = {
        "One process on one core": alone[0],
        "Two processes on two cores": run(2, slice(2)),
        "Two unrelated runs, a core each": at_once(*alone),
    }
    row = _with_ratios(alternating(contenders, bench.rounds), "One process on one core")
    row["efficiency"] = round(_median(row, "Two processes on two cores") / 2, 3)
    return row | {"met": row["efficiency"] >= 0.9}


def memory(bench: Bench) -> Figures:
    def run(recipe: str, data: str, *overrides: object) -> Contender:
        def trial(seed: int) -> Figures:
            command = [TRAIN_NET, "--config", recipe, "--data", bench.data / data, "SEED", seed, *overrides]
            watched = ["PLUGINS", Path(__file__).with_name("memory_hook.py"), "HOOKS", "memory"]
            with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
                mib = reported([*command, *watched, "SOLVER.MAX_ITER", 2000, "OUTPUT_DIR", folder])["mib"]
            return {"mib": mib, "first_mib": mib[0], "growth": round(max(mib[1:]) / mib[0] - 1, 4)}

        return trial

    tiny = ("INPUT", "{MIN_SIZE_TRAIN: [64, 96], MIN_SIZE_TEST: 96}", "SOLVER.IMS_PER_BATCH", 2)
    contenders = {
        "mnist_cnn": run("mnist_cnn", "mnist"),
        "fcos_r18_small at 96 px": run("fcos_r18_small", "bccd", *tiny),
    }
    measured = alternating(contenders, bench.rounds)
    return {"contenders": measured, "met": all(each["growth"]["median"] < 0.05 for each in measured.values())}


ROWS: dict[str, Callable[[Bench], Figures]] = {
    "coco_r18": coco_r18,
    "mnist_cnn": mnist_cnn,
    "loading": loading,
    **{name: functools.partial(detector, name) for name in ("faster_rcnn_r18_small", "fcos_r18_small")},
    **{f"detectron2/{name}_r50_fpn_1x": functools.partial(detectron2, name) for name in ("faster_rcnn", "mask_rcnn")},
    "scoring": coco_scoring,
    "two_processes": two_processes,
    "memory": memory,
}


def _module(name: str) -> list[str]:
    return ["-m", f"benchmarks.speed.comparison.{name}"]


def _has_bf16() -> bool:
    return choose_precision("auto", torch.device("cpu")).name == "bf16"


def _with_ratios(measured: dict[str, Figures], baseline: str) -> Figures:
    return {"contenders": {name: each | {"ratio": _ratio(measured, name, baseline)} for name, each in measured.items()}}


def _ratio(measured: dict[str, Figures], contender: str, baseline: str) -> Figures:
    """Summarises a contender's speed as a ratio to the baseline's in the same round."""
    pairs = zip(measured[contender]["rate"]["all"], measured[baseline]["rate"]["all"], strict=True)
    return summary([round(own / base, 3) for own, base in pairs])


def _median(row: Figures, contender: str, figure: str = "ratio") -> float:
    return row["contenders"][contender][figure]["median"]


def _is_ahead(row: Figures) -> bool:
    return all(_median(row, OURS) > _median(row, peer) for peer in PEERS)
