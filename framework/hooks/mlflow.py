"""The hook that sends a run to MLflow."""

import json
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from framework import HOOKS, TrackedRun, Tracker

_ID_TAG = "visionrig.id"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_NAME = 240  # MLflow's limit is 250
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # its own take minutes, and `Tracker` tries again anyway
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


@HOOKS.register("mlflow", affects_training=False)
class MLflow(Tracker):
    """Sends the config, the scalars and the results to MLflow.

    `tracking_uri` and `experiment` are by default MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME.
    """

    title = "MLflow"
    requires = ("mlflow", "mlflow-skinny alembic sqlalchemy")
    keeps_first_values = False

    def __init__(
        self,
        tracking_uri: str = "",
        experiment: str = "",
        name: str = "",
        tags: dict[str, str] | None = None,
        timeout: float = 20.0,
    ) -> None:
        super().__init__(timeout)
        self._uri, self._name, self._tags = tracking_uri, name, tags or {}
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "visionrig"

    def connect(self, run: TrackedRun) -> int:
        os.environ.update(_ENVIRONMENT | os.environ)
        from mlflow import MlflowClient, get_tracking_uri
        from mlflow.entities import Param, RunTag

        with _sqlite_file_made(self._uri or get_tracking_uri()):
            client = self._client = MlflowClient(self._uri or None)
            experiment = self._find_or_create_experiment()
        self._histories: dict[str, dict[int, float]] = {}
        # MLflow chooses a run's id, and may have been down when ours had to be saved.
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'")
        name = self._name or run.name
        tracked = found[0] if found else client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=name)
        self._run_id, self._latest = tracked.info.run_id, tracked.data.metrics
        client.update_run(self._run_id, "RUNNING")

        # A parameter cannot change, so a key that a resume has changed becomes a tag too.
        config, stored = dict(_flatten(run.config)), tracked.data.params
        changed = {f"config.{key}": value for key, value in config.items() if stored.get(key, value) != value}
        client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in config.items() if key not in stored],
            tags=[RunTag(_valid_name(key), value) for key, value in (self._tags | changed).items()],
            synchronous=True,
        )
        if client.tracking_uri.startswith(("http://", "https://")):
            self.url = f"{client.tracking_uri.rstrip('/')}/#/experiments/{experiment}/runs/{self._run_id}"
        self._step = int(self._latest.get("iter", 0))
        return self._step

    def send(self, lines: Sequence[Mapping[str, float]]) -> None:
        """Sends whole lines in a request, which MLflow stores whole or not at all. `iter` marks a line as stored."""
        points: list[tuple[str, float, int]] = []
        for line in lines:
            if len(points) + len(line) > 1000:  # MLflow's limit for a request
                self._log(points)
                points = []
            self._step = int(line["iter"])
            points += [(name, line[name], self._step) for name in sorted(line, key="iter".__eq__)]
        self._log(points)

    def resend(self, lines: Sequence[Mapping[str, float]]) -> None:
        """Logs the values that differ from those stored. Of a step's points, MLflow takes the latest as its value."""
        points = [(name, value, int(line["iter"])) for line in lines for name, value in line.items()]
        self._log([point for point in points if repr(self._history(point[0]).get(point[2])) != repr(float(point[1]))])

    def finish(self, status: str, results: Mapping[str, float]) -> None:
        named = {_valid_name(f"results/{name}"): value for name, value in results.items()}
        self._log([(name, value, self._step) for name, value in named.items() if self._latest.get(name) != value])
        self._client.set_terminated(self._run_id, _STATUSES[status])

    def _find_or_create_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if not (known := self._client.get_experiment_by_name(self._experiment)):
            try:
                return self._client.create_experiment(self._experiment)
            except MlflowException:  # another run may have been quicker
                if not (known := self._client.get_experiment_by_name(self._experiment)):
                    raise
        return known.experiment_id

    def _history(self, name: str) -> dict[int, float]:
        if name not in self._histories:
            points = sorted(self._client.get_metric_history(self._run_id, _valid_name(name)), key=lambda p: p.timestamp)
            self._histories[name] = {point.step: point.value for point in points}
        return self._histories[name]

    def _log(self, points: list[tuple[str, float, int]]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        metrics = [Metric(_valid_name(name), value, now, step) for name, value, step in points]
        self._client.log_batch(self._run_id, metrics, synchronous=True)


@contextmanager
def _sqlite_file_made(uri: str) -> Iterator[None]:
    """Lets one run at a time into the block, with the file there, if the tracker is a SQLite file.

    MLflow makes its tables in many steps, and cannot mend a file in which two processes mixed those, or one was killed.
    """
    if not uri.startswith("sqlite:///"):
        yield
        return
    from mlflow import MlflowClient
    from sqlalchemy import make_url

    url = make_url(uri)
    (file := Path(url.database or "").resolve()).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_name(f".{file.name}.lock")):
        if not file.exists():
            partial = file.with_name(f".{file.name}.partial")
            for leftover in (partial, Path(f"{partial}-journal")):
                leftover.unlink(missing_ok=True)
            MlflowClient(f"sqlite:///{partial}").search_experiments()
            partial.rename(file)
        yield


def _flatten(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield _valid_name(f"{prefix}{key}"), text.encode(errors="replace").decode()[:6000]


def _valid_name(name: str) -> str:
    """Returns a name that MLflow accepts. One that had to change ends in a checksum, so that it stays distinct."""
    parts = re.sub(r"[^\w\-./ ]", "_", name)[:_LONGEST_NAME].split("/")
    valid = "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)
    return valid if valid == name else f"{valid}_{zlib.crc32(name.encode(errors='replace')):08x}"
