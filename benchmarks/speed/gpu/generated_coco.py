"""Generates a dataset in COCO's layout that costs what COCO costs to load.

Its JPEGs have COCO's usual sizes and, on average, its 160 kB. An image has seven objects on average, each a polygon of
23 points. The figures are those of 379 images of train2017.
"""

import functools
import itertools
import json
import multiprocessing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from framework.distributed.cores import usable_cores

# (width, height), and how often each is drawn.
_SIZES = {(640, 480): 35, (640, 427): 30, (480, 640): 15, (427, 640): 8, (500, 375): 8, (640, 360): 4}
_CLASSES, _MEAN_OBJECTS, _POINTS = 90, 7, 23
_GRAIN = 12  # levels of noise, which set the size of a file


def write_split(root: Path, split: str, count: int, copies: int = 1, size: tuple[int, int] | None = None) -> None:
    """Writes `count` images and their annotation file, on all cores. They are the same every time.

    Each image is there `copies` times, as hard links, which makes a long epoch at little cost. `size` is a
    width and height for all images, in place of COCO's.
    """
    (root / split).mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        drawn = pool.map(functools.partial(_draw_image, root / split, size), range(1, count + 1))
    for (image, of_image), copy in itertools.product(drawn[:], range(1, copies)):
        number = image["id"] + copy * count
        name = f"{number:012d}.jpg"
        (root / split / name).hardlink_to(root / split / image["file_name"])
        drawn.append((image | {"id": number, "file_name": name}, [each | {"image_id": number} for each in of_image]))
    objects = [each for _, of_image in drawn for each in of_image]
    document = {
        "images": [image for image, _ in drawn],
        "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(1, _CLASSES + 1)],
    }
    (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def _draw_image(folder: Path, size: tuple[int, int] | None, number: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    random = np.random.default_rng([number, *folder.name.encode()])
    shares = np.array(list(_SIZES.values()))
    width, height = size or list(_SIZES)[random.choice(len(shares), p=shares / shares.sum())]
    blotches = Image.fromarray(random.integers(40, 216, (12, 16, 3), dtype=np.uint8))
    image, objects = blotches.resize((width, height), Image.Resampling.BILINEAR), []
    for _ in range(1 + random.poisson(_MEAN_OBJECTS - 1)):
        label, points = int(random.integers(1, _CLASSES + 1)), _polygon(random, width, height)
        colour = np.random.default_rng(label).integers(40, 216, 3)
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(colour.tolist()))
        sides = np.ptp(points, axis=0).round(2)
        shape = {"bbox": [*points.min(0).tolist(), *sides.tolist()], "segmentation": [points.ravel().tolist()]}
        objects.append({"image_id": number, "category_id": label, "area": sides.prod() / 2, "iscrowd": 0, **shape})
    grain = random.integers(0, 2 * _GRAIN, (height, width, 3), dtype=np.uint8)
    name = f"{number:012d}.jpg"
    Image.fromarray(np.asarray(image) + grain).save(folder / name, quality=92, subsampling=0)
    return {"id": number, "file_name": name, "width": width, "height": height}, objects


def _polygon(random: np.random.Generator, width: int, height: int) -> Any:
    """Returns (points, 2) as x and y: a star of a random size, within the image."""
    radius = np.exp(random.uniform(np.log(6), np.log(min(width, height) / 2)))
    centre = random.uniform(radius, [width - radius, height - radius])
    angles = np.linspace(0, 2 * np.pi, _POINTS, endpoint=False)
    reach = radius * random.uniform(0.6, 1, (_POINTS, 1))
    return (centre + reach * np.stack([np.cos(angles), np.sin(angles)], 1)).round(2)
