"""Sends the `visionrig` logger's lines to the console and to log.txt."""

import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from framework.credentials.masking import mask_text
from framework.errors import Interrupted, UserError, flushed

logger = logging.getLogger("visionrig")


def _mask_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = mask_text(record.getMessage()), ()
    return True


logger.addFilter(_mask_record)  # on the logger, so that a user's own handlers get no secret either

# Pass as `extra`, for a warning that any rank should print.
FROM_ANY_RANK = {"from_any_rank": True}


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        has_bars = sys.stdout.isatty()
        if has_bars and getattr(record, "shown_by_bar", False):  # set through `extra`
            return
        label = "WARNING: " if record.levelno >= logging.WARNING else ""
        # A file or class name that the console cannot show must not end a run.
        encoding = sys.stdout.encoding or "utf-8"
        line = f"{label}{record.getMessage()}\n".encode(encoding, "backslashreplace").decode(encoding)
        with flushed(sys.stdout):
            if has_bars:
                tqdm.write(line, file=sys.stdout, end="")
            else:
                sys.stdout.write(line)


class _LogFile(logging.FileHandler):
    """Writes log.txt. It is a class of its own so that a user's FileHandler is not mistaken for it."""

    def format(self, record: logging.LogRecord) -> str:
        return mask_text(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores a full disk, which the next save reports once, so that not every line prints a traceback."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def progress_bar(label: str, total: int, initial: int = 0, unit: str = "step") -> "tqdm[Any]":
    """Returns a tqdm bar that is shown only on a terminal, and only by the rank that prints the log."""
    shown = sys.stdout.isatty() and logger.isEnabledFor(logging.INFO)
    return tqdm(desc=label, total=total, initial=initial, unit=unit, file=sys.stdout, leave=False, disable=not shown)


@contextmanager
def _attach(handler: logging.Handler) -> Iterator[bool]:
    """Adds the handler for the block, unless one of its class is there already. Yields whether it was added."""
    if any(type(present) is type(handler) for present in logger.handlers):
        yield False
        return
    logger.addHandler(handler)
    try:
        yield True
    finally:
        logger.removeHandler(handler)


@contextmanager
def muted() -> Iterator[None]:
    """Drops the block's lines."""
    logger.addFilter(mute := lambda record: False)
    try:
        yield
    finally:
        logger.removeFilter(mute)


@contextmanager
def to_console(rank: int = 0) -> Iterator[None]:
    """Prints the log during the block. Ranks other than 0 print only errors and FROM_ANY_RANK warnings."""
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO if rank == 0 else logging.WARNING)
    logger.propagate = False
    console = _Console()
    console.addFilter(lambda record: rank == 0 or record.levelno >= logging.ERROR or hasattr(record, "from_any_rank"))
    try:
        with _attach(console):
            yield
    finally:
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def to_file(folder: Path, rank: int) -> Iterator[None]:
    """Appends rank 0's log to log.txt during the block, with the traceback if the block fails."""
    if rank != 0:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = _LogFile(folder / "log.txt", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"OUTPUT_DIR: {folder} cannot be written to: {error.strerror}.") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    with closing(handler), _attach(handler) as is_outermost:
        try:
            yield
        except Interrupted as stop:
            if is_outermost:
                handler.handle(logger.makeRecord(logger.name, logging.INFO, "", 0, str(stop), (), None))
            raise
        except Exception:
            if is_outermost:
                failure = logger.makeRecord(logger.name, logging.ERROR, "", 0, "The run failed.", (), sys.exc_info())
                handler.handle(failure)
            raise
