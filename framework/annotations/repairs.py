"""Checks the objects that a reader found, and repairs the faults that have only one sensible fix."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from framework.annotations.boxes import clipped_corners, from_corners
from framework.annotations.class_names import plain_spelling
from framework.annotations.findings import Findings
from framework.annotations.index import Index, Shapes
from framework.annotations.masks import extent, rle_rows, rle_size
from framework.errors import UserError, some_of

_OBJECTS_SAMPLED = 500


def repaired(index: Index, crowd_as_instances: bool, crowd_option: str, findings: Findings) -> Index:
    """Returns the index with empty boxes dropped and wrong areas recomputed, and checks masks and keypoints.

    `crowd_option` tells the user, in an error message, how to set `crowd_as_instances`.
    """
    with findings.collecting():
        index = _drop_empty_boxes(index, findings)
    shapes = _shapes(index)
    _check_masks(index, findings)
    _check_near_boxes(index, findings)
    _check_difficult_field(index, findings)
    crowd = shapes.crowd & shapes.difficult if crowd_as_instances else shapes.crowd
    if len(crowd) and crowd.all():
        findings.error(
            f"{index.source}: all {len(crowd)} annotations are crowd regions, which are neither trained on nor scored. "
            f"Some tools flag every RLE mask so. To treat them as objects, give {crowd_option}."
        )
    elif crowd.any():
        findings.note(f"{index.source}: {crowd.sum()} crowd regions are left out of training, and ignored in scoring.")
    if index.headings:
        names = some_of(repr(index.categories[heading]) for heading in index.headings)
        findings.note(
            f"{index.source}: {len(index.headings)} category is only the others' parent, not a class: {names}."
        )
    return replace(index, shapes=replace(shapes, areas=_repair_areas(index, findings), crowd=crowd))


def detect_corner_boxes(index: Index, force: bool, findings: Findings) -> Index:
    """Reinterprets the boxes as x1, y1, x2, y2 if they fit their images only that way.

    `force` forces that, whether they fit or not.
    """
    shapes, sides = _shapes(index), index.sizes[index.owners(), ::-1]
    first, second = shapes.boxes[:, :2], shapes.boxes[:, 2:]
    is_known = sides.min(1) > 0
    fit = ((first <= second) & (second <= sides + 1))[is_known].all(1)
    outside = (first + second > sides + np.maximum(1, 0.1 * second))[is_known].any(1)
    if not (force or (outside.any() and outside.mean() > 0.05 and fit.mean() > 0.99)):
        return index
    findings.repair(f"{index.source}: the data's boxes fit only as two corners, so its {len(first)} are read so.")
    return replace(index, shapes=replace(shapes, boxes=from_corners(shapes.boxes)), had_corners=True)


def warn_of_similar_classes(index: Index, findings: Findings) -> None:
    """Warns of names that differ only in case or punctuation. They are not merged: `a` and `A` may be two classes."""
    alike: dict[str, list[str]] = defaultdict(list)
    for key, name in index.categories.items():
        plain = plain_spelling(name)
        if key not in index.headings and repr(name) not in alike[plain]:
            alike[plain].append(repr(name))
    if groups := [" and ".join(names) for names in alike.values() if len(names) > 1]:
        findings.repair(
            f"{index.source}: these differ only in letter case or punctuation, and are separate classes: "
            f"{some_of(groups)}."
        )


def _shapes(index: Index) -> Shapes:
    assert index.shapes is not None
    return index.shapes


def _name_images(index: Index, objects: NDArray[np.bool_]) -> str:
    return some_of(map(index.name, np.unique(index.owners()[objects]).tolist()))


def _drop_empty_boxes(index: Index, findings: Findings) -> Index:
    boxes, sizes = _shapes(index).boxes, index.sizes[index.owners()]
    corners = clipped_corners(boxes, sizes)
    sides = corners[:, 2:] - corners[:, :2]
    empty = sides.min(1) <= 0
    far_outside = (boxes[:, 2:] - sides - np.maximum(1, 0.1 * boxes[:, 2:])).max(1) > 0
    bad = int((empty | far_outside).sum())
    if len(boxes) and (empty.all() or bad > max(2, len(boxes) / 2)):
        raise UserError(
            f"{index.source}: {bad} of its {len(boxes)} boxes are empty or reach well outside their images, as in "
            f"{_name_images(index, empty | far_outside)}. Are they in another format, or for images of another size? "
            "COCO's are x, y, width and height, and VOC's are two corners, all in pixels."
        )
    if len(boxes) and (np.abs(boxes) <= 1.01).all() and (np.where(sizes > 0, sizes, np.inf) > 16).all():
        raise UserError(f"{index.source}: no box has a value above 1, so they look like fractions. Give pixels.")
    # The tolerance is for boxes that rounding to two decimals has pushed just past the edge.
    outside = ((boxes[:, 2:] - sides).max(1) > 0.1) & ~empty
    if outside.any():
        findings.repair(
            f"{index.source}: {outside.sum()} boxes reach outside their images, and are clipped for training: "
            f"{_name_images(index, outside)}.{_box_format_hint(boxes, sizes) if far_outside.sum() > 2 else ''}"
        )
    if not empty.any():
        return index
    findings.repair(f"{index.source}: {empty.sum()} boxes are empty, and were dropped: {_name_images(index, empty)}.")
    return index.select_objects(~empty)


def check_duplicates(index: Index, keep: bool, findings: Findings) -> Index:
    """Reports objects that equal an earlier one in the same image, and drops them unless `keep` is true."""
    shapes = _shapes(index)
    columns = [index.owners(), index.category_ids, shapes.boxes, np.nan_to_num(shapes.areas), shapes.crowd]
    table = np.column_stack([*columns, shapes.difficult])
    # Equal rows have equal sums, so only the few rows that share a sum need comparing.
    sums = sum(table[:, column] * np.pi**-column for column in range(table.shape[1]))
    _, places, counts = np.unique(sums, return_inverse=True, return_counts=True)
    seen: dict[object, int] = {}
    repeats = np.zeros(len(table), dtype=bool)
    for row in np.flatnonzero(counts[places] > 1).tolist():
        points = shapes.keypoints is not None and shapes.keypoints[row].tobytes()
        repeats[row] = seen.setdefault((*table[row].tolist(), shapes.masks and shapes.masks[row], points), row) != row
    if not repeats.any():
        return index
    outcome = "are kept, as COCO's own scoring keeps them" if keep else "were left out"
    text = f"{index.source}: {repeats.sum()} objects repeat another, and {outcome}: {_name_images(index, repeats)}."
    if keep:
        findings.repair(text)
        return index
    findings.reread(text, since=4)
    return index.select_objects(~repeats)


def _box_format_hint(boxes: NDArray[np.float64], sizes: NDArray[np.int32]) -> str:
    """Returns a hint if every box would fit its image in another box format, and otherwise ""."""
    first, second = boxes[:, :2], boxes[:, 2:]
    forms = {"two corners": (first, second), "a centre and a size": (first - second / 2, first + second / 2)}
    for name, (low, high) in forms.items():
        if ((low >= -1) & (low < high) & (high <= sizes[:, ::-1] + 1)).all():
            return f" ALL WOULD FIT if their numbers were {name}: look at them with `visionrig check-data --output`."
    return ""


def _check_masks(index: Index, findings: Findings) -> None:
    masks = _shapes(index).masks
    if masks is None:
        return
    owners = index.owners()
    for row in rle_rows(masks):
        size, owner = rle_size(masks[row]), owners[row]
        if size != (index.size(owner) or size):
            findings.error(
                f"{index.source}: {index.name(owner)} has the height and width {index.size(owner)}, but one of its "
                f"RLE masks has {size}. Export the masks at the image's size."
            )
    lacking = np.diff(masks.starts) == 0
    if lacking.any() and not lacking.all():
        findings.repair(
            f"{index.source}: {lacking.sum()} objects have no mask, so they count for boxes alone: "
            f"{_name_images(index, lacking)}."
        )


def _check_near_boxes(index: Index, findings: Findings) -> None:
    """Reports an error if most masks or keypoints lie away from their boxes, which means a wrong format."""
    shapes = _shapes(index)
    rows = range(0, len(shapes.boxes), len(shapes.boxes) // _OBJECTS_SAMPLED + 1)
    is_away: dict[str, list[bool]] = {"masks": [], "keypoints": []}
    for row in rows:
        corner, sides = np.split(shapes.boxes[row], 2)
        if shapes.masks is not None and shapes.masks[row]:
            start, span = np.split(np.array(extent(shapes.masks[row])[0]), 2)
            shared = np.maximum(np.minimum(corner + sides, start + span) - np.maximum(corner, start) + 1, 0).prod()
            # A box given by its centre covers a quarter of its mask. An occluded object's mask may fill little of it.
            is_away["masks"].append(shared < 0.4 * (span + 1).prod() or span.max() <= 1 < sides.min() / 4)
        if shapes.keypoints is not None and len(points := shapes.keypoints[row, shapes.keypoints[row, :, 2] > 0, :2]):
            is_away["keypoints"].append(
                (np.abs(points - corner - sides / 2) > sides + 2).any(1).all() or points.max() <= 1
            )
    for kind, flags in is_away.items():
        if sum(flags) > max(2, len(flags) / 2):
            findings.error(
                f"{index.source}: the {kind} of most objects lie away from their boxes. All have to be in pixels, "
                "and a box is its top left corner, not its centre, and then its width and height."
            )


def _check_difficult_field(index: Index, findings: Findings) -> None:
    """Reports an error if a field called `difficult` is not the flag that evaluators get under that name."""
    shapes = _shapes(index)
    if shapes.fields and "difficult" in shapes.fields.names:
        texts, places = shapes.fields.column("difficult")
        is_set = np.array([*(text.lower() not in ("0", "0.0", "false", "none") for text in texts), False])
        if (is_set[places] != shapes.difficult).any():
            findings.error(
                f"{index.source}: its `difficult` is not Pascal VOC's flag, which evaluators get under that name. In "
                "DATASETS.OBJECT_FIELDS, write `attributes.difficult`."
            )


def _repair_areas(index: Index, findings: Findings) -> NDArray[np.float64]:
    """Returns each object's area. A missing or impossible one is computed from the mask, or else from the box."""
    shapes = _shapes(index)
    given, box_areas = shapes.areas, shapes.boxes[:, 2:].prod(1)
    image_areas = index.sizes[index.owners()].prod(1, dtype=np.int64)
    # Wide bounds, since COCO's own areas may count a polygon's overlapping parts twice, or be a sliver of the box.
    wrong = (given > 2 * (shapes.boxes[:, 2:] + 1).prod(1)) | (given < 1e-4 * box_areas)
    wrong |= (given == image_areas) & (box_areas < 0.95 * image_areas)
    if wrong.any():
        findings.repair(f"{index.source}: {wrong.sum()} areas cannot be their objects', and were recomputed.")
    redone = wrong | np.isnan(given)
    areas = np.where(redone, box_areas, given)
    if shapes.masks is not None:
        for row in np.flatnonzero(redone).tolist():
            areas[row] = (shapes.masks[row] and extent(shapes.masks[row])[1]) or areas[row]
    return areas
