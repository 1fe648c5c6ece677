"""Claims the files of an OUTPUT_DIR, so that a run never replaces one that it has not written.

A hidden ledger lists the names that Visionrig may write there. A name enters it only while no such file exists.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from framework.checkpoint.provenance_file import PROVENANCE
from framework.checkpoint.record import BEST_WEIGHTS, FINAL_WEIGHTS, KEPT_WEIGHTS, PLUGIN_SOURCE
from framework.checkpoint.store import CheckpointStore
from framework.config.derived import checkpoint_dir, names_of_test_sets, output_dir, results_folder
from framework.config.dump import dump_yaml
from framework.config.node import Config
from framework.errors import UserError
from framework.io.files import has_mark, require_ours, write_text
from framework.weights.checksum import has_checksum
from framework.weights.torch_file import load_plain

CONFIG = "config.yaml"

_LEDGER, _LEDGER_FORMAT = ".visionrig.json", 1
_OF_TEST_SETS = ("confusion_matrix.json", "detections_bbox.json", "detections_segm.json", "detections_keypoints.json")
_WEIGHTS = (FINAL_WEIGHTS, BEST_WEIGHTS, KEPT_WEIGHTS.replace("{:08d}", "?" * 8))
_OF_TRAINING = (
    *(CONFIG, "metrics.jsonl", "timing.json", ".launch.json", *_WEIGHTS),
    *(f"{PLUGIN_SOURCE}/step_*/**/*.py", "profile/trace_rank*.json", "profile/operators_rank*.txt"),
)
_REMEDY = "Move it away, or give another OUTPUT_DIR."


def claim_for_evaluation(cfg: Config, folder: Path) -> None:
    _claim(cfg, folder, _evaluation_files(cfg))


def claim_for_training(cfg: Config) -> None:
    """Refuses, before any work, every file that the run might replace or delete and that is not a run's."""
    folder = output_dir(cfg)
    CheckpointStore(checkpoint_dir(cfg)).refuse_foreign_files()
    for name in _WEIGHTS:
        for file in folder.glob(name):
            require_ours(file, _is_weight_file, _REMEDY)
    _claim(cfg, folder, [*_evaluation_files(cfg), *_OF_TRAINING])


def require_own_model_file(cfg: Config, saved: dict[str, Any] | None) -> None:
    """Checks CHECKPOINT.MODEL_FILE. `saved` is the config of the run that is being continued."""
    file = cfg.CHECKPOINT.MODEL_FILE
    if file and not (saved and saved["CHECKPOINT"]["MODEL_FILE"] == file and _is_weight_file(Path(file), bare=True)):
        require_ours(Path(file), has_checksum, "Move it away, or give another CHECKPOINT.MODEL_FILE.")


def holds_run(folder: Path) -> bool:
    """Tells whether a training run has written into the folder."""
    ledger = _read_ledger(folder)
    has_weights = any((folder / name).exists() for name in (FINAL_WEIGHTS, BEST_WEIGHTS))
    return has_weights or _is_released_run(folder) or bool(ledger and CONFIG in ledger["files"])


def has_saved(folder: Path) -> bool:
    """Tells whether the folder's run has ever had a checkpoint."""
    return bool((_read_ledger(folder) or {}).get("has_saved"))


def note_saved(folder: Path) -> None:
    if (ledger := _read_ledger(folder)) and not ledger["has_saved"]:
        _write_ledger(folder, ledger | {"has_saved": True})


def write_config(folder: Path, config: dict[str, Any]) -> Path | None:
    """Writes config.yaml. One that a user has edited is kept, and its new path is returned."""
    file, ledger, kept = folder / CONFIG, _read_ledger(folder), None
    if file.exists() and (text := file.read_bytes()) != dump_yaml(config).encode():
        last = ledger and ledger.get("config")
        if not (text.decode(errors="replace") in last if last else _is_dumped_config(file)):
            names = (folder / f"config_edited_{number}.yaml" for number in range(1, 10**6))
            kept = file.rename(next(name for name in names if not name.exists()))
    if ledger:  # first, and with the text before it, since a kill may come between the two
        _write_ledger(folder, ledger | {"config": [dump_yaml(config), *ledger.get("config", [])[:1]]})
    write_text(file, dump_yaml(config))
    return kept


def _evaluation_files(cfg: Config) -> list[str]:
    folders = [results_folder(Path(), name) for name in ("", *names_of_test_sets(cfg)[1:])]
    by_set = [(each / name).as_posix() for each in folders for name in (*_OF_TEST_SETS, "worst_images.json")]
    return ["log.txt", "results.json", "directions.json", PROVENANCE, *by_set]


def _claim(cfg: Config, folder: Path, patterns: list[str]) -> None:
    """Adds the patterns to the folder's ledger, and refuses if a file that is not Visionrig's matches a new one."""
    ledger = _read_ledger(folder) or _first_ledger(cfg, folder)
    new = [pattern for pattern in patterns if pattern not in ledger["files"]]
    for file in (file for pattern in new for file in folder.glob(pattern)):
        require_ours(file, lambda _: False, _REMEDY)
    if new or not (folder / _LEDGER).exists():
        try:
            _write_ledger(folder, ledger | {"files": [*ledger["files"], *new]})
        except OSError as error:
            raise UserError(f"OUTPUT_DIR: {folder} cannot be written to: {error.strerror}.") from None


def _first_ledger(cfg: Config, folder: Path) -> dict[str, Any]:
    released = _released_files(cfg, folder)
    has_steps = CONFIG in released and has_mark(folder / "metrics.jsonl", rb"\A\{")
    return {"format": _LEDGER_FORMAT, "files": released, "has_saved": has_steps}


def _released_files(cfg: Config, folder: Path) -> list[str]:
    """Returns the names that are Visionrig's in a folder with no ledger, as format 1 wrote it."""
    if _is_released_run(folder):
        return [*_evaluation_files(cfg), *_OF_TRAINING]
    if not _has_own_log(folder):
        return []
    return _evaluation_files(cfg) if has_mark(folder / "log.txt", rb" INFO The results are in ") else ["log.txt"]


def _is_released_run(folder: Path) -> bool:
    if CheckpointStore(folder / "checkpoints").paths():
        return True
    return (folder / "metrics.jsonl").exists() and _is_dumped_config(folder / CONFIG)


def _has_own_log(folder: Path) -> bool:
    return has_mark(folder / "log.txt", rb" INFO Visionrig [\d.]+, PyTorch ")


def _is_dumped_config(file: Path) -> bool:
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        config = yaml.safe_load(text := file.read_text(encoding="utf-8"))
        return all(key in config for key in ("VERSION", "OUTPUT_DIR", "HOOKS")) and dump_yaml(config) == text
    return False


def _is_weight_file(file: Path, bare: bool = False) -> bool:
    """Tells whether Visionrig wrote the file: by its checksum or, since format 1 has none, by its keys."""
    with suppress(UserError, TypeError):
        if has_checksum(file):
            return True
        content = load_plain(file, mmap=True)
        return bare or all(key in content for key in ("format", "model", "config", "classes"))
    return False


def _read_ledger(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        ledger = json.loads((folder / _LEDGER).read_bytes())
        return ledger if ledger["format"] == _LEDGER_FORMAT else None
    return None


def _write_ledger(folder: Path, ledger: dict[str, Any]) -> None:
    write_text(folder / _LEDGER, json.dumps(ledger) + "\n")
