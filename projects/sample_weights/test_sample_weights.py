import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn import functional

import framework as vr

COUNTS = {"common": 12, "middling": 6, "rare": 2}


@pytest.fixture
def cfg(tmp_path):
    pixels = torch.randint(256, (2, 20, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    names = [name for name, count in COUNTS.items() for _ in range(count)]
    for split, images in zip(("train", "val"), pixels, strict=True):
        for number, name in enumerate(names):
            (folder := tmp_path / "data" / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number].numpy()).save(folder / f"{number}.png")
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    model = {"DEVICE": "cpu", "CPU_KERNELS": False, "BACKBONE": {"WEIGHTS": "", "FROZEN_BN": True}}
    solver = {"MAX_ITER": 4, "IMS_PER_BATCH": 7, "OPTIMIZER": "sgd", "BASE_LR": 1e-4, "PRECISION": "fp32"}
    solver |= {"LR_SCHEDULER": "constant", "WARMUP_ITERS": 0, "BACKBONE_MULTIPLIER": 1, "WEIGHT_DECAY": 0}
    run = ["DATASETS.ROOT", str(tmp_path / "data"), "OUTPUT_DIR", str(tmp_path / "run"), "LOG_INTERVAL", 1]
    cfg.merge_from_list(["MODEL", model, "SOLVER", solver, "INPUT.SIZE", 32, "DATALOADER.NUM_WORKERS", 0, *run])
    return cfg


@pytest.mark.parametrize("micro_batch", [0, 3])
def test_it_equals_a_plain_loops_weighted_loss(cfg, micro_batch):
    cfg.SOLVER.MICRO_BATCH = micro_batch
    model, expected = vr.build_model(cfg), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    class_weights = torch.tensor([20 / (3 * count) for count in COUNTS.values()])
    for images, targets in vr.Prefetcher(vr.make_data_loader(cfg), "cpu"):
        loss = functional.cross_entropy(model(images), targets["label"], class_weights, reduction="sum") / len(images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    assert "mean_class_top1" in vr.train(cfg)
    lines = map(json.loads, Path(cfg.OUTPUT_DIR, "metrics.jsonl").read_text().splitlines())
    found = [line["total_loss"] for line in lines]
    print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.2g}.")
    assert found == pytest.approx(expected, abs=1e-5)
    weights = torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"))["model"]
    torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)
