"""A sweep's hidden record: which folder holds which setting, which runs are finished, and a search's trials."""

import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock, Timeout

from framework.checkpoint.config_diff import list_changes
from framework.checkpoint.folder import has_saved, holds_run
from framework.checkpoint.provenance_file import Digests, differing_digests
from framework.credentials.masking import is_masked
from framework.errors import UserError
from framework.io.files import require_ours, write_text
from framework.runtime.log import logger
from framework.workbench.report.differences import LENGTH
from framework.workbench.sweep.checks import Checked, has_data_of
from framework.workbench.sweep.grid import digest_of, folder_name
from framework.workbench.sweep.summary import RECORD, SUMMARY

_FORMAT = 1
_WAIT_SECONDS = 3.0  # for a sweep that is just exiting


class Stored(msgspec.Struct, eq=False):
    """One setting: its folder, the values of the keys that were varied, its config and data, and its finished runs.

    A finished run is its seed or, in a cross-validation, its seed and its fold.
    """

    folder: str
    settings: dict[str, Any]
    config: dict[str, Any]
    data: str
    finished: list[int | tuple[int, int]] = []
    digests: Digests = {}


class Trial(msgspec.Struct):
    """One setting of a search.

    Attributes:
        scores: one for each evaluation, negated if lower is better.
        images: the training images that it had seen at each. An earlier release did not record them.
        total_images: those of its whole length.
    """

    values: dict[str, int | float | str]
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    scores: list[float] = []
    images: list[int] = []
    total_images: int = 1


class Record(msgspec.Struct):
    """`plugins` has the digests of the plugins' files when a run was last started."""

    format: int = _FORMAT
    settings: list[Stored] = []
    trials: list[Trial] = []
    plugins: dict[str, str] = {}

    def save(self, folder: Path) -> None:
        write_text(folder / RECORD, json.dumps(msgspec.to_builtins(self)) + "\n")

    def claim(self, folder: Path, label: str, settings: dict[str, Any], checked: Checked) -> Stored:
        """Returns the stored setting that learns what this one would, whichever keys were varied then, or adds it.

        It refuses one whose values were run with another config or other data.
        """
        new = Stored("", settings, checked.recorded, checked.data, digests=checked.digests)
        points = [each for each in self.settings if _is_same_point(each, new)]
        differences = [(each, _differences(each, checked, folder)) for each in points]
        if same := [each for each, lines in differences if not lines]:
            # An earlier version may have masked other values.
            same[0].config = new.config
            same[0].settings |= {key: value for key, value in settings.items() if key in same[0].settings}
            return same[0]
        for stored, lines in differences:
            if any(has_saved(run) or (run / "results.json").exists() for run in (folder / stored.folder).glob("*")):
                raise UserError(
                    "\n".join([f"{folder / stored.folder} holds runs with other settings:", *lines])
                    + "\nTo compare the two, give both values with --set. To start afresh, give another --output."
                )
        if differences:  # it has nothing to lose, as after a mistake in the config that is now mended
            stored = differences[0][0]
            stored.config, stored.data, stored.digests, stored.finished = new.config, new.data, new.digests, []
            return stored
        taken = {each.folder.casefold() for each in self.settings}
        names = (folder_name(label) + (f"_{number}" if number > 1 else "") for number in itertools.count(1))
        new.folder = next(name for name in names if name.casefold() not in taken and not (folder / name).exists())
        self.settings.append(new)
        return new


def read_record(folder: Path) -> Record:
    """Returns the folder's record, or a new one if the folder has nothing that a sweep would replace."""
    file = folder / RECORD
    if not file.exists():
        if folder.exists() and (not folder.is_dir() or holds_run(folder)):
            raise UserError(f"--output: {folder} is a file, or a single run's folder. Give another.")
        require_ours(folder / SUMMARY, lambda _: False, "Give another --output.")
        return Record()
    try:
        content = json.loads(file.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"its format is {content['format']}, and this version of Visionrig reads {_FORMAT}")
        return msgspec.convert(content, Record)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} cannot be read: {error}. Restore it, or give another --output.") from None


@contextmanager
def lock_sweep(folder: Path) -> Iterator[None]:
    """Keeps a second sweep out of the folder. The lock is the kernel's, and ends with this process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (file := folder / ".sweep.lock").touch()
    except OSError as error:
        raise UserError(f"--output: {folder} cannot be written to: {error.strerror}.") from None
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(file, _WAIT_SECONDS, fallback_to_soft=False))
        except Timeout:
            raise UserError(f"{folder} is in use by another sweep. Stop that one, or give another --output.") from None
        except OSError as error:
            logger.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second sweep out of it.")
        yield


def value_at(config: Any, key: str) -> Any:
    """Returns a dotted key's value in a plain config, or None. A number picks an entry of a list."""
    for name in key.split("."):
        if isinstance(config, list):
            config = {str(number): item for number, item in enumerate(config)}
        config = config.get(name) if isinstance(config, dict) else None
    return config


def _is_same_point(one: Stored, other: Stored) -> bool:
    """Tells whether two settings agree in every key that either has varied."""
    shared = one.settings.keys() & other.settings.keys()
    masked = {key for key in shared if is_masked([one.settings[key], other.settings[key]])}
    return all(
        digest_of(one.settings[key]) == digest_of(other.settings[key])
        if key in masked
        else value_at(one.config, key) == value_at(other.config, key)
        for key in one.settings | other.settings
    )


def _differences(stored: Stored, checked: Checked, folder: Path) -> list[str]:
    lines = [] if stored.config == checked.recorded else list_changes(checked.resolved, stored.config)
    for key in LENGTH:  # `train` would extend a run, which is not a run of that length
        if (before := value_at(stored.config, key)) != (now := value_at(checked.recorded, key)):
            lines.append(f"  {key} was {before}, and is now {now}")
    runs = sorted((folder / stored.folder).glob("seed_*"))
    if stored.data != checked.data and (stored.digests or not any(has_data_of(run, checked) for run in runs)):
        return [*lines, "  the images, labels or classes of its data differ"]
    return lines or [f"  what {key} stands for differs" for key in differing_digests(stored.digests, checked.digests)]
