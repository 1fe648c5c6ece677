"""Finds out which of the optional parameters a part's call has."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def asks_for(part: Callable[..., Any], name: str) -> bool:
    """Tells whether a part's call has this parameter, with no default but None. Any other makes it a setting."""
    parameter = inspect.signature(part.forward if isinstance(part, nn.Module) else part).parameters.get(name)
    return parameter is not None and (parameter.default is parameter.empty or parameter.default is None)
