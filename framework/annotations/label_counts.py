"""Checks that a split has the labels that its use needs: one for each image, or any at all."""

from framework.annotations.index import Index
from framework.errors import UserError, some_of


def describe_tags(index: Index) -> str | None:
    """Returns a message about the images that have several labels or none, or None if there are no such images."""
    if not len(positions := index.images_without_one_label()):
        return None
    return (
        f"{index.source}: its labels are {len(index.categories)} tags, and {len(positions)} images have several or "
        f"none: {some_of(map(index.name, positions.tolist()))}."
    )


def require_one_label(index: Index) -> None:
    if tags := describe_tags(index):
        raise UserError(
            f"{tags} A classifier learns one class for each image. If each cell of a table is one class's name, "
            "call its column `class`."
        )


def require_annotations(validation: Index) -> None:
    if not len(validation.category_ids):
        raise UserError(
            f"{validation.source}: the validation images have no annotations, so there is nothing to score. Label "
            "them, or remove that split to have one held out, or set DATASETS.TEST []."
        )
