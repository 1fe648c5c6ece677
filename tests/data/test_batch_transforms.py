from pathlib import Path

import pytest
import torch
from torchvision.transforms.v2 import functional

from benchmarks.reliability.kills import differences
from framework import BATCH_TRANSFORMS, Prefetcher, UserError, make_data_loader, train
from framework.data.transforms.batched import color_jitter, flip, random_erasing, random_resized_crop, shift
from tests.photos import photo
from tests.runs import TOY, assert_equals_one_process, sabotage, train_net

ALL = ("INPUT.SIZE", 8, "INPUT.BATCH_TRANSFORMS", "[random_resized_crop, flip, shift, color_jitter, random_erasing]")


@pytest.fixture
def images():
    return torch.stack([functional.pil_to_tensor(photo(40, 30, seed)) for seed in range(50)]).float()


@pytest.fixture
def draws():
    return torch.rand(50, 4, generator=torch.Generator().manual_seed(0))


def test_flip_and_shift_are_torchvisions(images, draws):
    for image, draw, flipped, shifted in zip(images, draws, flip(images, draws), shift(images, draws), strict=True):
        assert torch.equal(flipped, functional.horizontal_flip(image) if draw[0] < 0.5 else image)
        assert torch.equal(shifted, functional.crop(image, int(9 * draw[0]) - 4, int(9 * draw[1]) - 4, 30, 40))


def test_the_jitter_is_within_a_tenth_of_a_level_of_torchvisions(images, draws):
    for image, draw, found in zip(images, draws, color_jitter(images, draws, 0.4, 0.3, 0.5, 0.2), strict=True):
        brightness, contrast, saturation, hue = ((2 * draw - 1) * torch.tensor([0.4, 0.3, 0.5, 0.2])).tolist()
        image = functional.adjust_contrast(functional.adjust_brightness(image / 255, 1 + brightness), 1 + contrast)
        image = functional.adjust_hue(functional.adjust_saturation(image, 1 + saturation), hue)
        torch.testing.assert_close(found, 255 * image, atol=0.1, rtol=0)


def test_a_crop_is_torchvisions_of_the_same_part(images):
    """A square of 18 of the 30 rows, at row 3 and column 11."""
    area, most = 18 * 18 / 1200, 30 / 40
    draws = torch.tensor([0.5, (area - 0.2) / (most - 0.2), 3 / 12, 11 / 22]).expand(50, 4)
    expected = functional.resized_crop(images, 3, 11, 18, 18, [12, 16], antialias=False)
    torch.testing.assert_close(random_resized_crop(images, draws, [12, 16], 0.2), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("size", [(200, 200), (150, 200), (20, 400)])
def test_crops_stay_inside_and_have_at_least_their_area(size):
    places = torch.stack(torch.meshgrid(*(torch.arange(side) + 0.5 for side in size), indexing="ij"))
    draws = torch.rand(300, 4, generator=torch.Generator().manual_seed(0))
    crops = random_resized_crop(places.expand(300, -1, -1, -1), draws, [2], 0.35)
    sides = 2 * (crops[..., 1, 1] - crops[..., 0, 0])  # its two samples are half a side apart
    starts, areas = crops[..., 0, 0] - sides / 4, sides.prod(1) / size[0] / size[1]
    assert (starts > -0.01).all()
    assert (starts + sides < torch.tensor(size) + 0.01).all()
    assert 0.349 < areas.min() < 0.37
    if size[0] > 20:
        assert areas.max() > 0.85
        assert (sides[:, 1] / sides[:, 0]).aminmax() == pytest.approx((3 / 4, 4 / 3), abs=0.02)


def test_erasing_paints_one_rectangle_on_its_share_of_the_images():
    draws = torch.rand(1000, 4, generator=torch.Generator().manual_seed(0))
    painted = random_erasing(torch.zeros(1000, 1, 100, 100), draws, 0.25, 0.3)[:, 0] == 128
    assert torch.equal(painted, painted.any(2, keepdim=True) & painted.any(1, keepdim=True))
    areas = painted.float().mean((1, 2))
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert areas[areas > 0].aminmax() == pytest.approx((0.02, 0.3), abs=0.012)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["flip", "shift", "random_resized_crop", "color_jitter", "random_erasing"])
def test_none_reads_a_value_back_from_the_device(name, channels):
    """A meta tensor has no values to read."""
    arguments = {"random_resized_crop": {"input_size": [8]}, "color_jitter": {"hue": 0.1}}.get(name, {})
    images, draws = torch.empty(2, channels, 8, 8, device="meta"), torch.empty(2, 4, device="meta")
    assert BATCH_TRANSFORMS.entries()[name].target(images, draws, **arguments).shape == images.shape


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_they_come_before_normalising_with_new_draws_at_each_epoch(toy, device):
    settings = ("SOLVER.IMS_PER_BATCH", 21, "DATALOADER.NUM_WORKERS", 1)
    plain = Prefetcher(make_data_loader(toy(*settings)), device)
    flipped = Prefetcher(make_data_loader(toy(*settings, "INPUT.BATCH_TRANSFORMS", "flip")), device)
    choices = set()
    for (before, _), (after, _) in zip(plain, flipped, strict=True):
        is_flipped = (after == before.flip(-1)).flatten(1).all(1)
        assert torch.equal(after[~is_flipped], before[~is_flipped])
        choices.add(tuple(is_flipped.tolist()))
    assert len(choices) == 4


def test_a_run_with_them_resumes_exactly(toy):
    settings = (*ALL, "SOLVER.CHECKPOINT_PERIOD", 1, *sabotage("raise", 8, marker="failed"))
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    train(toy(*settings, "DATALOADER.NUM_WORKERS", 2))
    train(toy(*settings, "OUTPUT_DIR", "whole"))
    assert differences(Path("output/toy"), Path("whole")) == []


@pytest.mark.slow
def test_two_processes_augment_as_one_does(toy):
    train_net("--config", TOY, "--num-procs", 2, *ALL)
    assert_equals_one_process(toy(*ALL, "OUTPUT_DIR", "one"))


def test_a_detector_refuses_them(blocks):
    with pytest.raises(UserError, match="BATCH_TRANSFORMS move only the images"):
        train(blocks("INPUT.BATCH_TRANSFORMS", "flip"))


def test_one_that_drops_images_is_refused(toy):
    BATCH_TRANSFORMS.register("drops")(lambda images, draws: images[1:])
    with pytest.raises(UserError, match=r"has to return a tensor \(5, 3, H, W\)"):
        train(toy("INPUT.BATCH_TRANSFORMS", "drops"))
