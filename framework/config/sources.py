"""Finds a config file, and reads it with its `_BASE_` files."""

import os
from pathlib import Path
from typing import Any

from framework.config.keys import CONFIG_VERSION
from framework.config.values import convert
from framework.config.yaml_text import Section, read_yaml
from framework.errors import UserError, suggest

MAX_BASES = 32


def recipes() -> dict[str, Path]:
    """Returns the shipped recipes by name. They are inside the installed package, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    files = [*sorted(folder.glob("*.yaml")), *sorted(folder.glob("detectron2/*.yaml"))]
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def run_name(path: Path) -> str:
    """Returns the name of a config file's run: a recipe's name, which may have a folder, or else the file's stem."""
    return next((name for name, file in recipes().items() if file == path.resolve()), path.stem)


def find_config(name: str, folder: Path = Path(), where: str = "") -> Path:
    """Returns the file for `name`: a path relative to `folder`, or a recipe's name. `where` prefixes the error."""
    path = folder / os.path.expanduser(name)
    if path.exists() and not path.is_dir():
        return path
    shipped = recipes()
    if name in shipped:
        return shipped[name]
    raise UserError(
        f"{where}{path} is neither a config file nor the name of a recipe. {suggest(Path(name).stem, shipped)}"
    )


def read_with_bases(path: Path) -> list[Section]:
    """Returns the contents of a file and of its bases in merging order, with the file itself last.

    A list of bases is merged from left to right. A file that several of them build on comes once, at its first place,
    so that it does not undo what an earlier base has changed.
    """
    sections: dict[Path, Section] = {}

    def read(chain: list[Path]) -> None:
        section = _read_config_file(chain[-1])
        bases = _get_converted(section, "_BASE_", list[str]) or []
        section.pop("_BASE_", None)
        for name in filter(None, bases):
            where = f"{section.origins['_BASE_']}: _BASE_: "
            base = find_config(name, chain[-1].parent, where)
            if any(base.resolve() == earlier.resolve() for earlier in chain):
                raise UserError(f"{where}the bases form a cycle: {' -> '.join(map(str, [*chain, base]))}.")
            if base.resolve() not in sections:
                if len(chain) + len(sections) > MAX_BASES:
                    raise UserError(f"{where}more than {MAX_BASES} bases, the limit.")
                read([*chain, base])
        sections[chain[-1].resolve()] = section

    read([path])
    return list(sections.values())


def locate_plugin(plugin: str, folder: Path = Path()) -> str:
    """Returns a plugin's absolute path, or `plugin` unchanged if it can only be a module name."""
    path = folder / os.path.expanduser(plugin)
    if not path.exists() and path.with_name(f"{path.name}.py").is_file():
        path = path.with_name(f"{path.name}.py")
    is_module = not plugin.endswith(".py") and all(part.isidentifier() for part in plugin.split("."))
    return plugin if is_module and not path.exists() else os.path.abspath(path)


def _read_config_file(path: Path) -> Section:
    section = read_yaml(path)
    if section is None:
        return Section()
    if not isinstance(section, Section):
        raise UserError(f"{path}: a config is a mapping of keys, such as `SEED: 1`, with a space after each colon.")
    version = _get_converted(section, "VERSION", int)
    if version and version > CONFIG_VERSION:
        raise UserError(
            f"{section.origins['VERSION']}: the file has config version {version}, and this Visionrig reads up to "
            f"{CONFIG_VERSION}. It is for a newer Visionrig, or for another program."
        )
    if plugins := _get_converted(section, "PLUGINS", list[str]):
        section["PLUGINS"] = [locate_plugin(plugin, path.parent) for plugin in plugins]
    return section


def _get_converted(section: Section, name: str, kind: Any) -> Any:
    try:
        return None if section.get(name) is None else convert(section[name], kind)
    except ValueError as error:
        raise UserError(f"{section.origins[name]}: {name}: {error}") from None
