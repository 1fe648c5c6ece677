"""Building the evaluation from a config."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from framework.components import Component
from framework.config.node import Config
from framework.data.build import make_evaluation_loader, model_task
from framework.data.datasets import build_dataset
from framework.distributed.device import choose_device
from framework.errors import UserError
from framework.evaluation.evaluate import Evaluation, EvaluationSet
from framework.registry import EVALUATORS
from framework.solver.precision import choose_precision

_DEFAULT_EVALUATORS = {"classification": "accuracy"}


def build_evaluation(cfg: Config, classes: Sequence[str] | None) -> tuple[Evaluation, list[str]]:
    """The evaluation of DATASETS.TEST, and its classes: those given, or else the first test set's."""
    task = model_task(cfg)
    if task not in _DEFAULT_EVALUATORS:
        raise UserError(f"A {task} model cannot be evaluated yet. Set DATASETS.TEST [] to train it.")
    choices = cfg.TEST.choices("EVALUATORS", cfg.TEST.EVALUATORS or [_DEFAULT_EVALUATORS[task]])
    evaluators = [Component(EVALUATORS, choice) for choice in choices]

    sets: list[EvaluationSet] = []
    uses: Counter[str] = Counter()
    for choice in cfg.DATASETS.TEST:
        dataset = build_dataset(cfg, [choice], classes)
        classes = dataset.classes
        uses[choice.NAME] += 1
        name = choice.NAME if uses[choice.NAME] == 1 else f"{choice.NAME}_{uses[choice.NAME]}"
        sets.append(
            EvaluationSet(f"{name}/" if sets else "", make_evaluation_loader(cfg, dataset), dataset.fingerprint)
        )
    names = list(classes or ())

    def make_evaluators() -> list[Any]:
        return [evaluator.build(num_classes=len(names), classes=names) for evaluator in evaluators]

    return Evaluation(sets, make_evaluators, choose_precision(cfg.SOLVER.PRECISION, choose_device(cfg))), names
