"""Semantic segmentation for Visionrig: a task, a dataset, a model and an evaluator."""

from . import dataset, evaluator, model, task

__all__ = ["dataset", "evaluator", "model", "task"]
