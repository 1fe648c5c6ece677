"""Fine-tunes detr_r50 for 75 steps on three small datasets, with and without the fitted head."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.runs import scored_run, write_record

ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")
SETTINGS = {
    "fitted": ("SOLVER.MAX_ITER", 75),
    "not_fitted": ("SOLVER.MAX_ITER", 75, "MODEL.ARGS.fit_images", 0),
    "head_alone": ("SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0),
}


def write_renamed_animals(coco: Path, folder: Path) -> Path:
    """Writes the photos of COCO's ten animals as a dataset, under names that no checkpoint knows."""
    (folder / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        document = json.loads((coco / "annotations" / f"instances_{split}.json").read_bytes())
        ids = [each["id"] for each in document["categories"] if each["name"] in ANIMALS]
        objects = [each for each in document["annotations"] if each["category_id"] in ids]
        shown = {each["image_id"] for each in objects}
        subset = {
            "images": [each for each in document["images"] if each["id"] in shown],
            "annotations": objects,
            "categories": [{"id": each, "name": f"species {each}"} for each in ids],
        }
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(subset))
        (folder / split).symlink_to((coco / split).resolve())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with fruits_nuts/, bccd/ and coco/")
    parser.add_argument("--datasets", nargs="+", default=["fruits_nuts", "bccd", "renamed_animals"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--output", type=Path, default=Path("output/fine_tuning.json"), help="its runs are kept")
    args = parser.parse_args()

    scores = json.loads(args.output.read_bytes())["scores"] if args.output.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        renamed = write_renamed_animals(args.data / "coco", Path(folder))
        for name in args.datasets:
            for setting in args.settings:
                data = renamed if name == "renamed_animals" else args.data / name
                found = scored_run("--config", "detr_r50", "--data", data, *SETTINGS[setting])
                scores.setdefault(name, {})[setting] = found
                write_record(args.output, {"scores": scores})
