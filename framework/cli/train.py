"""Train a model, by a config or by a plan that is made from the data. Continue its run, or evaluate it."""

import argparse
import functools
from pathlib import Path

from framework.cli.arguments import add_config, add_runtime, config_overrides
from framework.config.aliases import ALIASES, alias_overrides, processor_override
from framework.config.node import Config, get_cfg
from framework.config.sources import find_config
from framework.distributed.environment import has_launcher
from framework.distributed.platforms import sagemaker, torchrun
from framework.errors import UserError
from framework.registry import MODELS
from framework.runtime.garbage_collector import import_without_gc
from framework.runtime.memory import ask_for_huge_pages
from framework.runtime.signals import exit_on_second_interrupt, stop_with_parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, can_plan=True)
    parser.add_argument("--eval-only", action="store_true", help="evaluate the run's newest weights, or MODEL.WEIGHTS")
    add_runtime(parser)


def add_run_arguments(parser: argparse.ArgumentParser, can_plan: bool = False) -> None:
    """Adds the arguments that say what is trained, and on how many processes."""
    add_config(parser, can_plan)
    parser.add_argument("--num-procs", type=int, metavar="N", help="processes to start, one a GPU")
    aliases = parser.add_argument_group("flags of the scripts that the recipes replace")
    for alias in ALIASES:
        aliases.add_argument(alias.flag, dest=alias.flag, metavar=alias.metavar, help=f"sets {alias.key}")


def read_config(args: argparse.Namespace) -> tuple[Config, list[str]]:
    """Returns the config that `add_run_arguments` describes, and the KEY VALUE pairs that have changed its file's."""
    cfg = get_cfg()
    cfg.merge_from_file(args.config)
    device = processor_override(functools.partial(_reads_processor, cfg.MODEL.NAME))
    overrides = config_overrides(args, device | alias_overrides(vars(args)))
    if sagemaker.is_job():
        from framework.cli.sagemaker_job import folder_overrides

        cfg.merge_from_list(folder_overrides(overrides) + overrides)
    else:
        cfg.merge_from_list(overrides)
    cfg.freeze()
    return cfg, overrides


def run(args: argparse.Namespace) -> int:
    if args.config is None:
        from framework.workbench.plan.planned_run import find_plan

        typed = config_overrides(args, alias_overrides(vars(args)))
        plan = find_plan(typed, is_for_others=(args.num_procs or 1) > 1, may_plan=not args.eval_only)
        args.config, args.overrides = str(plan), [*args.overrides, "OUTPUT_DIR", str(plan.parent)]
    cfg, overrides = read_config(args)
    num_procs = count_processes(args.num_procs, cfg)
    if args.runtime and not args.eval_only:
        raise UserError("--runtime is for --eval-only, with a .onnx file as MODEL.WEIGHTS.")

    ask_for_huge_pages()
    with_config = functools.partial(_run_here, args.eval_only, args.runtime, overrides, find_config(args.config))
    work = functools.partial(with_config, cfg)
    if sagemaker.is_job():
        from framework.cli.sagemaker_job import run_as_job

        work = functools.partial(run_as_job, with_config, cfg, overrides[::2])
    if torchrun.launch_id():
        stop_with_parent()
    with exit_on_second_interrupt():
        if num_procs > 1:
            from framework.cli.sagemaker_job import report_failure
            from framework.distributed.launch import launch

            return launch(work, num_procs, report_failure)
        work()
    return 0


def _reads_processor(model: str) -> bool:
    """Tells whether the model replaces a script that reads the environment variable PROCESSOR."""
    return model in MODELS and MODELS.entry(model).options["reads_processor"]


def count_processes(asked: int | None, cfg: Config) -> int:
    """Returns how many processes to start, given --num-procs."""
    if asked is None:
        is_ours_to_start = sagemaker.is_job() and not has_launcher() and cfg.MODEL.DEVICE.lower() in ("auto", "cuda")
        return max(1, sagemaker.job().gpus) if is_ours_to_start else 1
    if asked < 1:
        raise UserError(f"--num-procs must be at least 1, not {asked}.")
    if asked > 1 and has_launcher():
        raise UserError("A launcher such as torchrun has started the processes already. Leave out --num-procs.")
    return asked


def _run_here(eval_only: bool, runtime: str | None, overrides: list[str], config_file: Path, cfg: Config) -> None:
    import_without_gc("framework.training")
    from framework.training import train
    from framework.workbench.demo import needs_sample, train_on_sample

    if eval_only:
        from framework.eval_only import evaluate

        evaluate(cfg, config_file, runtime)
    elif needs_sample(cfg):
        train_on_sample(cfg, overrides, config_file.stem)
    else:
        train(cfg)
