"""Writes a folder of images and PNG masks, as the dataset `png_masks` reads it, from a COCO 2017 folder."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

IGNORED = 255


def convert(coco_folder: Path, output: Path, key: str) -> None:
    """Makes a class of each value of the categories' `key`. The images are linked, and crowd regions are ignored."""
    splits = {split: COCO(coco_folder / "annotations" / f"instances_{split}2017.json") for split in ("train", "val")}
    names = ["background", *dict.fromkeys(category[key] for _, category in sorted(splits["train"].cats.items()))]
    for split, coco in splits.items():
        for folder in ("images", "masks"):
            (output / folder / split).mkdir(parents=True)
        for image_id, image in coco.imgs.items():
            labels = np.zeros((image["height"], image["width"]), np.uint8)
            # Crowds first, and then the largest objects, so that small ones stay on top.
            for each in sorted(coco.imgToAnns[image_id], key=lambda each: (not each["iscrowd"], -each["area"])):
                label = IGNORED if each["iscrowd"] else names.index(coco.cats[each["category_id"]][key])
                labels[coco.annToMask(each) > 0] = label
            name = Path(image["file_name"]).name
            Image.fromarray(labels).save((output / "masks" / split / name).with_suffix(".png"))
            (output / "images" / split / name).symlink_to((coco_folder / f"{split}2017" / name).absolute())
    (output / "classes.txt").write_text("\n".join(names) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="the folder with annotations/, train2017/ and val2017/")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--supercategories", action="store_true", help="use COCO's 12 groups, not its 80 categories")
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} is there already. Choose a new folder.")
    convert(args.coco, args.output, "supercategory" if args.supercategories else "name")


if __name__ == "__main__":
    main()
