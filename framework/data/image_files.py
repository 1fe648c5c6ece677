"""Finding the image files that an annotation file names."""

import functools
import os
import posixpath
from collections import Counter, defaultdict
from pathlib import Path

from framework.errors import UserError, some_of
from framework.log import logger


def find_images(names: list[str], folder: Path, source: Path) -> list[str]:
    """Each name as a path from `folder`: as it is written or, failing that, by a base name that is unique."""

    @functools.cache
    def listing(parent: str) -> set[str]:
        # One listing a folder is far quicker than a stat a file, above all on a network disk.
        return set(os.listdir(folder / parent)) if os.path.isdir(folder / parent) else set()

    names = [name.replace("\\", "/") for name in names]
    lost = {name for name in names if posixpath.basename(name) not in listing(posixpath.dirname(name))}
    if not lost:
        return names

    on_disk = defaultdict(list)
    for parent, _, files in os.walk(folder):
        for file in files:
            on_disk[file].append(os.path.relpath(os.path.join(parent, file), folder))
    claims = Counter(map(posixpath.basename, set(names)))
    found = {
        name: on_disk[base][0] for name in lost if len(on_disk[base := posixpath.basename(name)]) == claims[base] == 1
    }
    if missing := sorted(lost - found.keys()):
        raise UserError(
            f"{source}: {len(missing)} of its {len(names)} images are not in {folder}, by their path or by a unique "
            f"name: {some_of(missing)}. Check the folder, or remove them from the file."
        )
    logger.warning(f"{source}: {len(found)} images are not at their recorded paths, and were found by name.")
    return [found.get(name, name) for name in names]
