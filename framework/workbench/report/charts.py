"""Draws the scalars' curves as SVG. The page adds titles and legends, so the user's names never reach matplotlib."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.figure import Figure

from framework.workbench.report.seeds import Setting

_MOST_IN_GROUP, _MOST_CHARTS = 12, 60
_MOST_MARKED = 30  # points
_LARGE, _SMALL = (5.8, 2.3), (3.3, 2.0)  # inches
_LOSSES, _TRAINING = "Losses", "Rate, speed and the rest"
_FROM_ZERO = ("lr", "images_per_second", "data_wait_share")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "visionrig",
    "font.size": 8,
    "axes.edgecolor": "#c9ced6",
    "axes.grid": True,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#eceef1",
    "xtick.color": "#5b6472",
    "xtick.major.size": 0,
    "ytick.color": "#5b6472",
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
}


@dataclass(frozen=True)
class Chart:
    name: str
    svg: Markup
    is_logarithmic: bool


@dataclass(frozen=True)
class Group:
    """Holds the charts under one heading. `left_out` are the scalars that there was no room for."""

    title: str
    charts: list[Chart]
    left_out: list[str]


def draw_charts(runs: Sequence[Setting], headlines: Sequence[str]) -> tuple[list[Chart], list[Group]]:
    """Returns large charts of the main results and the total loss, and groups of small ones for the rest."""
    names = dict.fromkeys(name for run in runs for name in run.scalars.curves if not _repeats_total(run, name))
    leading = [name for name in dict.fromkeys([*(f"val/{each}" for each in headlines), "total_loss"]) if name in names]
    grouped: dict[str, list[str]] = defaultdict(list, {_LOSSES: [], _TRAINING: []})
    losses = {name for run in runs for name in run.scalars.losses}
    for name in names:
        if name not in leading:
            grouped[_LOSSES if name in losses else _group_of(name)].append(name)
    grouped = {title: members for title, members in grouped.items() if members}
    room = min(_MOST_IN_GROUP, max(1, _MOST_CHARTS // max(len(grouped), 1)))
    # The user's matplotlibrc may ask for TeX, or for white on black.
    with style.context(["default", _STYLE]):
        groups = []
        for number, (title, members) in enumerate(grouped.items()):
            count = room if number < _MOST_CHARTS else 0
            groups.append(Group(title, [_chart(name, runs, _SMALL) for name in members[:count]], members[count:]))
        return [_chart(name, runs, _LARGE) for name in leading], groups


def _repeats_total(run: Setting, name: str) -> bool:
    """Tells whether a curve equals total_loss, as a model's only loss does."""
    before, slash, last = name.rpartition("/")
    total = run.scalars.curves.get(f"{before}{slash}total_loss")
    return last != "total_loss" and total is not None and np.array_equal(total.means, run.scalars.curves[name].means)


def _group_of(name: str) -> str:
    first, _, rest = name.partition("/")
    if first == "val" and "/" in rest:
        return f"Validation: {rest.rpartition('/')[0]}"
    if first == "val" and rest:
        return "Validation"
    return first if rest else _LOSSES if "loss" in name and name != "loss_scale" else _TRAINING


def _chart(name: str, runs: Sequence[Setting], size: tuple[float, float]) -> Chart:
    curves = {number: run.scalars.curves[name] for number, run in enumerate(runs) if name in run.scalars.curves}
    figure, (width, height) = Figure(size), size
    # Fixed margins, in inches: a layout engine would draw each chart twice.
    axes = figure.add_axes((0.6 / width, 0.22 / height, 1 - 0.77 / width, 1 - 0.32 / height))
    for number, curve in curves.items():
        colour = runs[number].colour
        if (curve.lows != curve.highs).any():
            if len(curve.steps) == 1:  # a band would have no width
                axes.vlines(curve.steps, curve.lows, curve.highs, color=colour, alpha=0.3, linewidth=7, gid="band")
            else:
                axes.fill_between(curve.steps, curve.lows, curve.highs, color=colour, alpha=0.2, lw=0.8, gid="band")
        marker = "o" if len(curve.steps) <= _MOST_MARKED else ""
        axes.plot(curve.steps, curve.means, color=colour, linewidth=1.5, marker=marker, markersize=3, gid="curve")
    low, high = min(each.lowest[1] for each in curves.values()), max(each.highest[1] for each in curves.values())
    # A loss's or a norm's first values would otherwise flatten the rest.
    is_logarithmic = ("loss" in name or "norm" in name) and low > 0 and high > 30 * low
    if is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.locator_params(axis="y", nbins=5)
        if low >= 0 and (low == high or name in _FROM_ZERO):
            top = max(high, *(each.highs.max() for each in curves.values()))
            axes.set_ylim(-0.02 * (top or 1), 1.08 * top or 1)
    axes.set_xlim(0, 1.03 * max(1, *(runs[number].scalars.step for number in curves)))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(round(1.5 * width), integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%.5g"))
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")), transparent=True)
    # An id has to be unique on a page.
    svg = re.sub(r'<g id="(curve|band)">', r'<g class="\1">', text.getvalue())
    svg = re.sub(r"\s+", " ", re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]))
    return Chart(name, Markup(svg), is_logarithmic)
