"""Datasets of images with bands, in which the classes differ in only one band."""

import json
from pathlib import Path

import numpy as np
import tifffile

# Each band's lowest value and its spread. The one that matters is the faintest.
LOWS, SPREADS = np.array([200, 1000, 20_000, 0, 5000, 300]), np.array([3000, 9000, 40_000, 500, 120, 12_000])
TELLING = 4  # the fifth


def save(path, values, **options):
    """Saves (H, W, C) as a .npy file, or as a TIFF whose channels are all bands."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".npy"):
        np.save(path, values)
    else:
        tifffile.imwrite(path, values, **{"photometric": "minisblack", "planarconfig": "contig", **options})


def noise(random, side, bands=6):
    return random.random((side, side, bands))


def stored(shares):
    """Returns uint16 values from shares of each band's range."""
    return (LOWS[: shares.shape[2]] + SPREADS[: shares.shape[2]] * shares).astype(np.uint16)


def class_folders(root, count=4, side=32, suffix=".tif", bands=6):
    """Writes train/ and val/ with `count` images of each class. The fifth band has `rows` or `columns` of stripes."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for name in ("columns", "rows"):
            for number in range(count):
                shares = noise(random, side, bands)
                stripes = (np.arange(side) + random.integers(8)) // 4 % 2
                band = min(TELLING, bands - 1)
                shares[..., band] = (shares[..., band] + (stripes[:, None] if name == "rows" else stripes)) / 2
                save(Path(root, split, name, f"{number}{suffix}"), stored(shares))


def coco(root, count=4, side=64, suffix=".tif"):
    """Writes train/ and valid/, each image with a square that only its fifth band shows."""
    random = np.random.default_rng(0)
    for split in ("train", "valid"):
        images, objects = [], []
        for number in range(count):
            shares, size = noise(random, side), int(random.integers(side // 4, side // 2))
            left, top = random.integers(side - size, size=2).tolist()
            shares[..., TELLING] /= 2
            shares[top : top + size, left : left + size, TELLING] += 0.5
            save(Path(root, split, f"{number}{suffix}"), stored(shares))
            images.append({"id": number, "file_name": f"{number}{suffix}", "height": side, "width": side})
            objects.append({"id": number + 1, "image_id": number, "category_id": 1, "bbox": [left, top, size, size]})
        content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "square"}]}
        Path(root, split, "_annotations.coco.json").write_text(json.dumps(content))
