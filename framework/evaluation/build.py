"""Building the evaluation from a config."""

import functools
from pathlib import Path
from typing import Any

from framework.annotations.holdout import Split
from framework.config.derived import names_of_test_sets, results_folder
from framework.config.node import Config
from framework.data.build import make_evaluation_loader
from framework.data.datasets.build import build_test_set
from framework.data.datasets.joined import Dataset
from framework.data.images.pixel_range import tones_of
from framework.distributed.device import choose_device
from framework.evaluation.evaluate import Evaluation, EvaluationSet
from framework.evaluation.predicting import classify, detect
from framework.evaluation.worst_images import WorstKeeper
from framework.registry import EVALUATORS
from framework.registry.component import Component
from framework.solver.build import make_precision
from framework.tasks.build import task_of
from framework.tasks.detection.coco_evaluator import CocoEvaluator
from framework.tasks.vocabulary import Vocabulary


def build_evaluation(cfg: Config, vocabulary: Vocabulary, folder: Path, split: Split) -> tuple[Evaluation, Vocabulary]:
    """The evaluation of DATASETS.TEST, and its vocabulary: what is given, and else the first test set's.

    Evaluators write into `folder` and, for test sets after the first, into a folder in it of the set's name.
    `split` is that of the weights.
    """
    sets: list[EvaluationSet] = []
    for choice, name in zip(cfg.DATASETS.TEST, names_of_test_sets(cfg), strict=True):
        dataset = build_test_set(cfg, choice, vocabulary, split)
        vocabulary = dataset.vocabulary
        own_folder = results_folder(folder, name if sets else "")
        make_evaluators = functools.partial(_evaluators, cfg, dataset, own_folder)
        for evaluator in make_evaluators():
            if isinstance(evaluator, CocoEvaluator):
                evaluator.announce()
        prefix, loader = f"{name}/" if sets else "", make_evaluation_loader(cfg, dataset)
        make_keeper = functools.partial(WorstKeeper, dataset, task_of(cfg).detects, prefix, own_folder, tones_of(cfg))
        sets.append(EvaluationSet(prefix, loader, make_evaluators, dataset, make_keeper))
    predict = functools.partial(detect, num_classes=len(vocabulary.classes)) if task_of(cfg).detects else classify
    return Evaluation(sets, predict, make_precision(cfg, choose_device(cfg))), vocabulary


def _evaluators(cfg: Config, dataset: Dataset, folder: Path) -> list[Any]:
    task = task_of(cfg)
    supplied = {
        "num_classes": len(dataset.classes),
        "classes": dataset.classes,
        "test_set": dataset,
        "task": task,
        "results_folder": folder,
        "cap": cfg.TEST.DETECTIONS_PER_IMAGE,
        "sigmas": cfg.TEST.KEYPOINT_OKS_SIGMAS,
    }
    choices = cfg.TEST.choices("EVALUATORS", cfg.TEST.EVALUATORS or ["coco" if task.detects else "accuracy"])
    return [Component(EVALUATORS, choice).build(**supplied) for choice in choices]
