"""Measures what masks cost: the training process's time for a Mask R-CNN batch, and the memory for a crowded image."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import framework as vr
from benchmarks.runs import REPOSITORY, TRAIN_NET, write_record
from benchmarks.speed.comparison.trial import peak_mib
from framework.data.loader.packing import pack, unpack

_BATCHES, _SIDE, _OBJECTS = 12, 4000, 300


def batch_costs(data: Path) -> dict[str, float]:
    """Returns medians over batches of mask_rcnn_r50_fpn_1x, for the host's share of getting their targets to a GPU.

    The baseline sends whole masks, which the training process copies out of the worker's buffer and packs again.
    PyTorch's `meta` device stands in for the GPU: it takes each operator's call, and does none of its work.
    """
    cfg = vr.get_cfg()
    cfg.merge_from_file("mask_rcnn_r50_fpn_1x")
    cfg.merge_from_list(["DATASETS.ROOT", data, "DATALOADER.NUM_WORKERS", 1, "SOLVER.MAX_ITER", _BATCHES])
    reused = torch.ones(2**30, dtype=torch.uint8)  # as pinned memory is
    rows = []
    for _, sent in list(itertools.islice(vr.make_data_loader(cfg).packed_batches(), _BATCHES)):
        whole = pack([list(target.values()) for target in unpack(*sent)], lambda size: reused[:size].clone())
        rows.append(
            {
                "whole_mb": len(whole.buffer) / 1e6,
                "sent_mb": len(sent.buffer) / 1e6,
                "whole_ms": _ms(lambda whole=whole: pack(unpack(*whole), lambda size: reused[:size])),
                "sent_ms": _ms(
                    lambda sent=sent: unpack(reused[: len(sent.buffer)].copy_(sent.buffer).to("meta"), sent.layout)
                ),
            }
        )
    medians = {key: round(statistics.median(row[key] for row in rows), 1) for key in rows[0]}
    return medians | {"ratio": round(statistics.median(row["sent_ms"] / row["whole_ms"] for row in rows), 3)}


def crowded_image_mib() -> int:
    """Returns the peak memory of a run of mask_rcnn_r18_small at 96 pixels, with its worker and its evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        for split in ("train", "val"):
            _write_crowded_image(Path(folder), split)
        command = [TRAIN_NET, "--config", "mask_rcnn_r18_small", "--data", folder, "OUTPUT_DIR", f"{folder}/run"]
        small = ["INPUT", "{MIN_SIZE_TRAIN: [96], MIN_SIZE_TEST: 96}", "SOLVER", "{IMS_PER_BATCH: 1, MAX_ITER: 10}"]
        return peak_mib([*command, *small, "MODEL.DEVICE", "cpu"])


def _ms(work: Callable[..., object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def _write_crowded_image(root: Path, split: str) -> None:
    (root / split).mkdir()
    (root / "annotations").mkdir(exist_ok=True)
    Image.effect_noise((_SIDE, _SIDE), 30).convert("RGB").save(root / split / "crowd.jpg")
    objects = [
        {"id": number, "image_id": 1, "category_id": 1, "bbox": [x, y, 400, 400], "area": 80_000, "iscrowd": 0}
        | {"segmentation": [[x, y, x + 400, y, x + 200, y + 400]]}
        for number, (x, y) in enumerate(np.random.default_rng(0).integers(_SIDE - 400, size=(_OBJECTS, 2)).tolist(), 1)
    ]
    images = [{"id": 1, "file_name": "crowd.jpg", "width": _SIDE, "height": _SIDE}]
    document = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "thing"}]}
    (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="COCO, or a part of it")
    data = parser.parse_args().data
    memory = crowded_image_mib()  # first, since a child's peak starts from this process's size
    batch = batch_costs(data)
    write_record(REPOSITORY / "benchmarks" / "results" / "masks_cpu.json", {"batch": batch, "crowded_mib": memory})
    return int(batch["ratio"] >= 0.25 or memory * 2**20 >= 2e9)
