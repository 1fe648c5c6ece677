"""How many damaged images a run puts up with."""

from collections.abc import Iterable

from framework.errors import UserError, some_of
from framework.runtime.log import FROM_ANY_RANK, logger

_LEAST_ALLOWED, _SHARE_ALLOWED = 5, 0.01


class DamageCount:
    """Names each damaged training image once, and stops the run at too many."""

    def __init__(self, images: int) -> None:
        self._images, self._limit = images, max(_LEAST_ALLOWED, int(_SHARE_ALLOWED * images))
        self._files: dict[str, None] = {}

    def add(self, files: Iterable[str]) -> None:
        new = [file for file in dict.fromkeys(files) if file not in self._files]
        self._files |= dict.fromkeys(new)
        if len(self._files) > self._limit:
            raise UserError(
                f"{len(self._files)} of the {self._images:,} training images are damaged, and the limit is "
                f"{self._limit}: {some_of(self._files, 10)}. `visionrig check-data --decode` lists them all."
            )
        for file in new:
            logger.warning(f"{file} is damaged, so another image is trained on in its place.", extra=FROM_ANY_RANK)
