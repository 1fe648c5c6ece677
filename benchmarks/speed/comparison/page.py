"""Writes docs/performance.md and its chart from the stored records."""

import json
import statistics
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from benchmarks.runs import REPOSITORY

CPU_RECORD = REPOSITORY / "benchmarks" / "results" / "comparison_cpu.json"
GPU_RECORD = CPU_RECORD.with_name("gpu_check.json")

_DOCS = REPOSITORY / "docs"
_TRAINED = ("coco_r18", "mnist_cnn", "faster_rcnn_r18_small", "fcos_r18_small")
_COLOURS = {
    "Visionrig": "#0072b2",
    "Plain loop": "#555555",
    "Plain loop, tuned": "#aaaaaa",
    "Lightning": "#cc79a7",
    "MMEngine": "#e69f00",
}


def text() -> str:
    gpu = gpu_section(json.loads(GPU_RECORD.read_bytes()) if GPU_RECORD.exists() else None)
    records = {
        file.stem.removesuffix("_cpu"): json.loads(file.read_bytes()) for file in CPU_RECORD.parent.glob("*_cpu.json")
    }
    return _render("performance.md.j2", records=records, rows=records["comparison"], trained=_TRAINED, gpu=gpu)


def gpu_section(record: dict[str, Any] | None) -> str:
    return _render("gpu.md.j2", record=record)


def write() -> None:
    (_DOCS / "performance.md").write_text(text(), encoding="utf-8")
    _chart(json.loads(CPU_RECORD.read_bytes())).savefig(_DOCS / "images" / "performance_cpu.png", dpi=100)


def _render(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"spread": _spread, "number": _number, "rounds": _rounds, "versions": _versions}
    return environment.get_template(name).render(values)


def _number(value: float, digits: int | None = None) -> str:
    return f"{value:,.{int(abs(value) < 100) if digits is None else digits}f}"


def _spread(figure: dict[str, float], digits: int | None = None, times: float = 1) -> str:
    median, low, high = (_number(figure[key] * times, digits) for key in ("median", "low", "high"))
    return median if low == high else f"{median} ({low} to {high})"


def _rounds(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def _versions(rows: dict[str, Any]) -> list[str]:
    """Lists each set of library versions, with the rows that used it if there are several sets."""
    named: dict[str, list[str]] = {}
    for name, row in rows.items():
        named.setdefault(", ".join(f"{key} {value}" for key, value in row["versions"].items()), []).append(name)
    return [f"{each} ({', '.join(names)})" if len(named) > 1 else each for each, names in named.items()]


def _chart(rows: dict[str, Any]) -> Figure:
    jobs = [name for name in _TRAINED if name in rows]
    figure = Figure((9, 3.8), layout="constrained")
    axes = figure.subplots()
    for place, (contender, colour) in enumerate(_COLOURS.items()):
        ratios = [rows[job]["contenders"][contender]["ratio"] for job in jobs]
        places = [number + 0.17 * (place - 2) for number in range(len(jobs))]
        errors = [[abs(each[end] - each["median"]) for each in ratios] for end in ("low", "high")]
        bars = axes.bar(places, [each["median"] for each in ratios], 0.16, yerr=errors, color=colour, label=contender)
        axes.bar_label(bars, fmt="%.2f", fontsize=7.5, padding=1)
    axes.set_xticks(range(len(jobs)), jobs)
    axes.set_ylabel("Speed, against the plain loop")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    return figure


if __name__ == "__main__":
    write()
