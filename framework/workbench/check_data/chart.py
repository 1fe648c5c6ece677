"""Draws the chart of a dataset's classes and box sizes."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from framework.annotations.index import Index
from framework.io.files import PICTURE_MARK
from framework.tasks.fonts import font_families, readable
from framework.workbench.check_data.checks import DataReport

_MOST_CLASSES, _MOST_BOXES = 40, 5000
_SIZE_LIMITS = {"small": 32, "medium": 96}  # COCO's, as the side of a square


def write_chart(report: DataReport, file: Path) -> None:
    with_boxes = {name: index for name, index in report.splits.items() if index.shapes and len(index.shapes.boxes)}
    bars = min(len(report.classes), _MOST_CLASSES)
    figure = Figure((13 if with_boxes else 8, max(5.5, 1.5 + 0.22 * bars)), layout="constrained")
    _class_bars(figure.add_subplot(1, 1 + bool(with_boxes), 1), report, "objects" if with_boxes else "images")
    if with_boxes:
        _box_sizes(figure.add_subplot(1, 2, 2), with_boxes, list(report.splits))
    figure.savefig(file, dpi=110, format="png", metadata={"Software": PICTURE_MARK})


def _class_bars(axes: Axes, report: DataReport, unit: str) -> None:
    ranked = sorted(report.classes, key=lambda name: -sum(counts[name] for counts in report.counts.values()))
    half = _MOST_CLASSES // 2
    shown = ranked if len(ranked) <= _MOST_CLASSES else ranked[:half] + ranked[-half:]
    ends = np.zeros(len(shown), dtype=np.int64)
    stacks: list[Any] = []  # `legend` takes containers of bars, though its annotation says otherwise
    for counts in report.counts.values():
        stacks.append(axes.barh(range(len(shown)), widths := [counts[name] for name in shown], left=ends))
        ends = ends + widths
    axes.bar_label(stacks[-1], [f"{total:,}" for total in ends], padding=3, fontsize=9)
    axes.set_yticks(range(len(shown)), [readable(name)[:40] for name in shown])
    part = "" if shown is ranked else f": the {half} commonest and the {half} rarest of {len(ranked):,}"
    axes.set(title=f"Classes{part}", xlabel=unit, xlim=(0, 1.12 * max(ends.max(initial=0), 1)))
    axes.set_ylim(max(len(shown), 5) - 0.5, -0.5)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    splits = list(map(readable, report.counts))
    legend = axes.figure.legend(stacks, splits, loc="outside lower center", ncols=4, frameon=False)
    for text in (*axes.get_yticklabels(), *legend.get_texts()):
        text.set(parse_math=False, fontfamily=font_families(text.get_text()))


def _box_sizes(axes: Axes, splits: dict[str, Index], order: list[str]) -> None:
    sides = {name: index.shapes.boxes[:, 2:].clip(0.5, 1e6) for name, index in splits.items() if index.shapes}
    every = np.concatenate(list(sides.values()))
    for name, values in sides.items():
        some = values[:: len(every) // _MOST_BOXES + 1]
        axes.scatter(
            some[:, 0],
            some[:, 1],
            s=12,
            alpha=0.7 if len(every) < 500 else 0.25,
            linewidths=0,
            color=f"C{order.index(name)}",
        )
    ends = np.array([min(every.min(), 16) / 1.5, max(every.max(), 128) * 1.5])
    for side in _SIZE_LIMITS.values():
        axes.plot(ends, side**2 / ends, color="grey", linewidth=0.8, linestyle="--")
    counts = np.bincount(np.digitize(np.sqrt(every.prod(1)), list(_SIZE_LIMITS.values())), minlength=3)
    shares = ", ".join(f"{n / len(every):.0%} {name}" for name, n in zip((*_SIZE_LIMITS, "large"), counts, strict=True))
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
    axes.set(
        title=f"Boxes: {shares}", xlabel="width in pixels (dashed: areas of 32² and 96²)", ylabel="height in pixels"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
