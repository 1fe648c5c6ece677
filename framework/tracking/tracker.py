"""`Tracker`, the base class of hooks that send a run to an experiment tracker."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import pickle
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.config.derived import output_dir
from framework.credentials.masking import mask_paths
from framework.engine.hook import Hook
from framework.errors import UserError
from framework.io.files import write_text
from framework.registry.recorded_config import recorded_config
from framework.tracking.sender_process import SenderProcess

if TYPE_CHECKING:
    from framework.engine.runner import Runner

_NOTE_FORMAT = 2  # 1 had neither `folder` nor `replaces`


@dataclass(frozen=True)
class TrackedRun:
    """Describes a run to its tracker.

    Attributes:
        id: 32 hex digits, the same at every start of the run. A copy of its folder gets its own.
        name: OUTPUT_DIR, from the current folder if it is in there, and else its last three parts.
        folder: OUTPUT_DIR.
        config: the config as plain values, without its secrets and absolute paths.
    """

    id: str
    name: str
    folder: Path
    config: dict[str, Any]


class Tracker(Hook):
    """Sends a run's config, scalars and results to a tracker. A subclass writes `connect`, `send` and `finish`.

    Those three are called on a copy of the hook, in a process of its own. So they may block or raise, and cannot
    disturb the run's random numbers. After an exception, sending starts again with `connect`.

    Args:
        timeout: the most seconds to wait for the tracker when the run ends.

    Attributes:
        title: the tracker's name in messages.
        requires: a module that has to be installed, and the packages that pip should install for it.
        keeps_first_values: `resend` cannot give a step other values, so the log warns when steps are redone.
        url: where the run can be seen. `connect` may set it, for the log.
    """

    priority = "LOWEST"
    title = "The tracker"
    requires: tuple[str, str] | None = None
    keeps_first_values = True
    url = ""

    _timeout, _id, _status = 20.0, "", "failed"
    _results: Mapping[str, float] = {}
    _sender: SenderProcess | None = None

    def __init__(self, timeout: float = 20.0) -> None:
        if self.requires:
            # A mere folder of that name, such as wandb/, has no origin.
            spec = importlib.util.find_spec(self.requires[0])
            if not (spec and spec.origin):
                raise UserError(f"{self.title} needs more packages: pip install {self.requires[1]}")
        if not 0 <= timeout <= 86_400:
            raise UserError(f"The timeout of {self.title} is from 0 to 86400 seconds, not {timeout}.")
        self._timeout = timeout

    def connect(self, run: TrackedRun) -> int:
        """Finds the tracked run of `run.id`, or makes it. Returns the last step that it has, or 0."""
        raise NotImplementedError

    def send(self, lines: Sequence[Mapping[str, float]]) -> None:
        """Sends lines of metrics, in the order of their `iter`. A value may be NaN."""
        raise NotImplementedError

    def resend(self, lines: Sequence[Mapping[str, float]]) -> None:
        """Gets the lines of steps that the tracker has already, and that the run has redone after a kill."""

    def finish(self, status: str, results: Mapping[str, float]) -> None:
        """Marks the run as `finished`, `interrupted` or `failed`. Only a finished one has results."""
        raise NotImplementedError

    def before_run(self, runner: Runner) -> None:
        if runner.rank == 0:
            runner.defer(lambda: self._start(runner))  # once metrics.jsonl has lost the steps that are to be redone

    def after_log(self, runner: Runner) -> None:
        if self._sender:
            self._sender.put(dict(runner.metrics))

    def after_signal(self, runner: Runner) -> None:
        self._status = "interrupted"

    def before_exit(self, runner: Runner) -> None:
        self._status = "finished"
        self._results = {name: value for name, value in runner.results.items() if value is not None}

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender and sender.end(self._status, self._results, self._timeout) and self._status == "finished":
            self._write_note(is_complete=True)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]

    def _start(self, runner: Runner) -> None:
        folder, config = output_dir(runner.cfg).absolute(), recorded_config(runner.cfg)
        self._note_file = folder / f".tracker_{type(self).__name__}.json"
        self._digest = hashlib.sha256(ascii(config).encode()).hexdigest()
        note = _read_note(self._note_file)
        is_same_config = note.get("config") == self._digest
        self._replaces = self._id
        # Before the first checkpoint, only the note knows the id. Another config that starts there is another run.
        if (not self._id and (runner.steps_done or is_same_config)) or (self._id and note.get("replaces") == self._id):
            self._id = note.get("id", "")
        if original := self._original(runner, note):
            runner.logger.info(f"This run is a copy of the one in {original}, so {self.title} gets a new run for it.")
        if original or not self._id:
            self._id = uuid.uuid4().hex
        elif runner.was_finished and is_same_config and note.get("is_complete"):
            return
        self._write_note(is_complete=False)
        parts = folder.relative_to(Path.cwd()).parts if Path.cwd() in folder.parents else folder.parts[1:][-3:]
        run = TrackedRun(self._id, "/".join(parts), folder, mask_paths(config, keeps_relative=True))
        job = pickle.dumps((self, run, runner.logged_until))
        self._sender = SenderProcess(self.title, folder, list(runner.cfg.PLUGINS), job)

    def _original(self, runner: Runner, note: Mapping[str, Any]) -> Path | None:
        """Returns the folder that the run was last in, if that still has this tracked run. A moved run has none."""
        if not (before := note.get("folder") or runner.saved_in):
            return None
        file = Path(before, self._note_file.name)
        is_own = self._note_file.exists() and os.path.exists(file) and file.samefile(self._note_file)
        return file.parent if not is_own and _read_note(file).get("id") == self._id else None

    def _write_note(self, is_complete: bool) -> None:
        note = {"format": _NOTE_FORMAT, "id": self._id, "config": self._digest, "is_complete": is_complete}
        note |= {"folder": str(self._note_file.parent), "replaces": self._replaces}
        with suppress(OSError):  # it is not worth a run's failure
            write_text(self._note_file, json.dumps(note) + "\n")


def _read_note(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads(file.read_bytes())
        return note if note["format"] <= _NOTE_FORMAT else {}
    return {}
