import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import framework as vr


def config(name, *overrides):
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name(name))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, *overrides])
    return cfg


class Small(nn.Sequential):
    out_channels = 16

    def __init__(self):
        super().__init__(nn.Conv2d(3, 16, 1), nn.ReLU())


def small_model(**arguments):
    vr.BACKBONES.register("small")(Small)
    torch.manual_seed(0)
    return vr.build_model(config("config.yaml", "MODEL.BACKBONE", "small", "MODEL.ARGS", arguments), [])


@pytest.mark.parametrize("mining", ["all", "hard"])
def test_the_loss_is_pytorchs_over_the_mined_triplets(mining):
    model, images, labels = small_model(mining=mining), torch.randn(7, 3, 1, 1), [0, 0, 0, 1, 1, 1, 2]
    rows = model.eval()(images)
    losses = {
        (a, p, n): nn.functional.triplet_margin_loss(rows[a], rows[p], rows[n], margin=0.2).item()
        for a, p, n in itertools.permutations(range(7), 3)
        if labels[a] == labels[p] != labels[n]
    }
    hardest = [max(loss for triplet, loss in losses.items() if triplet[0] == anchor) for anchor in range(6)]
    expected = np.mean(hardest if mining == "hard" else list(filter(None, losses.values())))
    assert 0 in losses.values()
    assert model.train()(images, torch.tensor(labels))["loss_triplet"].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("mining", ["all", "hard"])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 0, 0, 0], [0, 1, 2, 3]])
def test_equal_images_and_batches_without_triplets_have_finite_gradients(mining, labels):
    model = small_model(mining=mining)
    model(torch.ones(4, 3, 1, 1), torch.tensor(labels))["loss_triplet"].backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_the_scores_are_those_of_a_ranking_that_was_worked_out_on_paper():
    small_model()  # imports the plugin
    angles, scores = torch.tensor([0.0, 0.1, 0.25, 0.45, 0.9, 3.0]), vr.EVALUATORS.get("retrieval")()
    scores.process(torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0, 1, 0, 1, 2]))
    # The first five find: right then wrong, right then wrong, wrong, wrong then right, and wrong. The last is alone.
    assert scores.compute() == pytest.approx({"map_at_r": 100 * (1 / 2 + 1 / 2 + 1 / 4) / 5, "recall_at_1": 40})


def test_it_refuses_to_accumulate(tmp_path):
    with pytest.raises(vr.UserError, match="cannot be cut"):
        vr.train(config("config.yaml", "SOLVER.MICRO_BATCH", 8, "OUTPUT_DIR", str(tmp_path)))


def write_colours(root):
    """A class is a balance of red and green. Blue varies far more, and tells nothing."""
    random = np.random.default_rng(0)
    for label, (split, count) in itertools.product(range(16), {"train": 8, "val": 4}.items()):
        (folder := root / split / f"{label:02}").mkdir(parents=True)
        for number in range(count):
            angle = label * 7 % 16 * np.pi / 8
            colour = [128 + 30 * np.cos(angle), 128 + 30 * np.sin(angle), random.uniform(10, 245)]
            Image.fromarray(random.normal(colour, 2, (8, 8, 3)).astype(np.uint8)).save(folder / f"{number}.png")


def test_it_learns_to_retrieve_classes_that_it_never_saw_and_resumes_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONRIG_CACHE", str(tmp_path / "cache"))
    write_colours(tmp_path / "colours")
    vr.BACKBONES.register("small")(Small)
    shown, stops = set(), []

    @vr.HOOKS.register("watch", affects_training=False)
    class Watch(vr.Hook):
        def before_train_iter(self, runner):
            labels = runner.batch[1]
            assert labels.bincount().tolist() == [4] * 8
            shown.update(labels.tolist())
            if stops and runner.iter == stops[0]:
                raise ZeroDivisionError(stops.pop())

    def train(folder, *overrides):
        data = ("DATASETS.ROOT", str(tmp_path / "colours"), "INPUT", {"SIZE": 8, "TRAIN_TRANSFORMS": ["flip"]})
        solver = {"MAX_ITER": 40, "WARMUP_ITERS": 0, "BASE_LR": 0.03, "CHECKPOINT_PERIOD": 15, "PRECISION": "fp32"}
        own = ("MODEL.BACKBONE", "small", "HOOKS", "watch", "OUTPUT_DIR", str(tmp_path / folder))
        return vr.train(config("folders.yaml", *data, "SOLVER", solver, *own, *overrides))

    untrained, trained = train("untrained", "SOLVER", {"BASE_LR": 0, "MAX_ITER": 1}), train("calm")
    assert shown == set(range(8))
    assert trained["map_at_r"] > untrained["map_at_r"] + 30

    stops.append(33)
    with pytest.raises(ZeroDivisionError):
        train("stopped")
    assert train("stopped") == trained
    calm, stopped = (torch.load(tmp_path / run / "model_final.pth")["model"] for run in ("calm", "stopped"))
    torch.testing.assert_close(stopped, calm, rtol=0, atol=0)
