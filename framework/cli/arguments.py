"""Arguments that several commands take."""

import argparse
from pathlib import Path

from framework.config.values import convert
from framework.errors import UserError


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, metavar="FILE", help="a run's model_final.pth, or a checkpoint")


def add_plugins(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--plugins", nargs="+", action="extend", default=[], metavar="PATH", help=purpose)


def path_of(args: argparse.Namespace, name: str) -> Path:
    if not getattr(args, name):
        raise UserError(f"--{name} is empty. Is a shell variable unset?")
    return convert(getattr(args, name), Path)
