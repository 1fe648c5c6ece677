import pytest
import torch
from torchvision.ops import MultiScaleRoIAlign, poolers, roi_align

from framework import build_model
from framework.detection.models.parts.poolers import RoiAlign
from tests.runs import config

SIZE = (192, 320)
AWKWARD = [[5, 5, 5, 5], [0, 0, 320, 192], [-41, -31, 20, 10], [300, 180, 401, 263], [319, 191, 320, 192]]


def maps_and_regions(strides, counts):
    torch.manual_seed(0)
    shapes = [(len(counts), 5, SIZE[0] // stride, SIZE[1] // stride) for stride in strides]
    corners = [torch.rand(count, 2) * 150 for count in counts]
    regions = [
        torch.cat([each, each + 600 ** torch.rand(len(each), 1) * torch.tensor([1, 0.7])], 1) for each in corners
    ]
    return [torch.randn(shape, requires_grad=True) for shape in shapes], regions


def pooled_by(pool, maps, regions):
    images = torch.repeat_interleave(torch.tensor([len(each) for each in regions]))
    return pool(maps, torch.cat(regions), images)


def with_kernel(*arguments):
    pool = RoiAlign(*arguments)
    pool.uses_cpu_roi_align = True
    return pool


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (16,)])
@pytest.mark.parametrize(("side", "aligned", "samples"), [(7, False, 2), (14, False, 0), (7, True, 0), (14, True, 1)])
def test_values_and_gradients_are_torchvisions(strides, side, aligned, samples):
    maps, regions = maps_and_regions(strides, (60, 0, 40))
    regions[2] = torch.cat([regions[2], torch.tensor(AWKWARD)])
    levels = poolers.LevelMapper(strides[0].bit_length() - 1, strides[-1].bit_length() - 1)(regions)
    assert len(levels.unique()) == len(strides)
    from_each = [roi_align(each, regions, side, 1 / s, samples, aligned) for each, s in zip(maps, strides, strict=True)]
    theirs = torch.stack(from_each)[levels, torch.arange(len(levels))]
    upstream = torch.randn_like(theirs)
    expected = torch.autograd.grad(theirs, maps, upstream)

    for make in (RoiAlign, with_kernel):
        ours = pooled_by(make(strides, side, aligned, samples), maps, regions)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(torch.autograd.grad(ours, maps, upstream), expected, atol=2e-4, rtol=1e-4)


def test_the_default_is_torchvisions_pooler():
    maps, regions = maps_and_regions((4, 8, 16, 32), (30, 20))
    theirs = MultiScaleRoIAlign(list("0123"), 7, 2)(dict(zip("0123", maps, strict=True)), regions, [SIZE] * 2)
    assert torch.equal(pooled_by(RoiAlign((4, 8, 16, 32), 7), maps, regions), theirs)


@pytest.mark.parametrize("make", [RoiAlign, with_kernel])
def test_with_no_regions_every_map_still_gets_a_gradient(make):
    maps, regions = maps_and_regions((4, 8), (0, 0))
    pooled = pooled_by(make((4, 8), 7), maps, regions)
    assert pooled.shape == (0, 5, 7, 7)
    assert not any(gradient.any() for gradient in torch.autograd.grad(pooled.sum(), maps))


@pytest.mark.parametrize(("kernels", "is_used"), [("true", True), ("[roi_align]", True), ("[winograd]", False)])
def test_a_built_model_trains_with_it_if_the_key_says_so(kernels, is_used):
    settings = ("MODEL.BACKBONE.WEIGHTS", "", "MODEL.DEVICE", "cpu", "MODEL.CPU_KERNELS", kernels)
    pool = build_model(config("faster_rcnn_r18_small", *settings), ["a"]).roi_heads.box.pool
    with torch.profiler.profile() as profile:
        pooled_by(pool, *maps_and_regions((4, 8, 16, 32), (3,)))
    assert any("embedding_bag" in event.name for event in profile.events()) == is_used
