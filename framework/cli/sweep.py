"""Train a grid of settings over seeds and folds, or search ranges, and compare the results."""

import argparse
import importlib.util
import itertools
from collections.abc import Iterable

from framework.cli.arguments import add_config, config_overrides, path_of
from framework.config.aliases import processor_override
from framework.config.node import Config, get_cfg
from framework.config.sources import find_config
from framework.distributed.environment import has_launcher
from framework.errors import UserError
from framework.runtime import log
from framework.runtime.signals import exit_on_second_interrupt
from framework.workbench.sweep.grid import MOST_RUNS, combinations, read_axes
from framework.workbench.sweep.search_file import read_search_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--output", required=True, metavar="FOLDER", help="for the runs, the summary and the report")
    parser.add_argument(
        "--set",
        nargs="+",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a key's values. Every combination is run, and the first is the baseline",
    )
    parser.add_argument("--search", metavar="FILE", help="a YAML file of ranges to explore with Optuna")
    parser.add_argument("--seeds", type=int, metavar="N", help="runs of each setting, from SEED on (default: 1)")
    parser.add_argument("--folds", type=int, metavar="K", help="cross-validate: hold out each of K parts once")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (default: one a free GPU, or else 1)")
    parser.add_argument("--num-procs", type=int, default=1, metavar="N", help="processes of each run, one a GPU")


def run(args: argparse.Namespace) -> int:
    for flag, count in (("--seeds", args.seeds), ("--jobs", args.jobs), ("--num-procs", args.num_procs)):
        if count is not None and not 1 <= count <= MOST_RUNS:
            raise UserError(f"{flag} is from 1 to {MOST_RUNS:,}, not {count}.")
    if args.folds is not None and not 2 <= args.folds <= MOST_RUNS:
        raise UserError(f"--folds is from 2 to {MOST_RUNS:,}, not {args.folds}.")
    if has_launcher():
        raise UserError("`sweep` starts its runs itself. Start it alone, with --num-procs for the GPUs of each run.")
    if args.search is not None and args.set:
        raise UserError("--set and --search do not go together. A key of the search may have a list of choices.")
    folder, axes = path_of(args, "output"), read_axes(_take_axes(args))
    search = None if args.search is None else read_search_file(path_of(args, "search"))
    overrides = config_overrides(args, processor_override(lambda: False))
    _refuse_own_keys(overrides[::2], axes, search.space if search else ())
    if args.folds:
        overrides += ["DATASETS.FOLDS", str(args.folds)]

    base = get_cfg()
    base.merge_from_file(args.config)
    shared = _with_seed_and_folds(base, overrides)
    seeds, folds = _seeds(shared, axes.pop("SEED", None), args.seeds), shared.DATASETS.FOLDS
    choices = combinations(axes, len(seeds) * max(folds, 1))
    if search and not importlib.util.find_spec("optuna"):
        raise UserError("--search needs Optuna: pip install optuna")
    from framework.workbench.sweep.record import lock_sweep
    from framework.workbench.sweep.sweep import Plan, run_grid

    plan = Plan(folder, base, overrides, find_config(args.config).stem, seeds, args.jobs, args.num_procs, folds)
    with log.to_console(), exit_on_second_interrupt(), lock_sweep(folder):
        log.logger.info("Checking the configs and their data.")
        if not search:
            return run_grid(plan, choices)
        from framework.workbench.sweep.search import run_search

        return run_search(plan, search)


def _take_axes(args: argparse.Namespace) -> list[str]:
    """Returns the words of --set. argparse also gives it the KEY VALUE pairs that follow, which are handed on."""
    axes = []
    for first, *others in args.set:
        further = list(itertools.takewhile(lambda word: "=" in word, others))
        axes += [first, *further]
        args.overrides += others[len(further) :]
    return axes


def _refuse_own_keys(given: Iterable[str], varied: Iterable[str], searched: Iterable[str]) -> None:
    if "DATASETS.FOLD" in (*given, *varied, *searched) or "DATASETS.FOLDS" in (*varied, *searched):
        raise UserError("A sweep trains every setting on every fold. Give --folds K, and neither a fold nor several K.")
    if "OUTPUT_DIR" in (*given, *varied, *searched):
        raise UserError("A sweep gives each run its OUTPUT_DIR, inside --output. Leave that key out.")
    for key in searched:
        if key in ("SEED", "TEST.BEST_METRIC", "TEST.BEST_MODE"):
            raise UserError(f"--search cannot explore {key}, since its trials would not compare.")


def _with_seed_and_folds(base: Config, overrides: list[str]) -> Config:
    """Returns `base` with only the overrides that bear on those. The others may need a setting's values first."""
    cfg, pairs = base.clone(), zip(overrides[::2], overrides[1::2], strict=False)
    cfg.merge_from_list([word for pair in pairs if pair[0] in ("SEED", "DATASETS.FOLDS") for word in pair])
    return cfg


def _seeds(shared: Config, listed: list[str] | None, count: int | None) -> list[int]:
    """Returns those of `--set SEED=...`, or else `count` from the config's own on."""
    if listed and count:
        raise UserError("--seeds and --set SEED both give the seeds. Keep one.")
    cfg, seeds = shared.clone(), []
    for text in listed or ():
        cfg.merge_from_list(["SEED", text])
        seeds.append(cfg.SEED)
    return list(dict.fromkeys(seeds)) or list(range(cfg.SEED, cfg.SEED + (count or 1)))
