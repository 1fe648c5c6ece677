"""Trains each detector family, in a small size, on four COCO images, and scores it on the same four."""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.runs import scored_run, write_record

TARGET_AP50, IMAGES, SHORT_SIDE = 80, 4, 160
_RCNN = "{anchor_scale: 4, candidates: [300, 300], proposals: [100, 100], regions_per_image: 64}"
# The result that counts, the recipe, and what differs from it.
FAMILIES: dict[str, tuple[str, str, list[Any]]] = {
    "fcos": ("bbox", "fcos_r18_small", []),
    "retinanet": (
        "bbox",
        "fcos_r18_small",
        [
            "MODEL.NAME",
            "retinanet",
            "MODEL.ARGS.anchor_scale",
            2,
            "MODEL.RETINANET_HEAD.ARGS",
            "{convs: 2, norm: group}",
        ],
    ),
    "faster_rcnn": ("bbox", "faster_rcnn_r18_small", ["MODEL.ARGS", _RCNN]),
    "mask_rcnn": ("segm", "mask_rcnn_r18_small", ["MODEL.ARGS", _RCNN]),
    "keypoint_rcnn": (
        "keypoints",
        "faster_rcnn_r18_small",
        [
            "MODEL.NAME",
            "keypoint_rcnn",
            "MODEL.ARGS",
            _RCNN,
            "MODEL.ROI_KEYPOINT_HEAD.ARGS",
            "{convs: 3, channels: 64}",
        ],
    ),
}


def few_images(source: Path) -> dict[str, Any]:
    """The first wide images with two or more objects, all of them large enough to be seen at this size."""
    document = json.loads(source.read_bytes())
    objects = defaultdict(list)
    for record in document["annotations"]:
        objects[record["image_id"]].append(record)
    images = [
        image
        for image in sorted(document["images"], key=lambda image: image["id"])
        if image["width"] > image["height"]
        and len(objects[image["id"]]) >= 2
        and all(min(record["bbox"][2:]) >= 40 for record in objects[image["id"]])
    ][:IMAGES]
    return document | {"images": images, "annotations": [record for image in images for record in objects[image["id"]]]}


def overfit(family: str, coco: Path, steps: int) -> dict[str, float]:
    kind, recipe, overrides = FAMILIES[family]
    name = "person_keypoints" if kind == "keypoints" else "instances"
    document = few_images(coco / "annotations" / f"{name}_train2017.json")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "few.json")
        file.write_text(json.dumps(document))
        data = json.dumps(
            [{"NAME": "detection", "ARGS": {"annotations": str(file), "images": str(coco / "train2017")}}]
        )
        settings = {
            "DATASETS.TRAIN": data,
            "DATASETS.TEST": data,
            "INPUT.TRAIN_TRANSFORMS": "resize_short_side",
            "INPUT.MIN_SIZE_TRAIN": SHORT_SIDE,
            "INPUT.MIN_SIZE_TEST": SHORT_SIDE,
            "SOLVER.MAX_ITER": steps,
        }
        figures = scored_run("--config", recipe, *overrides, *(word for pair in settings.items() for word in pair))
    return {"objects": len(document["annotations"]), **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO, or a part of it in the same layout")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--output", type=Path, default=Path("output/overfit_benchmark.json"))
    args = parser.parse_args()

    figures = {family: overfit(family, args.data.resolve(), args.steps) for family in args.families}
    write_record(args.output, {"steps": args.steps, **figures})
    return 0 if all(each[f"{FAMILIES[family][0]}/AP50"] > TARGET_AP50 for family, each in figures.items()) else 1
