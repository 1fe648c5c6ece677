"""Finding the source files of a run's plugins, keeping a copy of them, and telling which have changed."""

import ast
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from framework.checkpoint.provenance_file import digest_of_source
from framework.checkpoint.record import PLUGIN_SOURCE
from framework.config.plugins import files_of_folder
from framework.io.files import atomic_write


def read_plugins(plugins: Iterable[str]) -> dict[str, bytes]:
    """Returns the text of each plugin's files and of the neighbours that they import, by path from its folder."""
    files: dict[Path, str] = {}
    for plugin in plugins:
        for top in _locate(plugin):
            home, waiting = top.parent, list(_modules(top))
            while waiting:
                if (file := waiting.pop(0)) not in files:
                    name = file.relative_to(home).as_posix()
                    files[file] = f"{len(files)}/{name}" if name in files.values() else name
                    if Path(plugin).exists():  # an installed module's neighbours are all the other libraries
                        waiting += [each for name in _find_imports(file) for each in _modules(home / name)]
    return {name: file.read_bytes() for file, name in files.items()}


def digests(source: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest_of_source(text) for name, text in source.items()}


def changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names of the files that were edited or removed. One that has only moved has not changed."""
    return [name for name, digest in before.items() if digest not in now.values()]


def keep_copy(source: Mapping[str, bytes], folder: Path, step: int) -> Path:
    """Writes the files into a folder of the run that is named for the step from which they are used."""
    copy = folder / PLUGIN_SOURCE / f"step_{step:08d}"
    for name, text in source.items():
        with atomic_write(copy / name) as partial:
            partial.write_bytes(text)
    return copy


def _locate(plugin: str) -> list[Path]:
    """Returns the files and packages that one entry of PLUGINS imports."""
    path = Path(plugin)
    if path.is_dir() and not (path / "__init__.py").is_file():
        return files_of_folder(path)
    if path.exists():
        return [path]
    spec = importlib.util.find_spec(plugin)
    origin = Path(spec.origin if spec and spec.origin else "")
    return [origin.parent if origin.name == "__init__.py" else origin] if origin.suffix == ".py" else []


def _modules(path: Path) -> Iterator[Path]:
    """Yields the module at a path, with or without its suffix, or all those of a package."""
    if (path / "__init__.py").is_file():
        for each in sorted(path.iterdir()):
            if not each.name.startswith("test_") and (each.suffix == ".py" or each.is_dir()):
                yield from _modules(each)
    elif (file := path.with_suffix(".py")).is_file():
        yield file


def _find_imports(file: Path) -> Iterator[str]:
    """Yields the top-level name of each absolute import, but for Visionrig itself."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
            yield from (top for name in names if (top := name.partition(".")[0]) != "framework")
