"""The built-in transforms."""

from torchvision.transforms import v2

from framework.errors import UserError
from framework.registry import TRANSFORMS


@TRANSFORMS.register("resize")
def resize(input_size: list[int]) -> v2.Transform:
    """Resizes to exactly INPUT.SIZE, a height and a width; one number gives a square."""
    if len(input_size) not in (1, 2):
        raise UserError(f"INPUT.SIZE is a height and a width, or one number for both, not {input_size}.")
    return v2.Resize((input_size[0], input_size[-1]), antialias=True)
