"""The default ways of joining samples into a batch, and of taking rows out of one."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from framework.errors import UserError
from framework.runtime.shared_memory import new_tensor
from framework.structures import ImageBatch, round_up

# A (C, H, W) image, or a tuple of such views, and its target.
Sample = tuple[Any, Any]


class ShapeMismatch(UserError):
    """The images of a batch differ in shape. The loader adds their names."""


def stack_images(images: Sequence[Any]) -> Any:
    """Returns images of one shape as (N, C, H, W). If each is a tuple of views, it returns a tuple of those."""
    if isinstance(images[0], tuple):
        return tuple(map(stack_images, zip(*images, strict=True)))
    if any(image.shape != images[0].shape for image in images):
        raise ShapeMismatch(
            "The images of a batch need one shape. Add `resize` to INPUT.TRAIN_TRANSFORMS and INPUT.TEST_TRANSFORMS, "
            "and to the TRANSFORMS of any of DATASETS.STREAMS."
        )
    return pad_images(images)


def pad_images(images: Sequence[Tensor], multiple: int = 1, at_least: tuple[int, int] = (0, 0)) -> Tensor:
    """Returns (N, C, H, W), channels-last in memory, padded with zeros to sides that are a `multiple` of pixels.

    `at_least` is the smallest height and width of the result.
    """
    channels, height, width = (max(image.shape[axis] for image in images) for axis in range(3))
    sides = round_up(max(height, at_least[0]), multiple), round_up(max(width, at_least[1]), multiple)
    batch = new_tensor(len(images), *sides, channels, dtype=images[0].dtype).permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        if image.shape != slot.shape:
            slot.zero_()
        slot[:, : image.shape[1], : image.shape[2]] = image.as_subclass(Tensor)
    return batch


def collate_targets(targets: Sequence[Any]) -> Any:
    """Stacks targets by PyTorch's default collation. Values of a type that it does not know become a list."""
    if any(each is None for each in targets):
        return list(targets)
    if isinstance(targets[0], Mapping):
        if odd := next((each for each in targets if each.keys() != targets[0].keys()), None):
            raise UserError(f"The targets of a batch have different keys: {list(targets[0])} and {list(odd)}.")
        return {key: collate_targets([target[key] for target in targets]) for key in targets[0]}
    try:
        return default_collate([each.as_subclass(Tensor) if isinstance(each, Tensor) else each for each in targets])
    except TypeError:
        return list(targets)
    except RuntimeError as error:
        raise UserError(
            f"The targets of a batch cannot be stacked: {error}. Give them one shape, or the task its own `collate`."
        ) from None


def count_images(images: Any) -> int:
    """Returns the number of samples in a batch's images."""
    if isinstance(images, ImageBatch):
        return len(images.sizes)
    if isinstance(images, Tensor | list):
        return len(images)
    if isinstance(images, tuple | Mapping) and images:
        return count_images(next(iter(images.values() if isinstance(images, Mapping) else images)))
    raise UserError(
        f"A batch's images cannot be counted, as they come as a {type(images).__name__}. Give a tensor, an "
        "ImageBatch, a list with an entry for each image, or a tuple or dict of those."
    )


def select_rows(images: Any, targets: Any, rows: slice) -> tuple[Any, Any]:
    """Returns the images and targets of some samples. A lone number, such as a mixing factor, is kept as it is."""
    length = count_images(images)
    # PyTorch's default collation turns a list in each sample into a list of tensors, which are then columns.
    may_have_columns = not isinstance(images, ImageBatch | list)

    def select(value: Any) -> Any:
        if isinstance(value, ImageBatch):
            return ImageBatch(value.tensors[rows], value.sizes[rows])
        if isinstance(value, Tensor):
            if value.ndim and len(value) != length:
                raise UserError(
                    f"SOLVER.MICRO_BATCH splits every tensor of a batch by image, but one has the shape "
                    f"{tuple(value.shape)} in a batch of {length}. Give it a row for each image, with `expand` say."
                )
            return value[rows] if value.ndim else value
        if isinstance(value, Mapping):
            return {key: select(item) for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        has_columns = may_have_columns and any(isinstance(v, Tensor) and v.shape[:1] == (length,) for v in value)
        if len(value) == length and not has_columns and not hasattr(value, "_make"):
            return value[rows]
        items = [select(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    return tuple(map(select, images)) if type(images) is tuple else select(images), select(targets)
