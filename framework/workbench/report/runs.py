"""Reads a run's folder, also while the run is writing it."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from framework.errors import UserError, some_of
from framework.evaluation.summary import Results
from framework.evaluation.worst_file import WORST_FORMAT, WORST_IMAGES, WorstImages
from framework.metric_directions import Directions, guess_direction, read_directions
from framework.workbench.report.confusions import Confusion, read_confusions
from framework.workbench.report.scalars import Scalars, read_scalars
from framework.workbench.report.settings import read_settings

T = TypeVar("T")

_TIMING_FORMAT = 1
# The baseline is grey. The others start with Okabe and Ito's, which the colour-blind can tell apart.
_GREY, _COLOURS = "#6b7280", ("#0072b2", "#e69f00", "#cc79a7", "#009e73", "#d55e00", "#56b4e9", "#6a3d9a", "#8c6d31")


class Timing(msgspec.Struct):
    """timing.json, as the throughput hook writes it."""

    seconds: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e12)]]
    starts: int
    steps_timed: int
    max_iters: int
    finished: bool


@dataclass(eq=False)
class Run:
    """Holds a run's files. `worst` and `confusions` are keyed by test set prefix. `notes` list unreadable files."""

    name: str
    colour: str
    is_trained: bool = False
    is_finished: bool = False
    directions: Directions | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    results: Results = field(default_factory=dict)
    scalars: Scalars = field(default_factory=Scalars)
    timing: Timing | None = None
    worst: dict[str, WorstImages] = field(default_factory=dict)
    confusions: dict[str, list[Confusion]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def direction(self, result: str) -> str | None:
        """Returns `min` or `max`, or None if the run's evaluators have declared neither."""
        return guess_direction(result) if self.directions is None else self.directions.get(result)


def read_runs(paths: Sequence[str]) -> list[Run]:
    """Reads each folder once, even if it is given twice, as by `output/base output/*`."""
    if not all(paths):
        raise UserError("A RUN is empty. Is a shell variable unset?")
    folders: dict[str, Path] = {}
    try:
        for folder in (Path(os.path.expanduser(path)) for path in paths):
            _check(folder)
            folders.setdefault(os.path.realpath(folder), folder)
        names = _distinct_names([Path(os.path.abspath(folder)) for folder in folders.values()])
        colours = [_GREY] * (len(names) > 1) + [*_COLOURS] * len(names)
        return list(map(_read, folders.values(), names, colours))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _check(folder: Path) -> None:
    if not folder.exists():
        raise UserError(f"There is no folder {folder}. A RUN is the OUTPUT_DIR of `visionrig train`.")
    if not folder.is_dir():
        hint = f" Did you mean {folder.parent}?" * _is_run(folder.parent)
        raise UserError(f"{folder} is a file. A RUN is a folder: the OUTPUT_DIR of `visionrig train`.{hint}")
    if not _is_run(folder):
        inside = [each for each in sorted(folder.iterdir()) if _is_run(each)]
        hint = f"These in it are: {some_of(inside)}." if inside else "Give the OUTPUT_DIR of `visionrig train`."
        raise UserError(f"{folder} is not a run: it has no metrics.jsonl, results.json or log.txt of one. {hint}")


def _is_run(folder: Path) -> bool:
    """Tells whether this is a run's folder. A run that is still reading its data has only its log."""
    if any(os.path.isfile(folder / name) for name in ("metrics.jsonl", "results.json")):
        return True
    if not os.path.isfile(folder / "log.txt"):
        return False
    with (folder / "log.txt").open("rb") as log:
        return b" INFO Visionrig " in log.readline(200)


def _distinct_names(folders: list[Path]) -> list[str]:
    """Returns the shortest end of each path that no other has. An eval/ folder's name includes its run's."""

    def name(folder: Path) -> str:
        for count in range(1 + (folder.name == "eval"), len(folder.parts)):
            if sum(other.parts[-count:] == folder.parts[-count:] for other in folders) == 1:
                return "/".join(folder.parts[-count:])
        return "/".join(folder.parts[1:])

    return [name(folder) for folder in folders]


def _read(folder: Path, name: str, colour: str) -> Run:
    run = Run(name, colour, is_trained=(folder / "metrics.jsonl").exists(), directions=read_directions(folder))
    if (folder / "results.json").exists():
        run.results = _results(folder / "results.json")
    if (folder / "config.yaml").exists():
        run.settings = read_settings(folder / "config.yaml")
    if run.is_trained:
        run.scalars = read_scalars(folder / "metrics.jsonl")
    if lines := run.scalars.damaged_lines:
        run.notes.append(f"These lines of metrics.jsonl are damaged, and left out: {some_of(lines)}.")
    with _optional(run, "timing.json"):
        run.timing = _versioned(folder / "timing.json", Timing, _TIMING_FORMAT)
    run.is_finished = run.timing.finished if run.timing else (folder / "model_final.pth").exists()
    _read_test_set(run, folder, "")
    for file in sorted(folder.glob(f"*/{WORST_IMAGES}")):
        _read_test_set(run, folder, f"{file.parent.name}/")
    return run


def _read_test_set(run: Run, folder: Path, inner: str) -> None:
    prefix = ""
    with _optional(run, inner + WORST_IMAGES):
        worst = _versioned(folder / inner / WORST_IMAGES, WorstImages, WORST_FORMAT)
        # A first test set in an inner folder is of another evaluation, as in eval/.
        if bool(prefix := worst.prefix) == bool(inner):
            run.worst[prefix] = worst
    if bool(prefix) == bool(inner):
        with _optional(run, f"{inner}confusion_matrix.json"):
            run.confusions[prefix] = read_confusions(folder / inner / "confusion_matrix.json")


def _results(file: Path) -> Results:
    try:
        results = msgspec.convert(json.loads(file.read_bytes()), Results)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not a run's results ({error}). Evaluate again, or remove it.") from None
    return {name: value if value is not None and math.isfinite(value) else None for name, value in results.items()}


def _versioned(file: Path, kind: type[T], known: int) -> T:
    content: Any = json.loads(file.read_bytes())
    if isinstance(content, dict) and content.get("format") != known:
        raise ValueError(f"its format is {content.get('format')}, and this version of Visionrig reads {known}")
    return msgspec.convert(content, kind)


@contextmanager
def _optional(run: Run, name: str) -> Iterator[None]:
    """Turns an error in reading the file `name` into a note on the page."""
    try:
        yield
    except FileNotFoundError:
        pass
    except (OSError, ValueError, RecursionError) as error:
        run.notes.append(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.")
