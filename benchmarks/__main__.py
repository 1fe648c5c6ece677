"""Runs a benchmark: `python -m benchmarks NAME [ARGUMENTS]`. With no name, lists them."""

import ast
import importlib
import sys
from pathlib import Path


def find_benchmarks() -> dict[str, Path]:
    """Returns the file of each benchmark, by name. A benchmark is a group's module that has a `main`."""
    files = sorted(Path(__file__).parent.glob("*/*.py"))
    return {file.stem: file for file in files if "\ndef main(" in file.read_text(encoding="utf-8")}


def main() -> int:
    benchmarks = find_benchmarks()
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in benchmarks:
        sys.argv = [f"benchmarks {name}", *arguments]
        return importlib.import_module(f"benchmarks.{benchmarks[name].parent.name}.{name}").main() or 0
    print(__doc__)
    for group in sorted({file.parent for file in benchmarks.values()}):
        print(f"\n{_summary(group / '__init__.py')}")
        for each, file in benchmarks.items():
            if file.parent == group:
                print(f"  {each:20}{_summary(file)}")
    if name in ("-h", "--help"):
        return 0
    sys.exit(f"\n{name} is not one of these benchmarks.")


def _summary(file: Path) -> str:
    """Returns the first line of a module's docstring, without importing the module."""
    return (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]


if __name__ == "__main__":
    sys.exit(main())
