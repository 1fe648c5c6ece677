"""Write the config that `train` would choose for a dataset, without training."""

import argparse

from framework.cli.arguments import add_data, config_overrides, path_of
from framework.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, "the dataset's folder")
    parser.add_argument(
        "--output", default="plan.yaml", metavar="FILE", help="the config to write (default: plan.yaml)"
    )


def run(args: argparse.Namespace) -> int:
    overrides, file = config_overrides(args, {}), path_of(args, "output")
    if "DATASETS.ROOT" not in overrides[::2]:
        raise UserError("Give --data FOLDER: a plan is made from the data.")
    from framework.workbench.plan.plan_file import write_plan
    from framework.workbench.plan.planning import make_plan

    print(write_plan(file, lambda: make_plan(overrides), overrides, "Move it away, or give another --output."))
    print(f"The plan is {file}. To run it: visionrig train --config {file}")
    return 0
