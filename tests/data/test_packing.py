import torch
from hypothesis import given
from hypothesis import strategies as st

from framework import make_data_loader
from framework.data.loader.packing import pack, unpack
from framework.engine.grad_accumulation import micro_batches

TYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64]
tensors = st.builds(
    lambda shape, kind: (7 * torch.rand(shape)).to(kind).permute(list(range(len(shape)))[::-1]),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(TYPES),
)


def allocate(size):
    return torch.empty(size, dtype=torch.uint8)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), tensors | st.integers(0, 9)), max_size=4))
def test_what_is_packed_comes_out_of_a_copy_the_same(targets):
    buffer, layout = pack(targets, allocate)
    torch.testing.assert_close(unpack(buffer.clone(), layout), targets, rtol=0, atol=0)


def test_changing_one_in_place_does_not_spoil_anothers_gradient():
    boxes, labels = unpack(*pack([torch.ones(2), torch.ones(2)], allocate))
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * boxes).sum()
    labels += 1
    loss.backward()
    assert weight.grad.tolist() == boxes.tolist() == [1, 1]


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 4), max_size=4), st.integers(0, 9))
def test_masks_come_out_the_same_whatever_part_of_the_image_they_cover(rectangles, seed):
    masks = torch.zeros(len(rectangles), 9, 11, dtype=torch.uint8)
    for mask, (top, bottom, left, right) in zip(masks, rectangles, strict=True):
        mask[top:bottom, left:right].random_(3, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(unpack(*pack([{"masks": masks}], allocate))[0]["masks"], masks)


def test_masks_take_the_room_of_their_objects_and_not_of_the_image():
    masks = torch.zeros(10, 800, 1000, dtype=torch.uint8)
    masks[:, 100:164, 500:532] = 1
    assert len(pack({"masks": masks}, allocate).buffer) == 10 * 64 * 32


def test_a_batchs_targets_come_from_a_worker_in_one_buffer_and_can_be_saved(blocks):
    loaders = [make_data_loader(blocks("MODEL.NAME", "mask_rcnn", "DATALOADER.NUM_WORKERS", n)) for n in (0, 1)]
    own, theirs = map(next, loaders)
    torch.testing.assert_close(tuple(theirs), tuple(own), rtol=0, atol=0)
    _, layout = next(loaders[1].packed_batches()).targets
    assert not any(torch.is_tensor(value) for target in layout for value in target.values())
    torch.save(theirs.targets, "targets.pth")
    torch.testing.assert_close(torch.load("targets.pth"), own.targets, rtol=0, atol=0)


def test_padded_sizes_are_rounded_up_in_micro_batches_too(blocks):
    def shapes(multiple):
        sizes = {"MIN_SIZE_TRAIN": list(range(50, 90)), "MAX_SIZE_TRAIN": 128, "TRAIN_TRANSFORMS": "resize_short_side"}
        found = set()
        loader = make_data_loader(blocks("INPUT", sizes | {"PAD_MULTIPLE": multiple}, "SOLVER.MAX_ITER", 20))
        for batch in loader:
            for part in (batch, *(part for part, _ in micro_batches(batch, 1, loader.dataset.task.split))):
                pixels, own = part.images
                found.add(pixels.shape[-2:])
                for side, sides in zip(pixels.shape[-2:], zip(*own, strict=True), strict=True):
                    assert side % multiple == 0
                    assert 0 <= side - max(sides) < multiple
                assert not any(
                    each[:, h:].any() or each[..., w:].any() for each, (h, w) in zip(pixels, own, strict=True)
                )
        return found

    assert len(shapes(64)) <= 4 < 20 < len(shapes(1))
