"""Ramp the learning rate, draw the loss against it, and suggest a value."""

import argparse
import functools
import json
import math
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from framework.cli.arguments import path_of
from framework.cli.train import add_run_arguments, count_processes, read_config
from framework.config.node import Config
from framework.distributed.launch import launch
from framework.errors import Interrupted, UserError
from framework.io.files import is_own_picture, require_ours
from framework.runtime import log
from framework.runtime.memory import ask_for_huge_pages
from framework.runtime.signals import exit_on_second_interrupt
from framework.workbench.find_lr.ramp import Ramp

_FEWEST_STEPS, _MOST_STEPS = 20, 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--output", default="find_lr.png", metavar="FILE.png", help="the curve (default: find_lr.png)")
    parser.add_argument("--json", action="store_true", help="print the suggestion and the curve as JSON")
    ramp = parser.add_argument_group("the ramp")
    ramp.add_argument("--steps", type=int, default=Ramp.steps, metavar="N", help="its length (default: %(default)s)")
    ramp.add_argument("--min-lr", type=float, default=Ramp.low, metavar="LR", help="its start (default: %(default)s)")
    ramp.add_argument("--max-lr", type=float, default=Ramp.high, metavar="LR", help="its end (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if not _FEWEST_STEPS <= args.steps <= _MOST_STEPS:
        raise UserError(f"--steps is from {_FEWEST_STEPS} to {_MOST_STEPS:,}, not {args.steps}.")
    if not 0 < args.min_lr < args.max_lr < math.inf:
        raise UserError(f"--min-lr is above 0 and below --max-lr, but they are {args.min_lr:g} and {args.max_lr:g}.")
    output = path_of(args, "output")
    if output.suffix.lower() != ".png" or output.is_dir():
        raise UserError(f"--output: {output} is a folder, or its name does not end in .png. Try find_lr.png.")
    require_ours(output, is_own_picture, "Give another --output.")
    cfg, _ = read_config(args)
    num_procs = count_processes(args.num_procs, cfg)
    ask_for_huge_pages()
    work = functools.partial(_find, cfg, Ramp(args.min_lr, args.max_lr, args.steps), output, args.json)
    with exit_on_second_interrupt():
        if num_procs > 1:
            return launch(work, num_procs, lambda _: None)
        work()
    return 0


def _find(cfg: Config, ramp: Ramp, output: Path, as_json: bool) -> None:
    from framework.workbench.find_lr.chart import draw_curve
    from framework.workbench.find_lr.ramp_run import run_ramp

    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        try:
            curve = run_ramp(cfg, ramp)
        except Interrupted as stop:
            raise Interrupted("A signal stopped the ramp.", stop.status - 128) from None
        if curve is None:
            return
        if not curve.losses:
            raise UserError("The loss is not finite on the first step. `visionrig check-model` may show why.")
        try:
            draw_curve(curve, cfg.SOLVER.BASE_LR, output)
        except OSError as error:
            raise UserError(f"--output: {output} cannot be written: {error.strerror}.") from None
        if curve.suggestion is None:
            raise UserError(
                f"The loss did not fall by more than its noise, so there is no suggestion. The curve is in {output}. "
                "Try more --steps, a larger SOLVER.IMS_PER_BATCH, or another --min-lr and --max-lr."
            )
        with log.to_console():
            if curve.is_still_falling:
                log.logger.warning("The loss was still falling at the ramp's end. A higher --max-lr may suggest more.")
            log.logger.info(f"The loss is lowest at a learning rate of {curve.lowest:.2g}. The curve is in {output}")
            log.logger.info(f"Suggested: SOLVER.BASE_LR {curve.suggestion:g}")
    if as_json:
        print(json.dumps({"suggested": curve.suggestion, "lr": curve.learning_rates, "total_loss": curve.losses}))
