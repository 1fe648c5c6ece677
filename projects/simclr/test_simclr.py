import math
from pathlib import Path

import pytest
import torch
from PIL import Image

import framework as vr


def config(name, *overrides):
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name(name))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, *overrides])
    return cfg


def test_the_loss_is_the_papers_nt_xent():
    model, views = vr.build_model(config("config.yaml"), []), (torch.randn(3, 3, 32, 32), torch.randn(3, 3, 32, 32))
    rows = model.projection(model.backbone(torch.cat(views)).mean((2, 3)))
    odds = [[math.exp(torch.cosine_similarity(a, b, 0).item() / 0.2) for b in rows] for a in rows]
    expected = [-math.log(odds[i][(i + 3) % 6] / (sum(odds[i]) - odds[i][i])) for i in range(6)]
    assert model(views)["loss_contrastive"].item() == pytest.approx(sum(expected) / 6, abs=1e-4)


def test_an_image_is_not_its_own_neighbour():
    vr.build_model(config("config.yaml"), [])  # imports the plugin
    angles, knn = torch.tensor([0.0, 0.1, 1.0, 1.1]), vr.EVALUATORS.get("knn")(k=1)
    knn.process(torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0, 0, 1]))
    assert knn.compute() == {"knn_top1": 50}


def test_it_refuses_to_accumulate(tmp_path):
    with pytest.raises(vr.UserError, match="cannot accumulate"):
        vr.train(config("config.yaml", "SOLVER.MICRO_BATCH", 8, "OUTPUT_DIR", str(tmp_path)))


def test_it_trains_on_a_folder_without_labels_and_the_probe_keeps_its_backbone(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(8):
        Image.effect_noise((40, 30), 10 * number + 10).save(tmp_path / "images" / f"{number}.png")
    data = {"ROOT": str(tmp_path / "images"), "TRAIN": ["unlabelled"], "TEST": []}
    brief = ("SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 4)
    vr.train(config("config.yaml", "DATASETS", data, *brief, "OUTPUT_DIR", str(tmp_path / "a")))
    probe = (
        "DATASETS",
        {"TRAIN": ["shapes"], "TEST": []},
        "MODEL.BACKBONE.WEIGHTS",
        str(tmp_path / "a/model_final.pth"),
    )
    vr.train(config("probe.yaml", *probe, *brief, "OUTPUT_DIR", str(tmp_path / "b")))
    first, second = (torch.load(tmp_path / run / "model_final.pth")["model"] for run in "ab")
    assert [name for name in second if not torch.equal(second[name], first.get(name, torch.empty(0)))] == [
        "head.weight",
        "head.bias",
    ]
