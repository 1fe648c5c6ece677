"""Importing the files, folders and modules that PLUGINS names, and those that installed packages offer."""

import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from framework.errors import UserError

ENTRY_POINTS = "visionrig.plugins"

_NOT_PLUGINS = (".*", "_*", "test_*", "*_test.py", "conftest.py", "setup.py")


def import_plugins(plugins: Iterable[str]) -> None:
    """Imports each plugin once. An error inside one is left to show its own traceback."""
    _import_installed()
    for plugin in plugins:
        path = Path(plugin).expanduser().resolve()
        if path.suffix == ".py" and path.is_file():
            _import_path(path, path)
        elif (path / "__init__.py").is_file():
            _import_path(path, path / "__init__.py")
        elif path.is_dir():
            _import_folder(path)
        else:
            _import_module(plugin)


@functools.cache
def _import_installed() -> None:
    for entry in sorted(importlib.metadata.entry_points(group=ENTRY_POINTS), key=lambda each: each.value):
        try:
            importlib.import_module(entry.module)
        except Exception as error:
            error.add_note(
                f"This happened while importing {entry.module}, the plugin of the installed package "
                f"{entry.dist and entry.dist.name}. Mend that package, or uninstall it."
            )
            raise


def files_of_folder(folder: Path) -> list[Path]:
    """Returns the plugins in a folder that is no package."""
    return [file for file in sorted(folder.glob("*.py")) if not any(map(file.match, _NOT_PLUGINS))]


def _import_folder(folder: Path) -> None:
    files = files_of_folder(folder)
    if not files:
        raise UserError(f"PLUGINS: the folder {folder} holds no Python file to import.")
    for file in files:
        _import_path(file, file)


def _import_module(name: str) -> None:
    missing = UserError(f"PLUGINS: {name} is not a .py file, a folder or an installed module.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise missing
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _import_path(path: Path, source: Path) -> None:
    # Last on the path, so a plugin can import its neighbours without hiding an installed module.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    if _resolves_to(path.stem, source):
        importlib.import_module(path.stem)
        return
    # Something else has the name: another project's model.py, say.
    name = f"visionrig_plugin_{hashlib.sha256(bytes(source)).hexdigest()[:8]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def _resolves_to(name: str, source: Path) -> bool:
    spec = importlib.util.find_spec(name) if "." not in name else None
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == source
