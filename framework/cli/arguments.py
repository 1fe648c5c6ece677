"""Arguments that several commands take."""

import argparse
import os
import re
from pathlib import Path

from framework.config.keys import KEYS
from framework.config.values import convert
from framework.errors import UserError


def add_config(parser: argparse.ArgumentParser, can_plan: bool = False) -> None:
    purpose = "a YAML file, or a recipe's name: coco_r18" + (" (default: planned from --data)" if can_plan else "")
    parser.add_argument("--config", required=not can_plan, metavar="FILE", help=purpose)
    add_data(parser, "the dataset's folder (default: under $VISIONRIG_DATASETS)")


def add_data(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--data", metavar="PATH", help=purpose)
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY VALUE", help="config keys to set: SOLVER.BASE_LR 1e-4. A folder is --data"
    )
    # By its own rule, argparse takes -1e-3 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def config_overrides(args: argparse.Namespace, flags: dict[str, str]) -> list[str]:
    """Returns the flags as KEY VALUE pairs, followed by the pairs that were typed."""
    data: str | None = args.data
    typed: list[str] = []
    for word in args.overrides:
        if len(typed) % 2:
            typed.append(word)
        elif data is None and _is_folder(word):
            data = word
        else:
            typed += word.split("=", 1)
    if data == "":
        raise UserError("--data is empty. Is a shell variable unset?")
    flags = flags | ({"DATASETS.ROOT": data} if data else {})
    return [word for key, value in flags.items() for word in (key, value)] + typed


def _is_folder(word: str) -> bool:
    """Tells whether a word in a key's place is the data folder. A folder that is missing must not pass for a key."""
    key = word.partition("=")[0]
    if key.partition(".")[0] in KEYS and "/" not in key:
        return False
    looks_like_key = "=" in word or key.isupper() or re.fullmatch(r"\w+(\.\w+)+", key) or key.upper() in KEYS
    return os.path.isdir(word) or "/" in key or not looks_like_key


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        required=True,
        metavar="FILE",
        help="a run's model_final.pth or checkpoint, or a detector of transformers: hf://owner/repo, or its folder",
    )
    parser.add_argument("--config", metavar="RECIPE", help="a recipe or a config file, for weights that carry none")


def add_runtime(parser: argparse.ArgumentParser, purpose: str = "what runs a .onnx file") -> None:
    parser.add_argument("--runtime", metavar="NAME", help=f"{purpose}: onnxruntime (the default) or openvino")


def add_masked_values(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys to set, such as masked ones")


def add_plugins(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--plugins", nargs="+", action="extend", default=[], metavar="PATH", help=purpose)


def path_of(args: argparse.Namespace, name: str) -> Path:
    if not getattr(args, name):
        raise UserError(f"--{name} is empty. Is a shell variable unset?")
    return convert(getattr(args, name), Path)
