"""Reads a SageMaker training job's `SM_*` variables."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.distributed.placement import Placement, number
from framework.errors import UserError


@dataclass(frozen=True)
class Job:
    """Describes the job. SageMaker syncs `checkpoints` to S3, and back to every host when a spot job restarts."""

    gpus: int
    hyperparameters: dict[str, Any]
    channels: dict[str, Path]
    model_dir: Path
    checkpoints: Path
    output_data_dir: Path


def is_job() -> bool:
    return "SM_HOSTS" in os.environ


def job() -> Job:
    model_dir = _model_dir()
    names = [name for name in _read_json("SM_CHANNELS", list) if f"SM_CHANNEL_{name.upper()}" in os.environ]
    return Job(
        number("SM_NUM_GPUS", 0),
        _read_json("SM_HPS", dict),
        {name: Path(os.environ[f"SM_CHANNEL_{name.upper()}"]) for name in names},
        model_dir,
        model_dir.with_name("checkpoints"),
        Path(os.environ.get("SM_OUTPUT_DATA_DIR") or output_dir() / "data"),
    )


def output_dir() -> Path:
    return Path(os.environ.get("SM_OUTPUT_DIR") or _model_dir().with_name("output"))


def placement() -> Placement | None:
    """Returns the placement of a job without a launcher, in which SageMaker starts one process on each host."""
    if not is_job():
        return None
    hosts, host = _read_json("SM_HOSTS", list), os.environ.get("SM_CURRENT_HOST")
    if host not in hosts:
        raise UserError(f"SM_CURRENT_HOST is {host!r}, which is not among SM_HOSTS: {hosts}.")
    return Placement(hosts.index(host), len(hosts), address=hosts[0])


def network_interface() -> str | None:
    return os.environ.get("SM_NETWORK_INTERFACE_NAME")


def asks_for_smddp() -> bool:
    asked = _read_json("SM_FRAMEWORK_PARAMS", dict).get("sagemaker_distributed_dataparallel_enabled")
    return str(asked).lower() == "true"


def _model_dir() -> Path:
    return Path(os.environ.get("SM_MODEL_DIR") or "/opt/ml/model")


def _read_json(variable: str, kind: type) -> Any:
    try:
        value = json.loads(os.environ.get(variable) or json.dumps(kind()))
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise UserError(f"{variable} in the environment is not a JSON {'list' if kind is list else 'object'}.")
    return value
