"""The `visionrig` command. A command's module imports the library only once it runs, so that help comes at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from framework import __version__
from framework.distributed.platforms import sagemaker
from framework.errors import print_failure

# Each command's module in this package, which has `add_arguments` and `run`.
_COMMANDS = {
    "new": "new",
    "check-data": "check_data",
    "check-model": "check_model",
    "plan": "plan",
    "find-lr": "find_lr",
    "train": "train",
    "sweep": "sweep",
    "profile": "profile",
    "predict": "predict",
    "export": "export",
    "report": "report",
    "score": "score",
    "list": "list_components",
    "download": "download",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake of the user's, 1 for any other failure."""
    if sys.getfilesystemencoding() == "ascii":
        # In the C locale, class and file names would read differently, or not at all. Python fixes that as it starts.
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="visionrig", description="Train image models from a config.")
    parser.add_argument("--version", action="version", version=f"visionrig {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    asked = [name for name in argv[:1] if name in _COMMANDS]
    modules = {name: import_module(f"{__name__}.{_COMMANDS[name]}") for name in asked or _COMMANDS}
    for name, module in modules.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    name = asked[0] if asked else parser.parse_args(argv).command
    is_job = name == "train" and sagemaker.is_job()
    if is_job:
        from framework.cli import sagemaker_job
    try:
        with sagemaker_job.reporting_failure() if is_job else nullcontext():
            # Flags may come between the KEY VALUE pairs, which argparse allows only in a parser with no subcommands.
            args = commands.choices[name].parse_intermixed_args(
                sagemaker_job.arguments(argv[1:]) if is_job else argv[1:]
            )
            return modules[name].run(args)
    except (Exception, KeyboardInterrupt) as error:
        status = print_failure(error)
    if (comm := sys.modules.get("framework.distributed.comm")) and comm.is_joined():
        # An orderly exit could wait for ever on a process group whose other members are mid-collective.
        os._exit(status)
    return status
