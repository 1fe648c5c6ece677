"""Reads a run's folder, also while the run is writing it."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from framework.checkpoint.provenance_file import Provenance, digest_of_plugins, digest_of_source, read_provenance
from framework.config.derived import distinct_names
from framework.errors import UserError, some_of
from framework.evaluation.summary import Results
from framework.evaluation.worst_file import WORST_FORMAT, WORST_IMAGES, WorstImages
from framework.metric_directions import Directions, guess_direction, read_directions
from framework.workbench.report.checkpoint_header import provenance_in_checkpoint
from framework.workbench.report.confusions import Confusion, read_confusions
from framework.workbench.report.scalars import Scalars, of_a_class, read_scalars
from framework.workbench.report.settings import read_settings
from framework.workbench.sweep.summary import is_sweep, read_summary

T = TypeVar("T")

_TIMING_FORMAT = 1


class Timing(msgspec.Struct):
    """timing.json, as the throughput hook writes it."""

    seconds: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e12)]]
    starts: int
    steps_timed: int
    max_iters: int
    finished: bool


@dataclass(frozen=True)
class SweepSetting:
    """Identifies one setting of a sweep, by its folder."""

    folder: Path
    label: str


@dataclass(eq=False)
class Run:
    """Holds a run's files.

    Attributes:
        in_sweep: the setting that it is a seed of, if it was found through its sweep's folder.
        plugin_code: a digest of each version of the plugins that it was trained with, as far as that is known.
        settings, unmasked: config.yaml by key. The second is only for comparing, since it may have secrets.
        classes: the class names of each result that is given by class, such as `bbox/AP`.
        worst, confusions: by the prefix of the test set.
        notes: what could not be read.
    """

    name: str
    folder: Path
    in_sweep: SweepSetting | None = None
    plugin_code: frozenset[str] = frozenset()
    provenance: Provenance = field(default_factory=Provenance)
    length: int | None = None
    is_trained: bool = False
    is_finished: bool = False
    directions: Directions | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    unmasked: dict[str, Any] = field(default_factory=dict, repr=False)
    results: Results = field(default_factory=dict)
    classes: dict[str, frozenset[str]] = field(default_factory=dict)
    scalars: Scalars = field(default_factory=Scalars)
    timing: Timing | None = None
    worst: dict[str, WorstImages] = field(default_factory=dict)
    confusions: dict[str, list[Confusion]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def test_sets(self) -> dict[str, dict[str, Any]]:
        """The entries of DATASETS.TEST, by the prefix of their results."""
        listed = self.unmasked.get("DATASETS.TEST")
        choices = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        names = distinct_names([str(each.get("NAME")) for each in choices])
        return {f"{names[place]}/" if place else "": each for place, each in enumerate(choices)}

    @property
    def folds(self) -> int:
        """The number of folds of the cross-validation that it is part of, or else 0."""
        return count if isinstance(count := self.settings.get("DATASETS.FOLDS"), int) and count > 1 else 0

    @property
    def fold(self) -> int | None:
        """The fold that it holds out, if any."""
        return fold if self.folds and isinstance(fold := self.settings.get("DATASETS.FOLD"), int) else None

    @property
    def prefixes(self) -> list[str]:
        return list(dict.fromkeys(["", *self.worst, *self.provenance.test_sets]))

    def direction(self, result: str) -> str | None:
        """Returns `min` or `max`, or None if the run's evaluators have declared neither."""
        return guess_direction(result) if self.directions is None else self.directions.get(result)


