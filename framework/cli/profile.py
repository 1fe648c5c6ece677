"""Time a config's loader, its model and both, and say what to change."""

import argparse
import dataclasses
import json
import math
import sys
from contextlib import nullcontext, redirect_stdout

from framework.cli.arguments import add_config, config_overrides
from framework.config.node import get_cfg
from framework.distributed.environment import has_launcher
from framework.errors import UserError
from framework.runtime import log
from framework.runtime.memory import ask_for_huge_pages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="the least for each part (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON, and nothing else")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < math.inf:
        raise UserError(f"--seconds is above 0, not {args.seconds}.")
    if has_launcher():
        raise UserError("`profile` times one process. Start it alone, with that process's SOLVER.IMS_PER_BATCH.")
    cfg = get_cfg()
    cfg.merge_from_file(args.config)
    cfg.merge_from_list(config_overrides(args, {}))
    ask_for_huge_pages()
    from framework.training import start_process
    from framework.workbench.profile.advice import BOTTLENECKS, find_bottleneck, suggest_changes
    from framework.workbench.profile.timing import measure

    with redirect_stdout(sys.stderr) if args.json else nullcontext(), start_process(cfg) as (cfg, device):
        speeds, loader = measure(cfg, device, args.seconds)
        slowest, advice = find_bottleneck(speeds), suggest_changes(cfg, device, loader, speeds)
        lines = [
            f"Images a second on {device}, in batches of {cfg.SOLVER.IMS_PER_BATCH}:",
            f"  the loader alone {speeds.loader:12,.1f}   workers: {loader.num_workers}",
            f"  the model alone  {speeds.model:12,.1f}",
            f"  both together    {speeds.together:12,.1f}   waiting for data {speeds.waited:.0%} of the time",
            f"{BOTTLENECKS[slowest]} To try:",
            *(f"  {' '.join(filter(None, (each.key, each.value)))}: {each.reason}" for each in advice),
        ]
        log.logger.info("\n".join(["", *lines]))
    if args.json:
        findings = {
            "images_per_second": {"loader": speeds.loader, "model": speeds.model, "together": speeds.together},
            "data_wait_share": speeds.waited,
            "bottleneck": slowest,
            "changes": list(map(dataclasses.asdict, advice)),
        }
        print(json.dumps(findings, indent=2))
    return 0
