"""Test a config's model against the contract, before a long run."""

import argparse

from framework.cli.arguments import add_config, config_overrides
from framework.config.node import get_cfg
from framework.runtime import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(args: argparse.Namespace) -> int:
    cfg = get_cfg()
    cfg.merge_from_file(args.config)
    cfg.merge_from_list(config_overrides(args, {}))
    from framework.resolve import resolve_config
    from framework.workbench.check_model.checks import check_model

    with log.to_console():
        failed = check_model(resolve_config(cfg))
        log.logger.info(f"Failed: {', '.join(failed)}." if failed else f"{cfg.MODEL.NAME} passes every check.")
    return 2 if failed else 0
