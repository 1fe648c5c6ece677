"""Fills in the page's template."""

from datetime import datetime
from pathlib import PurePath

import jinja2

from framework.errors import some_of
from framework.version import __version__
from framework.workbench.report.charts import draw_charts
from framework.workbench.report.comparison import Comparison
from framework.workbench.report.pictures import VERDICT_COLOURS, picture_url
from framework.workbench.report.settings import default_settings, differing

_PHASES = {
    "steps": ("Steps", "#3b5b8c"),
    "data": ("Waiting for data", "#e8833a"),
    "evaluation": ("Evaluation", "#5fb0a5"),
    "saving": ("Saving", "#b58bc4"),
    "start_up": ("Start-up", "#c9ced6"),
}


def render(comparison: Comparison, with_images: bool = True) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("framework.workbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": _duration,
        "some_of": some_of,
        "thousands": "{:,}".format,
        "percent": lambda part, whole=1: f"{100 * part / (whole or 1):.2f}%",
        "share": _share,
        "file_name": lambda name: "/".join(PurePath(name).relative_to(PurePath(name).anchor).parts[-2:]),
    }
    runs, judged = comparison.settings, comparison.verdicts
    configured = [run for run in runs if run.settings]
    leading, groups = draw_charts(runs, [verdict.metric for verdict in judged if verdict.metric])
    return environment.get_template("report.html").render(
        runs=runs,
        with_images=with_images,
        verdicts=judged,
        leading=leading,
        groups=groups,
        method=comparison.method,
        units=comparison.units,
        has_seeds=any(len(run.runs) > 1 for run in runs),
        results=comparison.result_tables(),
        classes=comparison.class_tables(),
        configured=configured,
        settings=differing([default_settings()] * (len(configured) == 1) + [run.config for run in configured]),
        phases=_PHASES,
        totals={run: sum(run.timing.seconds.values()) for run in runs if run.timing},
        picture_url=picture_url,
        verdict_colours=VERDICT_COLOURS,
        version=__version__,
        now=datetime.now().astimezone(),
    )


def _duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    if seconds < 3599.5:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    return "{} h {:02} min".format(*divmod(round(seconds / 60), 60))


def _share(part: float, whole: float = 1) -> str:
    share = part / (whole or 1)
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"
