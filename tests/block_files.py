"""A COCO dataset of plain red, green and blue blocks on black, with masks and four corners as keypoints."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = {"red": 2, "green": 5, "blue": 9}
CORNERS = ["top_left", "top_right", "bottom_left", "bottom_right"]


def block_record(x, y, width, height):
    x2, y2 = x + width, y + height
    return {
        "bbox": [x, y, width, height],
        "area": width * height,
        "iscrowd": 0,
        "segmentation": [[x, y, x2, y, x2, y2, x, y2]],
        "keypoints": [x + 3, y + 3, 2, x2 - 3, y + 3, 2, x + 3, y2 - 3, 2, x2 - 3, y2 - 3, 2],
        "num_keypoints": 4,
    }


def write_blocks(root, counts=(("train", 10), ("val", 7))):
    """Each colour is in its own channel, so blocks may overlap. Every fifth image has none."""
    random = np.random.RandomState(0)
    (root / "annotations").mkdir(parents=True)
    for split, count in counts:
        (root / split).mkdir()
        images, annotations = [], []
        for number in range(count):
            height, width = random.permutation([random.randint(90, 110), random.randint(120, 160)]).tolist()
            pixels = np.zeros((height, width, 3), dtype=np.uint8)
            images.append({"id": 900 - 7 * number, "file_name": f"{number}.png", "height": height, "width": width})
            for channel, category_id in enumerate(CLASSES.values()):
                if number % 5 != 4 and channel != number % 4:
                    x, y, w, h = (*random.randint(0, 30, 2).tolist(), *random.randint(40, 60, 2).tolist())
                    pixels[y : y + h, x : x + w, channel] = 255
                    ids = {"id": len(annotations) + 1, "image_id": images[-1]["id"], "category_id": category_id}
                    annotations.append(ids | block_record(x, y, w, h))
            Image.fromarray(pixels).save(root / split / f"{number}.png")
        categories = [{"id": key, "name": name, "keypoints": CORNERS} for name, key in CLASSES.items()]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def edit_blocks(split, edit):
    file = Path(f"blocks/annotations/instances_{split}.json")
    document = json.loads(file.read_text())
    edit(document)
    file.write_text(json.dumps(document))
    return document
