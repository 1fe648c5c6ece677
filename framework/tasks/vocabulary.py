"""The names of a model's outputs."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Vocabulary:
    """Names a model's classes, by label, and its keypoints. A list is empty where there are none, or it is unknown."""

    classes: list[str] = field(default_factory=list)
    keypoints: list[str] = field(default_factory=list)
