"""Scores mosaics of COCO's validation photos, predicted in tiles, against the same photos one by one."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.runs import write_record
from framework import Predictor

WIDTH, HEIGHTS = 640, (427, 480)  # COCO's commonest sizes. A mosaic has one of them, and so no gaps
MOST_PHOTOS = 36


def box_ap(objects: list[dict[str, Any]], categories: list[Any], found: dict[int, list[Any]]) -> float:
    """Returns pycocotools' AP. `found` has each image's predictions by its id, and all of them count."""
    truth, ids = COCO(), {each["name"]: each["id"] for each in categories}
    truth.dataset = {"images": [{"id": key} for key in found], "annotations": objects, "categories": categories}
    truth.createIndex()
    records = [
        {"image_id": key, "category_id": ids[each["label"]], "score": each["score"], "bbox": [x, y, x2 - x, y2 - y]}
        for key, predictions in found.items()
        for each in predictions
        for x, y, x2, y2 in [each["box"]]
    ]
    scoring = COCOeval(truth, truth.loadRes(records), "bbox")
    scoring.params.maxDets = [len(records)]
    scoring.evaluate()
    scoring.accumulate()
    precision = scoring.eval["precision"][:, :, :, 0, 0]
    return round(100 * float(precision[precision > -1].mean()), 2)


def make_mosaic(coco: Path, height: int) -> tuple[Image.Image, dict[int, Path], list[Any], list[Any], list[Any]]:
    """Returns the mosaic, its photos by id, their objects in each photo and in the mosaic, and the categories."""
    document = json.loads((coco / "annotations" / "instances_val2017.json").read_bytes())
    alike = [each for each in document["images"] if (each["width"], each["height"]) == (WIDTH, height)][:MOST_PHOTOS]
    photos, columns = {each["id"]: coco / "val2017" / each["file_name"] for each in alike}, math.isqrt(len(alike))
    corners = {key: (place % columns * WIDTH, place // columns * height) for place, key in enumerate(photos)}
    mosaic = Image.new("RGB", (columns * WIDTH, math.ceil(len(photos) / columns) * height))
    for key, file in photos.items():
        mosaic.paste(Image.open(file), corners[key])
    objects, moved = [each for each in document["annotations"] if each["image_id"] in photos], []
    for each in objects:
        (x, y, *sides), (left, top) = each["bbox"], corners[each["image_id"]]
        moved.append(each | {"image_id": 0, "bbox": [x + left, y + top, *sides]})
    return mosaic, photos, objects, moved, document["categories"]


def score(coco: Path, height: int, size: int) -> dict[str, Any]:
    """Scores the mosaic of the photos of one height, in tiles of that height."""
    mosaic, photos, objects, moved, categories = make_mosaic(coco, height)
    whole, tiled = (Predictor("hf://facebook/detr-resnet-50", size=size, tile=tile) for tile in (None, height))
    one_by_one = dict(zip(photos, whole(list(photos.values())), strict=True))
    return {
        "photos": len(photos),
        "pixels": mosaic.size,
        "tile": height,
        "one_by_one": box_ap(objects, categories, one_by_one),
        "tiled": box_ap(moved, categories, {0: tiled(mosaic)}),
        "not_tiled": box_ap(moved, categories, {0: whole(mosaic)}),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO, or a part of it in the same layout")
    parser.add_argument("--size", type=int, default=320, help="the short side that the model sees")
    parser.add_argument("--output", type=Path, default=Path("output/tiling.json"))
    args = parser.parse_args()

    mosaics = []
    for height in HEIGHTS:
        mosaics.append(score(args.data, height, args.size))
        write_record(args.output, {"size": args.size, "mosaics": mosaics})
    return 0 if all(each["tiled"] >= each["one_by_one"] - 3 for each in mosaics) else 1
