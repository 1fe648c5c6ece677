"""The Triton kernels, by Triton's interpreter, against torchvision and pycocotools."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from torchvision import ops

from framework.detection.ops.mask_targets import mask_targets_by_host, mask_targets_by_kernels
from framework.detection.ops.nms import nms_by_kernel, nms_by_torchvision
from framework.detection.ops.roi_align import kernel_operator
from tests import simulated_cuda

pytestmark = pytest.mark.skipif(bool(simulated_cuda.misfit()), reason="patches the Triton of one release of torch")

EMPTY = [[0, 0, 0, 0], [5, 5, 5, 5], [3, 2, 3, 20], [9, 9, 4, 4]]
OUTLYING = [[-41, -31, -20, -10], [-9, -7, 6, 5], [35, 20, 61, 43], [39, 23, 40, 24], [500, 500, 520, 530]]
HUGE = [[-60, -50, 110, 90], [0, 0, 40, 24]]


@pytest.fixture
def interpreting():
    from tests.simulated_cuda.triton_interpreter import interpreting

    return interpreting


def random_boxes(count, more=()):
    """Returns boxes around an image of 40 by 24 pixels, with the awkward ones among them."""
    corners = torch.rand(count, 2) * torch.tensor([40, 24]) - 4
    boxes = torch.cat([corners, corners + 30 ** torch.rand(count, 2)], 1)
    boxes = torch.cat([boxes, torch.tensor([*EMPTY, *OUTLYING, *HUGE, *more])])
    return boxes[torch.randperm(len(boxes))]


@pytest.mark.parametrize("seed", range(8))
def test_nms_keeps_torchvisions_boxes_in_its_order(interpreting, seed):
    torch.manual_seed(seed)
    count, num_groups, threshold = (0, 53, 117, 250)[seed % 4], 1 + seed % 3, (0.5, 0.7, 0.1)[seed % 3]
    boxes = torch.stack([random_boxes(count, [[-1e9, -1e9, 1e9, 1e9]] * 2) for _ in range(3)])
    boxes = boxes.round() if seed % 2 else boxes  # then some are the same, and some IoUs are the threshold
    scores, groups = torch.rand(boxes.shape[:2]), torch.randint(num_groups, boxes.shape[:2])
    is_real, limit = torch.rand(scores.shape) < torch.tensor([[1.0], [0.7], [0.0]]), (300, 20)[seed > 5]
    threshold = float(torch.tensor(threshold))  # as on a GPU, where torchvision's has it in fp32

    with interpreting():
        kept = nms_by_kernel(boxes, scores, groups, is_real, threshold, limit, num_groups)
    for image, own in enumerate(kept.tolist()):
        rows = [torch.where(is_real[image] & (groups[image] == group))[0] for group in range(num_groups)]
        best = torch.cat([each[ops.nms(boxes[image, each], scores[image, each], threshold)] for each in rows])
        best = best[scores[image, best].argsort(descending=True)].tolist()
        assert own == (best + [-1] * limit)[:limit]


@pytest.mark.parametrize("count", [0, 70])
def test_a_box_that_is_suppressed_suppresses_no_other(interpreting, count):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(count)[None, :, None] * torch.tensor([2, 0, 2, 0])
    arguments = boxes, -boxes[..., 0], torch.zeros(1, count, dtype=torch.int64), None, 0.5, 40
    expected = [(list(range(0, count, 2)) + [-1] * 40)[:40]]
    with interpreting():
        assert nms_by_kernel(*arguments, 1).tolist() == nms_by_torchvision(*arguments).tolist() == expected


@pytest.mark.parametrize(
    ("side", "samples", "aligned", "channels", "dtype", "large_blocks"),
    [
        (7, 2, False, 5, torch.float32, True),
        (7, 0, True, 3, torch.float32, True),
        (14, 0, False, 1, torch.float32, True),
        (5, 1, True, 4, torch.float16, True),
        (1, 1, True, 260, torch.float32, False),
    ],
)
def test_roi_aligns_values_and_gradients_are_torchvisions(
    interpreting, side, samples, aligned, channels, dtype, large_blocks
):
    torch.manual_seed(side + samples)
    strides, boxes = [4, 8], random_boxes(9, [[-1e6, -1e6, 1e6, 1e6]] if samples else [])
    maps = [torch.randn(2, channels, 24 // each, 40 // each).to(dtype).requires_grad_() for each in strides]
    images, levels = torch.randint(2, (2, len(boxes)))
    rois = torch.cat([images[:, None], boxes], 1)
    from_each = [
        ops.roi_align(each.float(), rois, side, 1 / stride, samples, aligned)
        for each, stride in zip(maps, strides, strict=True)
    ]
    theirs = torch.stack(from_each)[levels, torch.arange(len(boxes))].to(dtype)
    upstream, tolerance = torch.randn_like(theirs), 1e-5 if dtype == torch.float32 else 2e-3

    with interpreting(large_blocks):
        ours = kernel_operator(maps, strides, boxes, images, levels, side, samples, aligned, "kernel")
        gradients = torch.autograd.grad(ours, maps, upstream)
    assert ours.is_contiguous()
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(gradients, torch.autograd.grad(theirs, maps, upstream), atol=tolerance, rtol=tolerance)


def test_with_no_regions_every_map_still_gets_a_gradient():
    maps, none = [torch.ones(1, 3, 4, 4, requires_grad=True) for _ in range(2)], torch.zeros(0, dtype=torch.int64)
    pooled = kernel_operator(maps, [4, 8], torch.zeros(0, 4), none, none, 7, 2, False, "kernel")
    assert pooled.shape == (0, 3, 7, 7)
    assert not any(gradient.any() for gradient in torch.autograd.grad(pooled.sum(), maps))


def random_polygons(count, is_whole):
    """Returns (count, P, 3): objects of one to three parts, which cross themselves, each other and the image's edge."""
    objects = []
    for _ in range(count):
        numbers = torch.repeat_interleave(torch.randint(3, 9, (int(torch.randint(1, 4, ())),))) + 1
        points = torch.rand(len(numbers), 2) * 50 - 5
        objects.append(torch.cat([(points / 4).round() * 4 if is_whole else points, numbers[:, None]], 1))
    return torch.nn.utils.rnn.pad_sequence(objects, batch_first=True)


