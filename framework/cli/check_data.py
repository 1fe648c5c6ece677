"""Show what is in a dataset, what will be repaired, and every error."""

import argparse
import json
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from framework.config.node import Config, get_cfg
from framework.config.plugins import import_plugins
from framework.config.values import convert
from framework.errors import UserError
from framework.io.files import PICTURE_MARK, is_own_picture, require_ours
from framework.runtime import log

if TYPE_CHECKING:
    from framework.workbench.check_data.checks import DataReport

_MOST_CLASSES = 200
_PICTURES = ("classes.png", "samples.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="PATH", help="the dataset's folder, or an annotation file")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
    parser.add_argument("--output", metavar="FOLDER", help="draw samples.png and classes.png there")
    parser.add_argument("--config", metavar="FILE", help="check for this config's model and transforms")
    parser.add_argument("--decode", action="store_true", help="decode every image, and not only its header")
    parser.add_argument("--format", metavar="NAME", help="the layout, where the folder fits several")
    parser.add_argument("--plugins", nargs="+", default=[], metavar="PATH", help="files that register other readers")


def run(args: argparse.Namespace) -> int:
    from framework.workbench.check_data.checks import check_data

    if not args.data:
        raise UserError("--data is empty. Is a shell variable unset?")
    cfg, path = get_cfg(), convert(args.data, Path)
    for name in _PICTURES if args.output else ():
        require_ours(convert(args.output, Path) / name, is_own_picture, "Move it away, or give another --output.")
    with redirect_stdout(sys.stderr), log.to_console():
        if args.config:
            cfg.merge_from_file(args.config)
        cfg.merge_from_list(["PLUGINS", args.plugins, "DATASETS.FORMAT", args.format or cfg.DATASETS.FORMAT])
        import_plugins(cfg.PLUGINS)
        task = None
        if args.config:
            from framework.tasks.build import build_task

            task = build_task(cfg)
        if task and not task.uses_readers:
            from framework.workbench.check_data.own_datasets import check_own_datasets

            report = check_own_datasets(path, cfg)
        else:
            report = check_data(path, cfg, task, args.decode)
        if task and not report.findings.error_count:
            from framework.workbench.check_data.reach import report_reach

            report_reach(path, cfg, task, report.findings)
        written = _draw(report, cfg if args.config else None, path, convert(args.output, Path)) if args.output else []
    if args.json:
        print(json.dumps(_as_json(report), indent=2))
    else:
        with log.to_console():
            log.logger.info("\n".join([*_as_text(report, path), *(f"Wrote {file}" for file in written)]))
    return 2 if report.findings.error_count else 0


def _draw(report: "DataReport", cfg: Config | None, path: Path, folder: Path) -> list[Path]:
    from PIL.PngImagePlugin import PngInfo

    from framework.workbench.check_data.chart import write_chart
    from framework.workbench.check_data.samples import draw_augmented_samples, draw_stored_samples
    from framework.workbench.check_data.sheet import make_sheet

    chart, sheet = (folder / name for name in _PICTURES)
    pictures, written, mark = [], [], PngInfo()
    mark.add_text("Software", PICTURE_MARK)
    with report.findings.collecting():
        if cfg and not report.findings.error_count:
            from framework.resolve import resolve_config

            cfg.DATASETS.ROOT = path
            log.logger.setLevel(logging.ERROR)  # the report has all that the dataset would say
            pictures = draw_augmented_samples(resolve_config(cfg))
        elif report.splits:
            pictures = draw_stored_samples(next(iter(report.splits.values())), report.tones)
    try:
        if report.classes or pictures:
            folder.mkdir(parents=True, exist_ok=True)
        if report.classes:
            write_chart(report, chart)
            written.append(chart)
        if pictures:
            make_sheet(pictures).save(sheet, pnginfo=mark)
            written.append(sheet)
        elif report.classes:
            sheet.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"--output: {folder} cannot be written to: {error.strerror}.") from None
    return written


def _as_json(report: "DataReport") -> dict[str, object]:
    return {
        "splits": {
            name: {"images": images, "annotations": annotations} for name, (images, annotations) in report.sizes.items()
        },
        "classes": report.classes,
        "repairs": [text for text, _ in report.findings.repairs],
        "errors": report.findings.errors(),
    }


def _as_text(report: "DataReport", path: Path) -> list[str]:
    lines = []
    if report.sizes:
        source = f"layout {report.layout.entry.name}" if report.layout else "read by the config's datasets"
        lines += [f"{path}: {source}, {len(report.classes):,} classes", ""]
        rows = [["", *report.sizes], ["images", *(f"{images:,}" for images, _ in report.sizes.values())]]
        if report.layout and report.layout.has_objects:
            rows.append(["objects", *(f"{objects:,}" for _, objects in report.sizes.values())])
        for name in report.classes[:_MOST_CLASSES]:
            shown = name if name.isprintable() else repr(name)
            rows.append([f"  {shown}", *(f"{counts[name]:,}" for counts in report.counts.values())])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines += ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        if len(report.classes) > _MOST_CLASSES:
            lines.append(f"  and {len(report.classes) - _MOST_CLASSES:,} more")
        lines.append("")
    for title, texts in (
        ("Repairs and notes", [text for text, _ in report.findings.repairs]),
        ("Errors", report.findings.errors()),
    ):
        lines += [f"{title}:", *(f"- {text}" for text in texts), ""] if texts else []
    return lines if report.findings.error_count else [*lines, "No errors."]
