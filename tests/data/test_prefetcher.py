import threading

import pytest
import torch
from torchvision.transforms import functional

from framework import Prefetcher, UserError, make_data_loader


def test_the_next_batch_is_fetched_while_the_caller_is_busy():
    fetched = [threading.Event() for _ in range(4)]

    def source():
        for number, event in enumerate(fetched):
            event.set()
            yield torch.zeros(1), number

    batches = Prefetcher(source(), "cpu")
    assert not fetched[0].is_set()
    assert next(batches).targets == 0
    assert fetched[1].wait(30)
    assert not fetched[2].is_set()
    assert [number for _, number in batches] == [1, 2, 3]


def test_an_error_comes_after_the_batches_before_it():
    def source():
        yield torch.zeros(1), 0
        raise KeyError("planted")

    batches = Prefetcher(source(), "cpu")
    assert next(batches).targets == 0
    with pytest.raises(KeyError, match="planted"):
        next(batches)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_images_arrive_normalised_as_torchvision_does_it(toy, device, memory_format):
    cfg = toy("MODEL.CHANNELS_LAST", memory_format == torch.channels_last, "DATALOADER.NUM_WORKERS", 1)
    for (pixels, labels), batch in zip(make_data_loader(cfg), Prefetcher(make_data_loader(cfg), device), strict=True):
        assert pixels.dtype == torch.uint8
        expected = functional.normalize(pixels / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        torch.testing.assert_close(tuple(batch), (expected.to(device), labels.to(device)))
        assert batch.images.is_contiguous(memory_format=memory_format)


@pytest.mark.cuda
def test_a_batch_is_not_overwritten_while_the_gpu_still_reads_it():
    source = ((torch.full((64, 3, 128, 128), float(number)), torch.tensor([number])) for number in range(30))
    means = []
    for images, _ in Prefetcher(source, "cuda"):
        torch.cuda._sleep(20_000_000)  # keeps the GPU behind the host
        means.append(images.mean())
    assert torch.stack(means).tolist() == pytest.approx(list(range(30)))


def test_an_iterator_without_seek_cannot_resume():
    with pytest.raises(UserError, match="cannot resume at step 3"):
        Prefetcher([], "cpu").seek(3)
