import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import framework as vr
from framework.modeling.cpu_kernels.winograd import use_winograd


@pytest.fixture(autouse=True)
def avx2(monkeypatch):
    """The same layers are chosen on every CPU that runs these tests."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def pair(channels=64, out=72, **options):
    """A layer that may use the method, and PyTorch's own in float64."""
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, out, **{"kernel_size": 3, "padding": 1} | options).to(memory_format=torch.channels_last)
    exact = copy.deepcopy(layer).double()
    use_winograd(layer)
    return layer, exact


def trained_once(layer, maps, of_maps=True):
    maps = maps.to(layer.weight.dtype, copy=True).requires_grad_(of_maps)
    result = layer(maps)
    result.mul_(2).backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result))
    return [result.detach(), maps.grad, *(each.grad for each in layer.parameters())]


def assert_near(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert (ours - theirs).abs().max() < 1e-4 * theirs.std()


def convolves_directly(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return torch.ops.aten.convolution in counter.get_flop_counts()["Global"]


@pytest.mark.parametrize(
    "shape",
    [(4, 10, 14), (4, 11, 13), (3, 28, 28), (2, 29, 30), (1, 83, 101), (90, 7, 7), (130, 2, 2), (1, 6, 1400)],
    ids=str,
)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_values_and_gradients_are_those_of_the_direct_convolution(shape, layout):
    layer, exact = pair()
    maps = torch.randn(shape[0], 64, *shape[1:]).relu().contiguous(memory_format=layout)
    assert convolves_directly(lambda: layer(maps)) == (shape == (4, 11, 13))  # whose tiles would be a sixth padding
    found = trained_once(layer, maps)
    assert_near(found, trained_once(exact, maps))
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    assert layer.weight.grad.stride() == layer.weight.stride()


@pytest.mark.parametrize("frozen", ["maps", "weight", "bias"])
def test_what_is_frozen_gets_no_gradient(frozen):
    layers, maps = pair(), torch.randn(3, 64, 28, 28)
    for layer in layers * (frozen != "maps"):
        layer.get_parameter(frozen).requires_grad_(False)
    assert_near(*(trained_once(layer, maps, frozen != "maps") for layer in layers))


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"dilation": 2}, {"padding": 0}, {"groups": 2}, {"padding_mode": "reflect"}, {"kernel_size": 5}],
    ids=str,
)
def test_other_convolutions_are_left_alone(options):
    layer, exact = pair(**options)
    maps = torch.randn(3, 64, 28, 28)
    assert_near(trained_once(layer, maps), trained_once(exact, maps))


def test_a_penalty_on_a_gradient_has_its_own_gradient():
    maps, found = torch.randn(3, 64, 28, 28), []
    for layer in pair(bias=False):
        given = maps.to(layer.weight.dtype, copy=True).requires_grad_()
        (slope,) = torch.autograd.grad(layer(given).square().sum(), given, create_graph=True)
        slope.square().sum().backward()
        found.append([given.grad, layer.weight.grad])
    assert_near(*found)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_the_layer_still_works_with_the_rest_of_pytorch():
    (layer, exact), maps, file = pair(), torch.randn(3, 64, 28, 28), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    forms = [
        torch.load(file, weights_only=False),
        copy.deepcopy(layer),
        torch.jit.script(layer),
        torch.jit.trace(layer, maps),
        torch.compile(layer, backend="eager", fullgraph=True),
        lambda given: torch.func.vmap(layer)(given[None])[0],
    ]
    assert_near([form(maps) for form in forms], [exact(maps.double())] * len(forms))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(maps).dtype == torch.bfloat16


@pytest.mark.parametrize("key", [None, "MODEL.CPU_KERNELS", "MODEL.CHANNELS_LAST"])
def test_a_built_model_trains_with_it_unless_a_key_is_off_and_predicts_without(key):
    cfg = vr.get_cfg()
    cfg.merge_from_file("coco_r18")
    cfg.merge_from_list(["MODEL.BACKBONE.WEIGHTS", "", "MODEL.DEVICE", "cpu", *([key, False] if key else [])])
    layer, maps = vr.build_model(cfg, ["a", "b"]).backbone.layer1[0].conv1, torch.randn(3, 64, 28, 28)
    assert convolves_directly(lambda: layer(maps)) == bool(key)
    with torch.no_grad():
        assert convolves_directly(lambda: layer.eval()(maps))


@pytest.mark.parametrize(("channels", "is_direct"), [(64, True), (128, False)])
def test_with_avx512_it_takes_twice_the_channels(monkeypatch, channels, is_direct):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    layer = nn.Conv2d(channels, channels, 3, padding=1).to(memory_format=torch.channels_last)
    use_winograd(layer)
    assert convolves_directly(lambda: layer(torch.randn(3, channels, 28, 28))) == is_direct


@pytest.mark.parametrize("change", [{"stride": (2, 2)}, {"padding": (0, 0)}, {"dilation": (2, 2), "padding": (2, 2)}])
def test_a_later_change_to_the_layer_counts(change):
    layers, maps = pair(), torch.randn(4, 64, 24, 24)
    for layer in layers:
        vars(layer).update(change)
    torch.testing.assert_close(*(layer(maps.to(layer.weight.dtype)).float() for layer in layers), atol=1e-4, rtol=0)
