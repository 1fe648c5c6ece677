"""Classification: one class for each image."""

from .classifier import Classifier

__all__ = ["Classifier"]
