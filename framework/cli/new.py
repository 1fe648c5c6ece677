"""Write a project with a model of your own, which trains as it is."""

import argparse
import shlex

from framework.cli.arguments import add_plugins, path_of
from framework.runtime import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the project's and its model's: my_net")
    parser.add_argument(
        "--task", default="classification", help="classification (the default), multi_label, detection, or a plugin's"
    )
    add_plugins(parser, "the files that register the task, if it is not built in")
    parser.add_argument("--folder", default="projects", help="where the project's own folder goes (default: projects)")


def run(args: argparse.Namespace) -> int:
    from framework.workbench.new.project import write_project

    folder = write_project(args.name, args.task, path_of(args, "folder"), args.plugins)
    config = shlex.quote(str(folder / "config.yaml"))
    with log.to_console():
        log.logger.info(
            f"The project is in {folder}. Its model is in model.py, and its README has the rest of these commands:\n\n"
            f"  visionrig check-model --config {config}\n  visionrig train --config {config}"
        )
    return 0
