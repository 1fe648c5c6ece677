"""Fetch a public dataset."""

import argparse
from pathlib import Path

from framework.config.values import convert
from framework.data.datasets.download import SOURCES, download
from framework.data.datasets.location import datasets_folder
from framework.errors import UserError
from framework.runtime import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("--output", metavar="FOLDER", help="default: $VISIONRIG_DATASETS/NAME, or datasets/NAME")
    parser.add_argument("--mirror", default="", metavar="URL", help="another server with the same files and paths")


def run(args: argparse.Namespace) -> int:
    folder = convert(args.output, Path) if args.output else datasets_folder() / args.name
    with log.to_console():
        try:
            download(SOURCES[args.name], folder, args.mirror)
        except OSError as error:
            raise UserError(f"{args.name} cannot be written to {folder}: {error}.") from None
    print(f"{args.name} is in {folder}")
    return 0
