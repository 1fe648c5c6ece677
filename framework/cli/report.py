"""Compare runs, with their seeds grouped, on one self-contained web page or in a table."""

import argparse
from pathlib import Path

from framework.config.values import convert
from framework.errors import UserError
from framework.runtime import log
from framework.workbench.report.outputs import check_output, log_verdicts, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run's OUTPUT_DIR, or a sweep's folder. The first is the baseline"
    )
    parser.add_argument(
        "--output",
        required=True,
        action="append",
        metavar="FILE",
        help="the page (.html) or the table (.csv, .md, .tex) to write. It may be given several times",
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="a result to test and to put in the table. It may be given several times (default: test the main one)",
    )
    parser.add_argument("--no-images", action="store_true", help="leave out the worst validation images")


def run(args: argparse.Namespace) -> int:
    if not all(args.output):
        raise UserError("--output is empty. Is a shell variable unset?")
    files = [convert(each, Path) for each in args.output]
    for file in files:
        check_output(file)
    from framework.workbench.report.comparison import Comparison
    from framework.workbench.report.runs import read_runs
    from framework.workbench.report.seeds import group_seeds

    comparison = Comparison(group_seeds(read_runs(args.runs)), args.metric)
    write_outputs(files, comparison, not args.no_images)
    with log.to_console():
        log_verdicts(comparison)
        log.logger.info(f"The report is in {', '.join(map(str, files))}")
    return 0
