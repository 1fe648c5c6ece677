from pathlib import Path

import pytest
import torch

import framework as vr

SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [28, 28]}}], "TEST": []}


def trained(folder, *overrides):
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    cfg.merge_from_list(["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", str(folder), *overrides])
    vr.train(cfg)
    return folder / "model_final.pth"


@pytest.fixture
def teacher(tmp_path):
    solver = {"STEP": "train_step", "MAX_ITER": 4, "PRECISION": "fp32"}  # its Predictor is the tests' reference
    return trained(tmp_path / "teacher", "MODEL.NAME", "mnist_cnn", "SOLVER", solver)


def test_the_losses_are_hintons_in_the_teachers_own_normalisation_and_order(teacher):
    predictor, pixels = vr.Predictor(teacher, device="cpu"), torch.randint(256, (5, 1, 28, 28), dtype=torch.uint8)
    classes, logits, labels = predictor.classes[::-1], torch.randn(5, 4), torch.tensor([0, 1, 2, 3, 0])
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    vr.build_model(cfg, classes)  # imports the plugins
    step = vr.STEPS.entries()["distil"].target(classes, torch.device("cpu"), [100.0], [50.0], teacher, 2.0, 0.25)
    losses = step(lambda images: logits, ((pixels - 100.0) / 50, labels))

    scores = [{each["label"]: each["score"] for each in found} for found in predictor(list(pixels))]
    soft = torch.tensor([[each[name] ** (1 / 2) for name in classes] for each in scores])
    soft /= soft.sum(1, keepdim=True)
    divergence = (soft * (soft.log() - (logits / 2).log_softmax(1))).sum() / 5
    assert losses["loss_teacher"].item() == pytest.approx(0.25 * 4 * divergence.item(), abs=1e-5)
    assert losses["loss_cls"].item() == pytest.approx(-0.75 * logits.log_softmax(1)[range(5), labels].mean().item())


def test_the_student_trains_and_its_file_holds_no_teacher(teacher, tmp_path):
    student = trained(tmp_path / "student", "SOLVER.STEP.ARGS.teacher", str(teacher), "SOLVER.MAX_ITER", 3)
    assert {name.partition(".")[0] for name in torch.load(student)["model"]} == {"layers"}
    assert "loss_teacher" in (student.parent / "metrics.jsonl").read_text()
