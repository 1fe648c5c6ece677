"""Show the recipes and every registered component, with its arguments."""

import argparse
import inspect

from framework.config.declared import import_built_in_keys
from framework.config.node import get_cfg
from framework.config.plugins import import_plugins
from framework.config.sources import recipes
from framework.registry import Entry, Registry
from framework.registry.component import Signature
from framework.registry.registry import registries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="also show what this config's PLUGINS register")
    parser.add_argument("--plugins", nargs="+", default=[], metavar="PATH", help="also show what these register")


def run(args: argparse.Namespace) -> int:
    cfg = get_cfg()
    if args.config:
        cfg.merge_from_file(args.config)
    cfg.merge_from_list(["PLUGINS", args.plugins])
    import_built_in_keys()
    import_plugins(cfg.PLUGINS)

    print("Recipes")
    for name, path in recipes().items():
        print(f"  {name}\n      {path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")
    for title, registry in registries().items():
        print(f"\n{title}")
        for name, entry in sorted(registry.entries().items()):
            summary = inspect.cleandoc(entry.target.__doc__ or "(no docstring)").partition("\n")[0]
            print(f"  {name}({_arguments(registry, entry)})\n      {summary}")
    return 0


def _arguments(registry: Registry, entry: Entry) -> str:
    """Returns the parameters that ARGS can set, without those that the framework supplies."""
    signature = Signature(registry, entry)
    shown = [str(parameter) for name, parameter in signature.parameters.items() if name not in signature.supplied]
    return ", ".join([*shown, "..."] if signature.takes_any else shown)
