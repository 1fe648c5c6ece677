"""A built transform, with what its registration declares."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.data.transforms.context import current_context
from framework.errors import UserError
from framework.registry import Entry
from framework.tasks.collate import Sample


@dataclass(frozen=True)
class Transform:
    """Calls a registered transform, and brings the image that it returns back to the form that the next one expects.

    Attributes:
        call: the transform itself.
        arguments: what it was built with.
        convert: turns an image of any accepted type into a `tv_tensors.Image`.
        takes_context: `call` has a parameter `context`.
        has_context: it does, or a transform that is nested in it does.
        until: the fraction of the run for which it is applied, or None for all of it.
    """

    call: Callable[..., Any]
    entry: Entry
    arguments: Mapping[str, Any]
    convert: Callable[[Any], Any]
    takes_context: bool = False
    has_context: bool = False
    until: float | None = None

    @property
    def options(self) -> Mapping[str, Any]:
        return self.entry.options

    @property
    def is_steady(self) -> bool:
        """Tells whether it does the same at every step, so that a cache or a shortcut may stand in for it."""
        return self.until is None and not self.has_context

    def __call__(self, sample: Sample) -> Sample:
        result = self.call(sample, context=current_context()) if self.takes_context else self.call(sample)
        image, target = require_pair(result, "a transform")
        return self.convert(image), target

    def describe(self) -> str:
        """Returns a text that changes with the transform's arguments, and with its source file."""
        source = b""
        with suppress(OSError, TypeError):
            source = Path(inspect.getfile(self.entry.target)).read_bytes()
        return f"{self.entry.name} {dict(self.arguments)} {hashlib.sha256(source).hexdigest()}"


def require_pair(sample: Any, source: str) -> Sample:
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise UserError(f"{source} returned a {type(sample).__name__}, not a pair (image, target).")
    return sample[0], sample[1]
