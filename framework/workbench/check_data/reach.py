"""Adds to `check-data`'s report what a config's model cannot learn from the training set."""

from pathlib import Path

from framework.annotations.findings import Findings
from framework.config.node import Config
from framework.data.datasets.build import build_training_set
from framework.modeling.build import construct_model
from framework.modeling.reach import SAMPLES_IN_CHECK, check_reach
from framework.resolve import resolve_config
from framework.runtime import log
from framework.tasks.task import Task


def report_reach(path: Path, cfg: Config, task: Task, findings: Findings) -> None:
    """Records the task's findings on the training set that the config builds from `path`."""
    if not (task.implements("describe_unreachable") and cfg.DATASETS.TRAIN):
        return
    cfg = cfg.thawed()
    cfg.DATASETS.ROOT = path
    with findings.collecting(), log.muted():  # the report has all that the dataset would say
        cfg = resolve_config(cfg)
        dataset = build_training_set(cfg)
        found = check_reach(cfg, dataset, lambda: construct_model(cfg, dataset.vocabulary), SAMPLES_IN_CHECK)
        findings.repairs.extend(found.items())
