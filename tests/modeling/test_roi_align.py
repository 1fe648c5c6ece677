import pytest
import torch
from torch import nn

from framework import build_model
from framework.modeling.cpu_kernels.roi_align import roi_align_by_embedding_bag
from framework.modeling.detectors.roi_stage import Branch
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


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (16,)])
@pytest.mark.parametrize("side", [7, 14])
def test_values_and_gradients_are_torchvisions(strides, side):
    maps, regions = maps_and_regions(strides, (60, 0, 40))
    regions[2] = torch.cat([regions[2], torch.tensor(AWKWARD)])
    pool = Branch(nn.Identity(), side, strides).pool
    assert len(pool.map_levels(regions).unique()) == len(strides)

    ours = roi_align_by_embedding_bag(pool, maps, regions)
    theirs = pool({str(level): each for level, each in enumerate(maps)}, regions, [SIZE] * 3)

    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(each, maps, upstream) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


def test_with_no_regions_every_map_still_gets_a_gradient():
    maps, regions = maps_and_regions((4, 8), (0, 0))
    pooled = roi_align_by_embedding_bag(Branch(nn.Identity(), 7, (4, 8)).pool, maps, regions)
    assert pooled.shape == (0, 5, 7, 7)
    assert not any(gradient.any() for gradient in torch.autograd.grad(pooled.sum(), maps))


def test_a_region_that_is_not_finite_shows_in_its_own_row_alone():
    maps, regions = maps_and_regions((4, 8), (3,))
    regions[0][1] = torch.nan
    pooled = roi_align_by_embedding_bag(Branch(nn.Identity(), 7, (4, 8)).pool, maps, regions)
    assert pooled.isfinite().flatten(1).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("kernels", "is_used"), [("true", True), ("[roi_align]", True), ("[winograd]", False)])
def test_a_built_model_trains_with_it_if_the_key_says_so(kernels, is_used):
    settings = ("MODEL.BACKBONE.WEIGHTS", "", "MODEL.DEVICE", "cpu", "MODEL.CPU_KERNELS", kernels)
    branch = build_model(config("faster_rcnn_r18_small", *settings), ["a"]).roi_heads.box
    branch.head, calls = nn.Identity(), []
    branch.pool.register_forward_hook(lambda *_: calls.append("torchvision"))
    maps, regions = maps_and_regions((4, 8, 16, 32), (3,))
    branch({str(level): each for level, each in enumerate(maps)}, regions, [SIZE])
    assert calls == ([] if is_used else ["torchvision"])
