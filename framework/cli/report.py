"""Compare runs on one self-contained web page."""

import argparse

from framework.cli.arguments import path_of
from framework.errors import UserError
from framework.io.files import has_mark, require_ours, write_text
from framework.runtime import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's OUTPUT_DIR. The first is the baseline")
    parser.add_argument("--output", required=True, metavar="FILE.html", help="the page to write")
    parser.add_argument("--no-images", action="store_true", help="leave out the worst validation images")


def run(args: argparse.Namespace) -> int:
    output = path_of(args, "output")
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise UserError(f"--output: {output} is a folder, or its name does not end in .html. Try report.html.")
    require_ours(output, lambda file: has_mark(file, rb"Visionrig report</title>"), "Give another --output.")
    from framework.workbench.report.comparison import verdicts
    from framework.workbench.report.page import render
    from framework.workbench.report.runs import read_runs

    runs = read_runs(args.runs)
    page = render(runs, not args.no_images)
    try:
        write_text(output, page)
    except OSError as error:
        raise UserError(f"--output: {output} cannot be written: {error.strerror}.") from None
    with log.to_console():
        for verdict in verdicts(runs):
            for note in verdict.notes:
                log.logger.warning(f"{verdict.run.name}: {note}")
            log.logger.info(verdict.sentence)
        log.logger.info(f"The report is in {output}")
    return 0
