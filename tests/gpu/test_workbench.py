"""predict, export, check-model and profile on a GPU."""

import onnxruntime
import pytest
import torch
from torch.backends import cudnn

from framework import MODELS, Predictor, train
from framework.cli import main
from framework.resolve import resolve_config
from framework.workbench.check_model.checks import check_model
from tests.detection.models.test_detectors import options
from tests.gpus import ON_GPU
from tests.runs import TOY

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("quick_pooling")]

WEIGHTS = "output/toy/model_final.pth"


def images():
    return torch.randint(256, (3, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def scores(predictions):
    return torch.tensor([[each["score"] for each in of_image] for of_image in predictions])


def test_a_classifier_from_a_gpu_predicts_the_same_there_on_the_cpu_and_exported(toy):
    train(toy(*ON_GPU))
    on_gpu = Predictor(WEIGHTS)
    assert next(on_gpu.model.parameters()).is_cuda
    expected = scores(Predictor(WEIGHTS, device="cpu")(images()))
    torch.testing.assert_close(scores(on_gpu(images())), expected, atol=5e-3, rtol=0)

    assert main(["export", "--weights", WEIGHTS, "--output", "toy.onnx"]) == 0
    session = onnxruntime.InferenceSession("toy.onnx", providers=["CPUExecutionProvider"])
    logits, *_ = session.run(None, {session.get_inputs()[0].name: images().float().numpy()})
    torch.testing.assert_close(torch.from_numpy(logits).softmax(1).sort(descending=True).values, expected)


def test_a_detector_from_a_gpu_predicts_masks_there_and_exports(blocks):
    train(blocks(*options("mask_rcnn"), *ON_GPU))
    weights = "output/blocks/model_final.pth"
    on_gpu, on_cpu = (Predictor(weights, device=device)("blocks/val/0.png") for device in ("cuda", "cpu"))
    assert on_gpu[0]["score"] == pytest.approx(on_cpu[0]["score"], abs=5e-3)
    assert on_gpu[0]["mask"]["size"] == on_cpu[0]["mask"]["size"]
    assert main(["export", "--weights", weights, "--output", "masks.onnx"]) == 0


def test_a_predictor_leaves_the_callers_device_as_it_was(toy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    train(toy("SOLVER.MAX_ITER", 1))
    before, during = torch.cuda.current_device(), []
    predictor = Predictor(WEIGHTS, device=f"cuda:{1 - before}")
    predictor.model.register_forward_pre_hook(lambda *_: during.append(torch.cuda.current_device()))
    predictor(images())
    assert (during, torch.cuda.current_device()) == ([1 - before], before)


def test_check_model_does_not_take_tf32s_rounding_for_a_fault(toy):
    @MODELS.register("rounds_as_tf32")
    class RoundsAsTf32(MODELS.entries()["toy_net"].target):
        """With TF32, the kernels for another batch size move a ResNet-18's logits by up to 4e-3."""

        def forward(self, images, targets=None):
            outputs = super().forward(images, targets)
            is_moved = not self.training and len(images) == 1 and cudnn.conv.fp32_precision == "tf32"
            return outputs + 4e-3 if is_moved else outputs

    assert check_model(resolve_config(toy(*ON_GPU, "MODEL.NAME", "rounds_as_tf32"))) == []


def test_profile_runs(capsys):
    assert main(["profile", "--config", str(TOY), "--seconds", "0.05", *map(str, ON_GPU)]) == 0
    assert "bottleneck" in capsys.readouterr().out
