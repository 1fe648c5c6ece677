"""Building the evaluation from a config."""

import functools
from pathlib import Path
from typing import Any

from framework.annotations.trained_split import Split
from framework.config.derived import names_of_test_sets, results_folder
from framework.config.node import Config
from framework.data.build import make_evaluation_loader
from framework.data.datasets.build import build_test_set
from framework.data.datasets.joined import Dataset
from framework.data.images.pixel_range import tones_of
from framework.distributed.device import choose_device
from framework.errors import UserError
from framework.evaluation.evaluate import Evaluation, EvaluationSet
from framework.evaluation.worst_images import WorstImageWriter
from framework.registry import EVALUATORS
from framework.registry.component import Component
from framework.solver.build import make_precision
from framework.tasks.vocabulary import Vocabulary


def build_evaluation(cfg: Config, vocabulary: Vocabulary, folder: Path, split: Split) -> tuple[Evaluation, Vocabulary]:
    """Returns the evaluation of DATASETS.TEST, and its vocabulary: what is given, or else the first test set's.

    Evaluators write into `folder` and, for test sets after the first, into a folder in it of the set's name.
    `split` is that of the weights.
    """
    sets: list[EvaluationSet] = []
    for choice, name in zip(cfg.DATASETS.TEST, names_of_test_sets(cfg), strict=True):
        dataset = build_test_set(cfg, choice, vocabulary, split)
        vocabulary, own_folder = dataset.vocabulary, results_folder(folder, name if sets else "")
        make_evaluators = functools.partial(_build_evaluators, cfg, dataset, own_folder)
        for evaluator in make_evaluators():
            if hasattr(evaluator, "announce"):
                evaluator.announce()
        prefix, loader = f"{name}/" if sets else "", make_evaluation_loader(cfg, dataset)
        worst = WorstImageWriter(dataset, prefix, own_folder, tones_of(cfg))
        sets.append(EvaluationSet(prefix, loader, make_evaluators, dataset, worst))
    return Evaluation(sets, make_precision(cfg, choose_device(cfg))), vocabulary


def _build_evaluators(cfg: Config, dataset: Dataset, folder: Path) -> list[Any]:
    task, classes = dataset.task, dataset.classes
    if not (choices := cfg.TEST.choices("EVALUATORS", cfg.TEST.EVALUATORS or list(task.evaluators))):
        raise UserError(
            f"Nothing would score DATASETS.TEST: TEST.EVALUATORS is empty, and the task {task.name!r} names no "
            "`evaluators`. Give either, or set DATASETS.TEST []."
        )
    supplied = {"num_classes": len(classes), "classes": classes, "task": task, "test_set": dataset}
    return [Component(EVALUATORS, choice).build(cfg, results_folder=folder, **supplied) for choice in choices]
