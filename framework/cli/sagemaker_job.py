"""`train` as a SageMaker job: hyperparameters as arguments, channels as data, and the job's folders as outputs."""

import json
import re
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from framework.config.aliases import ALIASES
from framework.config.derived import output_dir
from framework.config.node import Config
from framework.config.plugins import import_plugins
from framework.credentials.masking import mask_text
from framework.data.datasets.location import uses_root
from framework.distributed.environment import placement
from framework.distributed.platforms import sagemaker
from framework.errors import UserError, some_of
from framework.io.archives import is_archive, unpack_in_place
from framework.registry import DATASETS
from framework.registry.component import Component

_FLAGS = {
    flag[2:].replace("_", "-"): flag for flag in ("--config", "--data", "--num-procs", *(a.flag for a in ALIASES))
}
_TRAINING_CHANNELS = ("data", "dataset", "train", "training")
_TEST_CHANNELS = ("validation", "val", "valid", "test", "testing", "eval")
_OTHER_CHANNELS = ("code", "sm_drivers", "model", "weights", "config")
_FOR_MODEL_DIR = ("model_final.pth", "model_best.pth", "config.yaml")
_FOR_OUTPUT_DIR = ("results.json", "metrics.jsonl", "log.txt")


def arguments(argv: Sequence[str]) -> list[str]:
    """Returns the command line with its hyperparameters from SM_HPS, where they keep their types and spaces."""
    hyperparameters = sagemaker.job().hyperparameters
    kept, is_kept = [], True
    for word in argv:
        if word.startswith("--"):
            is_kept = word[2:] not in hyperparameters
        kept += [word] * is_kept
    for name, value in hyperparameters.items():
        text, flag = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), name.replace("_", "-")
        if flag == "eval-only":
            kept += ["--eval-only"] * (text.lower() not in ("false", "0", "null", "none"))
        elif flag in _FLAGS:
            kept.append(f"{_FLAGS[flag]}={text}")
        elif name != "unarchive" and not name.startswith(("_", "sagemaker_")):
            kept.append(f"{name}={text}")
    if not any(re.match(r"--config($|=)|--help$|-h$", word) for word in kept):
        raise UserError("The job needs the hyperparameter `config`: a file in its code, or a recipe's name.")
    return kept


def folder_overrides(overrides: Sequence[str]) -> list[str]:
    """Returns overrides that put the whole run where a spot job gets it back, whatever folders its config has."""
    given, kept = overrides[::2], str(sagemaker.job().checkpoints)
    folders = {"CHECKPOINT.DIR": kept} if "OUTPUT_DIR" in given else {"OUTPUT_DIR": kept, "CHECKPOINT.DIR": '""'}
    return [word for key, value in folders.items() if key not in given for word in (key, value)]


def run_as_job(work: Callable[[Config], None], cfg: Config, given_keys: Sequence[str]) -> None:
    """Runs `work` on a job's channels, and delivers the run. `given_keys` are those that the job itself has set."""
    with reporting_failure():
        job = sagemaker.job()
        unpacked = _folders_to_unpack(job)
        for folder in unpacked:
            unpack_in_place(folder)
        has_own_data = any(key == "DATASETS.ROOT" or key.endswith(".ARGS.root") for key in given_keys)
        cfg = _with_channels(cfg, job.channels, unpacked, has_own_data)
        work(cfg)
        if placement().rank == 0:
            _deliver(output_dir(cfg), job)


@contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only the first 1,024 characters are shown, so the cause comes before its traceback.
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        report_failure(cause if isinstance(error, UserError) else f"{cause}\n\n{traceback.format_exc()}")
        raise


def report_failure(reason: str) -> None:
    """Writes the job's failure file, unless another process has: the first to fail has the cause."""
    if sagemaker.is_job():
        with suppress(OSError):
            sagemaker.output_dir().mkdir(parents=True, exist_ok=True)
            with (sagemaker.output_dir() / "failure").open("x", encoding="utf-8", errors="replace") as file:
                file.write(mask_text(reason))


def _folders_to_unpack(job: sagemaker.Job) -> list[Path]:
    choice = str(job.hyperparameters.get("unarchive") or "")
    if choice.lower() in ("", "false", "none", "null"):
        return []
    if choice.lower() == "true":
        folders = [folder for name, folder in job.channels.items() if name not in _OTHER_CHANNELS]
    else:
        folders = [_in_channels(choice, job.channels)]
    with_archives = [folder for folder in folders if folder.is_dir() and any(map(is_archive, folder.iterdir()))]
    if not with_archives:
        raise UserError(
            f"The hyperparameter unarchive is {choice!r}, but there is no zip or tar file in "
            f"{some_of(folders) or 'any channel'}. The job's channels: {some_of(job.channels) or 'none'}."
        )
    return with_archives


def _in_channels(path: str, channels: dict[str, Path]) -> Path:
    """Resolves a path that may start with a channel's name."""
    first, _, rest = path.partition("/")
    return channels[first] / rest if first in channels else Path(path)


def _with_channels(cfg: Config, channels: dict[str, Path], unpacked: list[Path], has_own_data: bool) -> Config:
    cfg = cfg.thawed()
    if has_own_data:
        cfg.DATASETS.ROOT = cfg.DATASETS.ROOT and _top(_in_channels(cfg.DATASETS.ROOT, channels), unpacked)
        return cfg
    import_plugins(cfg.PLUGINS)
    users = {split: list(filter(_takes_folder, cfg.DATASETS[split])) for split in ("TRAIN", "TEST")}
    folders = {name: _top(folder, unpacked) for name, folder in channels.items() if name not in _OTHER_CHANNELS}
    if not folders or not any(users.values()):
        return cfg
    test = [folders.pop(name) for name in list(folders) if name.lower() in _TEST_CHANNELS]
    training = [folder for name, folder in folders.items() if name.lower() in _TRAINING_CHANNELS] or [*folders.values()]
    if len(training) > 1 or len(test) > 1:
        raise UserError(
            f"Any of the channels {some_of(channels)} could be the data. Name one in the hyperparameter `data`, or "
            "call them train and validation."
        )
    if training and test:
        cfg.DATASETS.ROOT = ""
        for split, folder in (("TRAIN", training[0]), ("TEST", test[0])):
            for choice in users[split]:
                choice.ARGS.root = str(folder)
    else:
        cfg.DATASETS.ROOT = [*training, *test][0]
    return cfg


def _takes_folder(choice: Config) -> bool:
    dataset = Component(DATASETS, choice)
    return dataset.takes("root") and uses_root(dataset)


def _top(folder: Path, unpacked: list[Path]) -> Path:
    """Returns the one folder that an unpacked archive holds, or else `folder` itself."""
    if folder not in unpacked:
        return folder
    entries = [each for each in folder.iterdir() if not (is_archive(each) or each.name.startswith((".", "__MACOSX")))]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _deliver(run: Path, job: sagemaker.Job) -> None:
    for names, folder in ((_FOR_MODEL_DIR, job.model_dir), (_FOR_OUTPUT_DIR, job.output_data_dir)):
        folder.mkdir(parents=True, exist_ok=True)
        for file in (each / name for each in (run, run / "eval") for name in names):
            if file.exists() and file.parent.resolve() != folder.resolve():
                shutil.copyfile(file, folder / file.name)
