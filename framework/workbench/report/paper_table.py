"""Writes the results as CSV, Markdown and LaTeX, with a row for each setting. In each, users' text stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable

from framework.workbench.report.comparison import Cell, Comparison
from framework.workbench.report.seeds import Setting
from framework.workbench.report.settings import differing

_MARK = "Visionrig report"
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After \\ or a rule, the first two would start an argument. The last three would form ligatures.
    **{character: f"{{{character}}}" for character in "[*-`'"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"{''}",
}


def as_csv(comparison: Comparison) -> str:
    """Returns the keys that differ, and each result's mean and deviation unrounded. A tested one has its interval."""
    settings = comparison.settings
    columns: dict[str, list[object]] = {
        "setting": [each.name for each in settings],
        "seeds": [_count_seeds(each) for each in settings],
        **({"folds": [each.folds and each.count for each in settings]} if "folds" in comparison.units else {}),
        "finished": ["no" if each.is_open else "yes" for each in settings],
    }
    configured = [each for each in settings if each.settings]
    for key, texts in differing([each.settings | {"SEED": 0, "DATASETS.FOLD": 0} for each in configured]).items():
        values = dict(zip(configured, texts, strict=True))
        columns[key] = [
            value if type(value := each.settings.get(key)) in (int, float) else values.get(each) for each in settings
        ]
    for name in comparison.metrics:
        cells = [comparison.cell(each, name) for each in settings]
        columns[f"{name} mean"] = [cell.value for cell in cells]
        columns[f"{name} std"] = [cell.std for cell in cells]
        if any(cell.interval for cell in cells):
            columns[f"{name} baseline"] = [cell.baseline and cell.baseline.name for cell in cells]
            columns[f"{name} change"] = [cell.change for cell in cells]
            columns[f"{name} change low"] = [cell.interval and cell.interval[0] for cell in cells]
            columns[f"{name} change high"] = [cell.interval and cell.interval[1] for cell in cells]
    text = io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([*map(_spreadsheet_cell, row)] for row in rows)
    return text.getvalue()


def as_markdown(comparison: Comparison) -> str:
    header, *rows = _rows(comparison, _markdown_text, " ± ", " †", " ‡")
    rule = ["---", *["---:"] * (len(header) - 1)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return f"<!-- {_MARK} -->\n\n{table}\n\n{_caption(comparison, _markdown_text, '±', '†', '‡')}\n"


def as_latex(comparison: Comparison) -> str:
    dagger, double_dagger = r"$^\dagger$", r"$^\ddagger$"
    header, *rows = _rows(comparison, _latex_text, r" $\pm$ ", dagger, double_dagger)
    caption = _caption(comparison, _latex_text, r"$\pm$", dagger, double_dagger)
    lines = [
        rf"% {_MARK}. The table needs \usepackage{{booktabs,graphicx}}.",
        r"\begin{table}",
        r"\centering",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrinks it only if it is too wide
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        rf"{' & '.join(header)} \\",
        r"\midrule",
        *(rf"{' & '.join(row)} \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{caption}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _rows(
    comparison: Comparison, escape: Callable[[str], str], plus_minus: str, real: str, unfinished: str
) -> list[list[str]]:
    """Returns the header and the rows. `real` and `unfinished` are the marks of such cells and settings."""

    def text(cell: Cell) -> str:
        if cell.value is None:
            return "n/a"
        spread = "" if cell.std is None else plus_minus + cell.spread
        return cell.text(cell.value) + spread + (real if cell.is_real else "")

    has_folds = "folds" in comparison.units
    rows = [["Setting", "Seeds", *(["Folds"] if has_folds else []), *map(escape, comparison.key_metrics)]]
    for setting in comparison.settings:
        name = escape(setting.name) + (unfinished if setting.is_open else "")
        counts = [_count_seeds(setting), *([setting.folds and setting.count] if has_folds else [])]
        cells = (comparison.cell(setting, each) for each in comparison.key_metrics)
        rows.append([name, *map(str, counts), *map(text, cells)])
    return rows


def _count_seeds(setting: Setting) -> int:
    """Returns the number of its runs or, with folds, the most that any fold has."""
    return max(Counter(run.fold for run in setting.runs).values())


def _caption(comparison: Comparison, escape: Callable[[str], str], plus_minus: str, real: str, unfinished: str) -> str:
    cells = [comparison.cell(setting, name) for setting in comparison.settings for name in comparison.key_metrics]
    sentences = ["One seed a setting, which cannot tell whether a difference is real."]
    if any(cell.std is not None for cell in cells):
        sentences = [f"Mean {plus_minus} standard deviation over {comparison.units}."]
    if baselines := dict.fromkeys(cell.baseline.name for cell in cells if cell.baseline and cell.interval):
        sentences.append(f"{real} marks a real difference from {escape(' or '.join(baselines))}.")
        sentences.append(escape(comparison.method))
    if any(setting.is_open for setting in comparison.settings):
        sentences.append(f"{unfinished} marks a setting that is not finished.")
    if apart := [verdict.run.name for verdict in comparison.verdicts if verdict.other_test_set]:
        sentences.append(f"Scored on another test set: {escape('; '.join(apart))}.")
    return " ".join(sentences)


def _spreadsheet_cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)


def _markdown_text(text: str) -> str:
    # An underscore inside a word means nothing. The last two forms would become links, or emoji.
    return re.sub(r"[\\`*\[\]<>|&~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.", r"\\\g<0>", _one_line(text))


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in _one_line(text))