def drawn_by_pycocotools(points, box, side):
    scale = side / np.maximum(box[2:] - box[:2], 0.1)
    parts = [points[points[:, 2] == number, :2] for number in range(1, int(points[:, 2].max()) + 1)]
    moved = [((part.astype(np.float64) - box[:2]) * scale).ravel().tolist() for part in parts]
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(moved, side, side)))


@pytest.mark.parametrize(
    ("side", "is_whole", "count"), [(28, False, 180), (28, True, 180), (7, True, 50), (56, False, 50)]
)
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_polygons_are_rasterised_cell_for_cell_as_by_pycocotools(interpreting, side, is_whole, count):
    torch.manual_seed(side)
    polygons, boxes = random_polygons(40, is_whole), random_boxes(count)
    boxes = boxes.round() if is_whole else boxes  # then many edges pass through the middle of a cell
    matches, no_masks = torch.randint(len(polygons), (len(boxes),)), torch.zeros(0, 1, 1)
    with interpreting(large_blocks=True):
        ours = mask_targets_by_kernels(boxes, matches * 0, matches, [no_masks], [polygons], side)
    theirs = [drawn_by_pycocotools(*pair, side) for pair in zip(polygons[matches].numpy(), boxes.numpy(), strict=True)]
    assert 0.05 < ours.mean() < 0.95
    np.testing.assert_array_equal(ours, np.stack(theirs))


@pytest.mark.parametrize("has_polygons", [True, False])
def test_an_image_with_an_object_that_has_no_polygons_is_sampled_and_padding_is_zero(interpreting, has_polygons):
    torch.manual_seed(0)
    masks = [(torch.rand(count, 24, 40 - count) < 0.5).to(torch.uint8) for count in (2, 3, 0, 4, 3)]
    with_rle = random_polygons(3, False) * torch.tensor([1, 0, 1])[:, None, None]
    none = torch.zeros(0, 0, 3)
    # Polygons; one RLE among them; no objects; after copy_paste; an RLE that only padding could point to.
    polygons = [random_polygons(2, False), with_rle, none, none, with_rle] if has_polygons else [none] * 5
    matches = torch.tensor([0, 1, -2, 0, 1, 2, -1, -2, 3, 0, 2, -2, 0])
    images = torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 3, 3, 4, 4, 4])
    arguments = random_boxes(2), images, matches, masks, polygons, 28

    with interpreting(large_blocks=True):
        ours = mask_targets_by_kernels(*arguments)
    torch.testing.assert_close(ours, mask_targets_by_host(*arguments), atol=1e-5, rtol=0)
    assert not ours[matches < 0].any()
    is_sampled = ((ours > 0) & (ours < 1)).flatten(1).any(1)
    assert is_sampled.any()
    assert not (has_polygons and is_sampled[(images == 0) | (images == 4)].any())


def test_masks_that_are_packed_as_bits_give_the_same_targets(interpreting):
    torch.manual_seed(0)
    masks, none = (torch.rand(16, 24, 36) < 0.5).to(torch.uint8), [torch.zeros(0, 0, 3)]
    packed = torch.from_numpy(np.packbits(masks.numpy(), axis=0, bitorder="little"))
    matches = torch.tensor([0, 1, 7, 8, 15, -1, 9, 3, -2, 12, 6])
    regions = random_boxes(0), torch.zeros_like(matches), matches
    expected = mask_targets_by_host(*regions, [masks], none, 28)
    assert expected.any()
    torch.testing.assert_close(mask_targets_by_host(*regions, [packed], none, 28, True), expected, atol=0, rtol=0)
    with interpreting(large_blocks=True):
        ours = mask_targets_by_kernels(*regions, [packed], none, 28, True)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_as_it_is_launched(monkeypatch, tmp_path, capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    built = []

    def build(kernel, *arguments, grid, warmup, **options):
        constants = {name: options.pop(name) for name in kernel.arg_names[len(arguments) :]}
        types = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        built.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", build)
    boxes, rows = random_boxes(0), torch.zeros(11, dtype=torch.int64)
    nms_by_kernel(boxes[None], boxes[None, :, 0], rows[None], None, 0.7, 5, 1)
    maps = [torch.zeros(1, 256, 4, 4, dtype=torch.bfloat16, requires_grad=True)]
    options = (2, False) if capability == 80 else (0, True)
    kernel_operator(maps, [4], boxes, rows, rows, 7, *options, "kernel").sum().backward()
    masks = [torch.zeros(2, 8, 8, dtype=torch.uint8)]
    mask_targets_by_kernels(boxes, rows, rows, masks, [random_polygons(2, False)], 28, is_packed=capability == 90)

    names = ["nms_kernel", "roi_align_kernel", "roi_align_kernel", "polygons_kernel", "roi_align_kernel"]
    assert [each.name for each in built] == names
    assert all(each.asm["cubin"] and f".target sm_{capability}" in each.asm["ptx"] for each in built)
    assert "fma.rn.f64" not in built[3].asm["ptx"]  # which would round otherwise than pycocotools does
