import subprocess
import sys
from pathlib import Path

import pytest
import torch

import framework as vr

CONFIG = Path(__file__).with_name("config.yaml")
SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [28, 28]}}], "TEST": []}
SMALL = ["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu"]
SOLVER = ["SOLVER", {"MAX_ITER": 10, "IMS_PER_BATCH": 9, "LR_SCHEDULER": "constant", "BASE_LR": 0.01}]


def plain_loop(rho):
    """SAM as its paper gives it, on the same batches from the same weights."""
    cfg = vr.get_cfg()
    cfg.merge_from_file(CONFIG)
    cfg.merge_from_list([*SMALL, *SOLVER])
    model = vr.build_model(cfg)
    weights, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for images, labels in vr.Prefetcher(vr.make_data_loader(cfg), "cpu"):
        gradients = torch.autograd.grad(model(images, labels)["loss_cls"], weights)
        norm = sum(each.square().sum() for each in gradients).sqrt()
        moved = {name: w + rho * g / norm for (name, w), g in zip(model.named_parameters(), gradients, strict=True)}
        optimizer.zero_grad()
        torch.func.functional_call(model, moved, (images, labels))["loss_cls"].backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "micro_batch"), [(1, 0), (1, 2), (2, 2)])
def test_it_equals_a_plain_loops_sam(tmp_path, processes, micro_batch):
    words = [*SMALL, *SOLVER, "SOLVER.MICRO_BATCH", micro_batch, "OUTPUT_DIR", tmp_path, "--num-procs", processes]
    subprocess.run([sys.executable, "-m", "framework", "train", "--config", CONFIG, *map(str, words)], check=True)
    ours = torch.load(tmp_path / "model_final.pth")["model"]
    with_sam, without = (max((ours[name] - w).abs().max() for name, w in plain_loop(rho).items()) for rho in (0.05, 0))
    print(f"The largest difference is {with_sam:.2g}, and {without:.2g} from plain SGD.")
    assert with_sam < 1e-5 < 1e-4 < without
