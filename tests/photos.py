"""Class folders of JPEGs that have detail, in several sizes."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.runs import config

SIZES = [(200, 150), (131, 257), (300, 301), (64, 48), (90, 70)]


def photo(width, height, seed=0):
    coarse = np.random.RandomState(seed).randint(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_photos(root="photos"):
    for split in ("train", "val"):
        for number, size in enumerate(SIZES * 2):
            path = Path(root, split, "ab"[number % 2], f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            photo(*size, number + 100 * len(split)).save(path, quality=95)


def on_photos(*overrides):
    model = {"NAME": "toy_net", "DEVICE": "cpu", "BACKBONE": {"WEIGHTS": ""}}
    solver = {"IMS_PER_BATCH": 4, "MAX_ITER": 6, "BACKBONE_MULTIPLIER": 1, "PRECISION": "fp32"}
    common = ("DATASETS.ROOT", "photos", "INPUT.SIZE", 32, "DATALOADER.NUM_WORKERS", 0)
    return config("classify_r18", "MODEL", model, "SOLVER", solver, *common, *overrides)