def read_runs(paths: Sequence[str]) -> list[Run]:
    """Reads the folders of runs, sweeps and sweeps' settings. A run is read once, as for `output/base output/*`."""
    if not all(paths):
        raise UserError("A RUN is empty. Is a shell variable unset?")
    found: dict[str, tuple[Path, SweepSetting | None]] = {}
    try:
        for given in (Path(os.path.expanduser(path)) for path in paths):
            for folder, setting in _runs_in(given):
                found.setdefault(os.path.realpath(folder), (folder, setting))
        names = _distinct_names([Path(os.path.abspath(folder)) for folder, _ in found.values()])
        return [read_run(name, *place) for name, place in zip(names, found.values(), strict=True)]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _runs_in(folder: Path) -> list[tuple[Path, SweepSetting | None]]:
    """Returns the folder itself or, if it is a sweep's or one of its settings', the runs that have started in it."""
    real = folder.resolve()
    sweep = next(filter(is_sweep, (real, real.parent)), None) if real.is_dir() else None
    if sweep is None or is_run(folder):
        _check(folder)
        return [(folder, None)]
    labels = {sweep / run: each.label for each in read_summary(sweep) for run in (*each.runs, *each.left_out)}
    # The summary has only the latest grid's runs.
    unlisted = (run for run in sorted(sweep.glob("*/seed_*")) if re.fullmatch(r"seed_\d+(_fold_\d+)?", run.name))
    by_setting = {run.parent: label for run, label in labels.items()}
    runs: list[tuple[Path, SweepSetting | None]] = [
        (run, SweepSetting(run.parent, by_setting.get(run.parent, run.parent.name.replace(",", ", "))))
        for run in dict.fromkeys([*labels, *unlisted])
        if real in run.parents and is_run(run)
    ]
    if not runs:
        raise UserError(f"{folder} has no run that has started.")
    return runs


def _check(folder: Path) -> None:
    if not folder.exists():
        raise UserError(f"There is no folder {folder}. A RUN is the OUTPUT_DIR of `visionrig train`.")
    if not folder.is_dir():
        hint = f" Did you mean {folder.parent}?" * (is_run(folder.parent) or is_sweep(folder.parent))
        raise UserError(f"{folder} is a file. A RUN is a folder: the OUTPUT_DIR of `visionrig train`.{hint}")
    if not is_run(folder):
        inside = [each for each in sorted(folder.iterdir()) if is_run(each)]
        hint = f"These in it are: {some_of(inside)}." if inside else "Give the OUTPUT_DIR of `visionrig train`."
        raise UserError(f"{folder} is not a run: it has no metrics.jsonl, results.json or log.txt of one. {hint}")


def is_run(folder: Path) -> bool:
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


def read_run(name: str, folder: Path, in_sweep: SweepSetting | None) -> Run:
    run = Run(name, folder.absolute(), in_sweep)
    run.is_trained, run.directions = (folder / "metrics.jsonl").exists(), read_directions(folder)
    if (folder / "results.json").exists():
        run.results = read_results(folder)
        by_class = sorted(filter(None, map(of_a_class, run.results)))
        run.classes = {key: frozenset(name for _, name in pairs) for key, pairs in groupby(by_class, itemgetter(0))}
    if (folder / "config.yaml").exists():
        run.settings, run.unmasked = read_settings(folder / "config.yaml")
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
    run.provenance = read_provenance(folder) or _provenance_in_checkpoint(run) or Provenance()
    run.plugin_code, run.length = _plugin_code(folder, run.provenance.plugins), read_length(folder)
    return run


def read_length(folder: Path) -> int | None:
    """Returns the steps that a run is to be trained for, if it has recorded them."""
    if (provenance := read_provenance(folder)) and provenance.lengths:
        return provenance.lengths[-1]
    with suppress(OSError, ValueError, RecursionError):
        return _versioned(folder / "timing.json", Timing, _TIMING_FORMAT).max_iters
    return None


def _provenance_in_checkpoint(run: Run) -> Provenance | None:
    elsewhere = run.settings.get("CHECKPOINT.DIR")
    folders = [run.folder / "checkpoints", *([Path(os.path.expanduser(str(elsewhere)))] if elsewhere else [])]
    return provenance_in_checkpoint(folders, list(run.test_sets))


def _plugin_code(folder: Path, latest: str) -> frozenset[str]:
    """Returns the digests of the copies in plugin_source/, with `latest` for the last: that may hold stale files."""
    folders = sorted(folder.glob("plugin_source/step_*"))
    versions = [
        digest_of_plugins(digest_of_source(file.read_bytes()) for file in each.rglob("*.py")) for each in folders
    ]
    return frozenset([*versions[:-1], latest] if latest else versions)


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


def read_results(folder: Path) -> Results:
    """Returns a run's results.json. A value that is not finite becomes None."""
    file = folder / "results.json"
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
