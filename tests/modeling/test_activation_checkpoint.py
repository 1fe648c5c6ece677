"""Blocks, activation checkpointing and torch.compile."""

import shutil
from collections import Counter

import pytest
import timm
import torch
import torchvision

from framework import UserError, build_model, train
from framework.modeling.blocks import find_blocks
from tests.runs import STACKED, assert_equals_one_process, config, final_weights, train_net


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (torchvision.models.resnet50, {"Bottleneck": 16}),
        (torchvision.models.vit_b_32, {"EncoderBlock": 12}),
        (lambda: timm.create_model("convnext_tiny"), {"ConvNeXtBlock": 18}),
        (lambda: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Linear(2, 2)), {"Linear": 2}),
    ],
)
def test_the_blocks_are_those_that_the_papers_count(make, expected):
    with torch.device("meta"):
        assert Counter(type(block).__name__ for block in find_blocks(make(), [])) == expected


def test_blocks_may_be_named_and_a_wrong_name_is_refused():
    model = build_model(config(STACKED))
    assert find_blocks(model, ["Linear"]) == [model.head]
    with pytest.raises(UserError, match="Did you mean Residual"):
        find_blocks(model, ["Residul"])


def test_recomputing_changes_no_bit_with_batchnorm_and_dropout():
    noisy = ("MODEL.ARGS", "{norm: true, dropout: 0.3}")
    train(config(STACKED, *noisy, "MODEL.ACTIVATION_CHECKPOINTING", True))
    train(config(STACKED, *noisy, "OUTPUT_DIR", "plain"))
    torch.testing.assert_close(final_weights(), final_weights("plain"), rtol=0, atol=0)


def test_recomputing_keeps_under_half_of_a_resnets_activations():
    def kept(recomputes):
        model = build_model(
            config("coco_r18", "MODEL.BACKBONE", {"NAME": "resnet50", "WEIGHTS": ""}, *recomputes), "ab"
        )
        weights, sizes = {weight.data_ptr() for weight in model.parameters()}, {}

        def note(tensor):
            sizes[tensor.data_ptr()] = tensor.nbytes * (tensor.data_ptr() not in weights)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model.cpu()(torch.zeros(2, 3, 64, 64), torch.tensor([0, 1]))
        return sum(sizes.values())

    assert kept(["MODEL.ACTIVATION_CHECKPOINTING", True]) < kept([]) / 2


@pytest.mark.parametrize("norm", [True, False])
def test_recomputing_under_the_compiler_counts_a_batch_once(norm):
    cfg = config(STACKED, "MODEL.ARGS.norm", norm, "MODEL.ACTIVATION_CHECKPOINTING", True)
    model, plain = build_model(cfg), build_model(config(STACKED, "MODEL.ARGS.norm", norm))
    model.backbone[1].conv.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    batch = torch.randn(4, 3, 8, 8), torch.tensor([0, 1, 2, 0])
    for each in (torch.compile(model, backend="aot_eager"), plain):
        each(*batch)["loss_cls"].backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model.backbone[0].weight.grad, plain.backbone[0].weight.grad)


def test_recomputing_a_model_without_blocks_is_refused(toy):
    with pytest.raises(UserError, match=r"MODEL\.BLOCKS"):
        train(toy("MODEL.ACTIVATION_CHECKPOINTING", True))


@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_model_learns_the_same_on_two_processes(tmp_path):
    even = ("SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 5)
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "compiled")}
    train_net("--config", STACKED, "--num-procs", 2, "MODEL.COMPILE", "true", *even, env=cache)
    assert list((tmp_path / "compiled").rglob("*.so"))
    assert_equals_one_process(config(STACKED, *even, "OUTPUT_DIR", "one"))
