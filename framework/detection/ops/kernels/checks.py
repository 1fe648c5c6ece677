"""Compares each kernel with the code that it replaces, on a run's own device. A check raises if they differ.

The inputs have their own generator, so that a run's random numbers do not depend on when it started or resumed.
"""

import torch
from torch import Tensor
from torch.testing import assert_close

from ..mask_targets import mask_targets_by_host, mask_targets_by_kernels
from ..nms import nms_by_kernel, nms_by_torchvision
from ..roi_align import (
    kernel_backward_operator,
    kernel_operator,
    roi_align_backward_by_torchvision,
    roi_align_by_torchvision,
)

_SIZE = 32  # of the images, in pixels


def check_nms(device: torch.device) -> None:
    generator, count = torch.Generator().manual_seed(0), 200
    # Whole numbers stay exact when the groups are moved apart for torchvision's.
    boxes = _boxes(2 * count, generator).round().view(2, count, 4) + 8
    scores = torch.randperm(2 * count, generator=generator, device="cpu").float().view(2, count)
    rows = torch.arange(count, device="cpu").expand(2, -1)
    inputs = [each.to(device) for each in (boxes, scores, rows % 2, rows % 7 > 0)]
    arguments = inputs[0], inputs[1], inputs[2], inputs[3], 0.5, count
    assert_close(nms_by_kernel(*arguments, 2).cpu(), nms_by_torchvision(*arguments).cpu())


def check_roi_align(device: torch.device) -> None:
    generator, strides, channels, side = torch.Generator().manual_seed(0), [2, 4], 8, 7
    shapes = [(2, channels, _SIZE // stride, _SIZE // stride) for stride in strides]
    gradient, *maps = (
        torch.randn(shape, generator=generator, device="cpu").to(device)
        for shape in [(8, channels, side, side), *shapes]
    )
    rows = torch.arange(8, device=device)
    regions = strides, _boxes(8, generator).to(device), rows // 4, rows % 2
    sizes = [size for shape in shapes for size in shape]
    for options in ((2, False), (0, True)):
        ours = [kernel_operator(maps, *regions, side, *options, "kernel")]
        gradients = kernel_backward_operator(gradient, sizes, *regions, *options, "kernel")
        ours += [each.permute(0, 3, 1, 2) for each in gradients]
        theirs = [roi_align_by_torchvision(maps, *regions, side, *options)]
        theirs += roi_align_backward_by_torchvision(gradient, shapes, *regions, *options)
        assert_close([each.cpu() for each in ours], [each.cpu() for each in theirs], atol=1e-4, rtol=1e-4)


def check_mask_targets(device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    masks = (torch.rand(2, _SIZE, _SIZE, generator=generator, device="cpu") < 0.5).to(device, torch.uint8)
    points = torch.rand(2, 7, 3, generator=generator, device="cpu") * _SIZE
    points[:, :4, 2], points[:, 4:, 2] = 1, 2
    polygons, rows = points.to(device), torch.arange(8, device=device)
    # The second image has no polygons, so it is sampled.
    arguments = _boxes(8, generator).to(device), rows // 4, rows % 3 - 1, [masks, masks], [polygons, polygons[:0]], 28
    expected = mask_targets_by_host(*arguments).cpu()
    assert_close(mask_targets_by_kernels(*arguments).cpu(), expected, atol=1e-4, rtol=0)
    packed = [masks[:1] + 2 * masks[1:]] * 2
    found = mask_targets_by_kernels(*arguments[:3], packed, *arguments[4:], is_packed=True)
    assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


def _boxes(count: int, generator: torch.Generator) -> Tensor:
    """Returns boxes on the host, some of which reach beyond the image."""
    corners, sides = torch.rand(2, count, 2, generator=generator, device="cpu") * _SIZE * 0.75
    return torch.cat([corners, corners + sides + 1], 1) - 4


CHECKS = {"nms": check_nms, "roi_align": check_roi_align, "mask_targets": check_mask_targets}
