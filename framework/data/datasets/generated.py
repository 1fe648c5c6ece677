"""Drawing images of coloured shapes, for trying the framework with no download."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from framework.io.files import write_text

SHAPES = ("disc", "square", "triangle", "cross")
SPLITS = {"train2017": 768, "val2017": 128}
_SIDE = 96


class Shape(NamedTuple):
    label: int
    x: int
    y: int
    side: int
    mask: Image.Image


def draw_scene(split: str, number: int, size: tuple[int, int], several: bool) -> tuple[Image.Image, list[Shape]]:
    """Draws one shape or, if `several`, up to three, each in a quarter of its own. It is the same every time."""
    rng = random.Random(f"{split} {number}")
    image, shapes = Image.new("RGB", size[::-1], _colour(rng, 0, 90)), []
    cells = 2 if several else 1  # along a side
    height, width = (side // cells for side in size)
    for place, cell in enumerate(rng.sample(range(cells**2), 1 + number % 3 if several else 1)):
        side, label = round(min(height, width) * rng.uniform(0.55, 0.9)), (number + place) % len(SHAPES)
        x = cell % cells * width + rng.randint(0, width - side)
        y = cell // cells * height + rng.randint(0, height - side)
        mask = Image.new("1", image.size)
        _draw(ImageDraw.Draw(mask), SHAPES[label], x, y, side)
        image.paste(_colour(rng, 140, 255), mask=mask)
        shapes.append(Shape(label, x, y, side, mask))
    return image, shapes


def generate_sample(folder: Path) -> None:
    """Writes scenes of one shape each, in COCO's layout. A folder that holds anything is left alone."""
    if folder.is_dir() and any(folder.iterdir()):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".drawing_", dir=folder.parent) as staging:
        for split, count in SPLITS.items():
            (images := Path(staging, "data", split)).mkdir(parents=True)
            write_text(images.parent / "annotations" / f"instances_{split}.json", json.dumps(_write(images, count)))
        Path(staging, "data").replace(folder)


def _write(folder: Path, count: int) -> dict[str, Any]:
    images, annotations = [], []
    for number in range(1, count + 1):
        image, (shape,) = draw_scene(folder.name, number, (_SIDE, _SIDE), several=False)
        image.save(folder / (name := f"{number:012d}.jpg"), quality=90)
        images.append({"id": number, "file_name": name, "width": _SIDE, "height": _SIDE})
        box = {"bbox": [shape.x, shape.y, shape.side, shape.side], "area": shape.side**2, "iscrowd": 0}
        annotations.append({"id": number, "image_id": number, "category_id": shape.label + 1, **box})
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def _colour(rng: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.randint(low, high) for _ in range(3))


def _draw(canvas: ImageDraw.ImageDraw, shape: str, x: int, y: int, side: int) -> None:
    right, bottom, third = x + side - 1, y + side - 1, side // 3
    if shape == "disc":
        canvas.ellipse((x, y, right, bottom), 1)
    elif shape == "square":
        canvas.rectangle((x, y, right, bottom), 1)
    elif shape == "triangle":
        canvas.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], 1)
    else:
        canvas.rectangle((x + third, y, right - third, bottom), 1)
        canvas.rectangle((x, y + third, right, bottom - third), 1)
