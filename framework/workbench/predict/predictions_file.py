"""Writes predictions.json, and never over one that someone has edited."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from framework.annotations.prediction_ledger import PREDICTIONS, digest_of, has_predictions, read_ledger, write_ledger
from framework.errors import UserError
from framework.io.files import atomic_write, require_ours
from framework.runtime.log import logger

REMEDY = "Move it away, or give another --output."

_BACKUP = "predictions.json.bak"


def refuse_edited_predictions(output: Path) -> None:
    """Refuses an output folder whose predictions.json is another program's, or has been edited."""
    file, digests = output / PREDICTIONS, read_ledger(output).predictions
    if digests and file.is_file() and file.stat().st_size and digest_of(file) not in digests:
        raise UserError(f"{file} would be replaced, but it has been edited since it was written. {REMEDY}")
    if not digests:
        require_ours(file, lambda _: has_predictions(output) and not os.path.lexists(output / _BACKUP), REMEDY)


def keep_earlier(file: Path) -> None:
    """Renames the file that an interrupted command is about to replace, as it may hold more than the new one."""
    if file.is_file():
        names = (file.with_name(f"{file.name}.bak{number if number > 1 else ''}") for number in itertools.count(1))
        backup = file.replace(next(name for name in names if not os.path.lexists(name)))
        logger.info(f"The earlier {file} is kept as {backup.name}.")


@contextmanager
def write_predictions(output: Path) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Yields a function that adds an entry to predictions.json. The file appears once the block has ended."""
    separators, file = itertools.chain([""], itertools.repeat(",")), output / PREDICTIONS
    with atomic_write(file) as partial:
        with partial.open("w", encoding="utf-8") as text:
            text.write("[")
            yield lambda entry: text.write(f"{next(separators)}\n{json.dumps(entry)}")
            text.write("\n]\n")
        refuse_edited_predictions(output)  # again, as the predictions may have taken hours
        ledger, digest = read_ledger(output), digest_of(partial)
        if not ledger.predictions and file.is_file() and file.stat().st_size and digest_of(file) != digest:
            file.replace(output / _BACKUP)
            logger.info(f"Nothing shows whether the earlier {PREDICTIONS} was edited, so it is kept as {_BACKUP}.")
        ledger.predictions.append(digest)  # beside the earlier one, until the file has been replaced
        write_ledger(output, ledger)
    ledger.predictions = [digest]
    write_ledger(output, ledger)
