"""Prints the seconds from two files to COCO's twelve box scores, and those scores."""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np

IMAGES, DETECTIONS = 5000, 100


def write_files(source: Path, truth: Path, results: Path) -> None:
    """The real images' records over and over. Each detection is an object of its image, moved and at times misnamed."""
    real, random = json.loads(source.read_bytes()), np.random.RandomState(0)
    of_image: dict[int, list[dict]] = {}
    for record in real["annotations"]:
        of_image.setdefault(record["image_id"], []).append(record)
    categories = [category["id"] for category in real["categories"]]
    images, records, found = [], list[dict](), []
    annotated = itertools.cycle(image for image in real["images"] if image["id"] in of_image)
    for number, image in zip(range(1, IMAGES + 1), annotated, strict=False):
        images.append(image | {"id": number, "file_name": f"{number}.jpg"})
        own = of_image[image["id"]]
        records += [record | {"id": len(records) + place, "image_id": number} for place, record in enumerate(own, 1)]
        for rank in range(DETECTIONS):
            record, error = own[rank % len(own)], 0.06 * (1 + rank // len(own)) ** 0.7
            box = np.abs(record["bbox"] + error * random.randn(4) * np.tile(record["bbox"][2:], 2))
            category = record["category_id"] if random.rand() < 0.7 else categories[random.randint(len(categories))]
            score = round(random.rand() / (1 + rank // len(own)), 5)
            found.append({"image_id": number, "category_id": category, "bbox": box.round(2).tolist(), "score": score})
    truth.write_text(json.dumps(real | {"images": images, "annotations": records}))
    results.write_text(json.dumps(found))


def main() -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    from framework.detection.evaluation.results_file import score_file
    from framework.runtime.garbage_collector import pause_gc

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scorer", choices=("visionrig", "pycocotools"))
    parser.add_argument("truth", type=Path)
    parser.add_argument("results", type=Path)
    args = parser.parse_args()
    started = time.perf_counter()
    if args.scorer == "visionrig":
        with pause_gc():  # as `visionrig score` does
            scores = list(score_file(args.truth, args.results).values())[:12]
    else:
        truth = COCO(args.truth)
        evaluation = COCOeval(truth, truth.loadRes(str(args.results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        scores = (100 * evaluation.stats).tolist()
    seconds = time.perf_counter() - started
    print(json.dumps({"rate": round(IMAGES / seconds, 1), "seconds": round(seconds, 3), "scores": scores}))


if __name__ == "__main__":
    main()
