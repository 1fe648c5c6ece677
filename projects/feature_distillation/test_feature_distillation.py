import statistics
from pathlib import Path

import pytest
import torch

import framework as vr

SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [64, 64]}}], "TEST": []}
SMALL = ["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TRAIN", 64]
THIN = {"NAME": "timm", "ARGS": {"name": "test_resnet"}, "WEIGHTS": "", "FREEZE_AT": 0}
SOLVER = {"PRECISION": "fp32", "LR_SCHEDULER": "constant", "WARMUP_ITERS": 0, "MAX_ITER": 1}


def config(*overrides):
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    cfg.merge_from_list([*SMALL, "MODEL.BACKBONE", THIN, "SOLVER", SOLVER, *overrides])
    return cfg


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Another family than the student's, with other strides, width and normalisation."""
    folder = tmp_path_factory.mktemp("teacher")
    model = {"NAME": "faster_rcnn", "PIXEL_MEAN": [90, 100, 110], "PIXEL_STD": [20, 30, 40], "NECK.ARGS.channels": 64}
    few = {"proposals": [10, 10], "regions_per_image": 8}
    vr.train(config("MODEL", model, "MODEL.ARGS", few, "SOLVER.STEP", "train_step", "OUTPUT_DIR", str(folder)))
    return folder / "model_final.pth"


def test_the_loss_is_one_less_pearsons_correlation_at_each_shared_stride(teacher):
    student, pixels = vr.build_model(config(), ["a"]).train(), 255 * torch.rand(2, 3, 64, 128)
    step = vr.STEPS.get("distil_features")(torch.device("cpu"), [120.0] * 3, [60.0] * 3, teacher, weight=3.0)
    images = vr.ImageBatch((pixels - 120) / 60, [(64, 128)] * 2)
    losses = step(student, (images, [{"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([0])}] * 2))

    mean, std = torch.tensor([[90, 100, 110], [20, 30, 40]])[..., None, None]
    _, theirs = vr.Predictor(teacher, device="cpu").model.features(vr.ImageBatch((pixels - mean) / std, images.sizes))
    expected = 0
    for own, other in zip(student.features(images)[1][:4], theirs[1:], strict=True):  # the strides 8 to 64
        channels = (each.transpose(0, 1).flatten(1).tolist() for each in (step.adapter(own), other))
        expected += 1 - statistics.mean(map(statistics.correlation, *channels))
    assert losses["loss_features"].item() == pytest.approx(3 * expected, rel=1e-3)


def test_the_adapter_trains_and_resumes_and_the_teacher_is_not_saved(teacher, tmp_path):
    def train_until(steps, name):
        run = ("SOLVER.MAX_ITER", steps, "OUTPUT_DIR", str(tmp_path / name))
        vr.train(config("SOLVER.STEP.ARGS.teacher", str(teacher), *run))
        checkpoint = torch.load(max((tmp_path / name / "checkpoints").glob("*.pth")))
        return checkpoint["training"]["step_parameters"]["values"]

    first, resumed, undisturbed = train_until(1, "resumed"), train_until(2, "resumed"), train_until(2, "undisturbed")
    assert list(resumed) == ["step.adapter.weight"]
    assert not torch.equal(resumed["step.adapter.weight"], first["step.adapter.weight"])
    assert torch.equal(resumed["step.adapter.weight"], undisturbed["step.adapter.weight"])
