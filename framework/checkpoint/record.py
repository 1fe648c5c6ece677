"""What makes a run the same run, and the names of its weight files."""

from dataclasses import dataclass
from typing import Any

from framework.task import Vocabulary

FINAL_WEIGHTS = "model_final.pth"
BEST_WEIGHTS = "model_best.pth"


@dataclass(frozen=True)
class RunRecord:
    """It is saved with every checkpoint.

    Attributes:
        config: with its batch size and rate as they were resolved at the first start.
        first_world_size: the number of processes at that start.
        data: the datasets' fingerprints.
    """

    config: dict[str, Any]
    first_world_size: int
    vocabulary: Vocabulary
    data: str
