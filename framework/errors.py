"""The error that stands for a user's mistake, and phrases that its messages share."""

import difflib
import sys
import traceback
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the user's config, data or weights. A command prints it without a traceback, and exits 2."""


def print_failure(error: BaseException) -> int:
    """Prints what ended a command, and returns its exit status."""
    sys.stdout.flush()
    if isinstance(error, UserError):
        text, status = f"error: {error}\n", 2
    elif isinstance(error, KeyboardInterrupt):
        text, status = "Interrupted.\n", 130
    else:
        text, status = "".join(traceback.format_exception(error)), 1
    # One write, so that another process's output cannot land inside it.
    sys.stderr.write(text)
    sys.stderr.flush()
    return status


def suggest(name: str, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence with the valid names nearest to `name`, or with all of them if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in valid}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    if name.lower() in by_lower:
        near = near[:1]
    if near:
        return f"Did you mean {' or '.join(prefix + by_lower[match] for match in near)}?"
    return f"Valid names: {some_of(by_lower.values(), 20)}." if by_lower else "There are none."


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """`a, b, c and 7 more`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
