"""Writing small datasets in COCO's layout."""

import json

from PIL import Image

CATEGORIES = [{"id": 1, "name": "ant"}, {"id": 3, "name": "bee"}, {"id": 7, "name": "cat"}]


def document(category_ids=((3, 1), (), (1,), (1, 3))):
    """`category_ids` has each image's annotations."""
    owners = [(number, category) for number, ids in enumerate(category_ids) for category in ids]
    return {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 40, "height": 32} for n in range(len(category_ids))],
        "annotations": [
            {"id": 1000 - place, "image_id": number, "category_id": category, "bbox": [0, 0, 4, 4]}
            for place, (number, category) in enumerate(owners)
        ],
        "categories": [dict(category) for category in CATEGORIES],
    }


def write_split(root, split="train2017", content=None, images=4):
    (root / split).mkdir(parents=True, exist_ok=True)
    (root / "annotations").mkdir(exist_ok=True)
    for number in range(images):
        Image.new("RGB", (40, 32), (60 * number, 10 if "train" in split else 90, 200)).save(
            root / split / f"{number}.jpg"
        )
    file = root / "annotations" / f"instances_{split}.json"
    file.write_text(json.dumps(content or document()))
    return file
