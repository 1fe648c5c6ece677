"""Checks the data of a task that no reader serves, by loading every sample of the config's own datasets."""

import logging
from collections import Counter
from pathlib import Path

from framework.config.node import Config
from framework.data.build import make_test_mapper
from framework.data.datasets.build import build_test_set, build_training_set
from framework.data.datasets.joined import Dataset
from framework.errors import UserError
from framework.resolve import resolve_config
from framework.runtime.log import logger, progress_bar
from framework.workbench.check_data.checks import DataReport


def check_own_datasets(path: Path, cfg: Config) -> DataReport:
    """Counts the labels of the task's `target_to_records`, and lists the samples that raise a UserError."""
    report, cfg = DataReport(), cfg.thawed()
    cfg.DATASETS.ROOT, cfg.INPUT.TEST_TRANSFORMS = path, []  # a crop would hide annotations
    with report.findings.collecting():
        cfg = resolve_config(cfg)
        logger.setLevel(logging.ERROR)
        training = build_training_set(cfg)
        report.classes = list(training.classes)
        _check_split(report, "train", training, cfg)
        for number, choice in enumerate(cfg.DATASETS.TEST, 1):
            dataset = build_test_set(cfg, choice, training.vocabulary)
            _check_split(report, "val" if number == 1 else f"val {number}", dataset, cfg)
    return report


def _check_split(report: DataReport, name: str, dataset: Dataset, cfg: Config) -> None:
    mapper, counts = make_test_mapper(cfg, dataset.task, "train"), Counter[str]()
    with progress_bar("Decoding", len(dataset), unit="image") as bar:
        for index in range(len(dataset)):
            try:
                records = dataset.task.target_to_records(mapper(dataset, index)[1])
                counts.update(record["label"] for record in records if "label" in record)
            except UserError as error:
                sample = dataset.describe(index)
                report.findings.error(str(error) if sample in str(error) else f"{sample}: {error}")
            bar.update()
    report.sizes[name], report.counts[name] = (len(dataset), counts.total()), counts
