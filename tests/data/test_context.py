"""Transforms that get a context, UNTIL, and views."""

from pathlib import Path

import pytest
import torch
from torch import nn

from framework import DATASETS, TRANSFORMS, UserError, make_data_loader, train
from framework.resolve import resolve_config
from tests.digits import on_digits, write_digits
from tests.photos import on_photos, write_photos


@DATASETS.register("numbered")
class Numbered(list):
    """Image n is filled with n."""

    classes = ("a", "b")

    def __init__(self, length: int = 10):
        super().__init__((torch.full((3, 8, 8), n, dtype=torch.uint8), n % 2) for n in range(length))


@TRANSFORMS.register("stamps_context")
def stamp(sample, context, row: int = 0):
    image = sample[0].clone()
    image[0, row, :3] = torch.tensor([context.step, context.max_iters, context.training])
    return image, sample[1]


@TRANSFORMS.register("add")
def add(sample, amount: int = 100):
    return sample[0] + amount, sample[1]


@TRANSFORMS.register("borrow")
class Borrow(nn.Module):
    """Takes its last row from another sample."""

    def forward(self, sample, context):
        image = sample[0].clone()
        image[:, -1] = context.draw()[0][:, -1]
        return image, sample[1]


@pytest.fixture
def images(toy):
    def load(transforms, *overrides, start=0):
        cfg = toy("DATASETS.TRAIN", "numbered", "INPUT.TRAIN_TRANSFORMS", transforms, *overrides)
        loader = make_data_loader(cfg)
        loader.seek(start)
        return [batch.images for batch in loader]

    return load


@pytest.mark.parametrize("workers", [0, 2])
def test_the_context_has_the_step_at_which_the_sample_is_trained_on(images, workers):
    batches = images(["stamps_context"], "DATALOADER.NUM_WORKERS", workers, start=3)
    assert [batch[:, 0, 0, :3].tolist() for batch in batches] == [[[step, 8, 1]] * 5 for step in range(3, 8)]


def test_a_draw_is_another_sample_after_the_earlier_transforms_alone(images):
    batches = images(["add", "borrow", {"NAME": "add", "ARGS": {"amount": 20}}], "SOLVER.MAX_ITER", 40)
    own, drawn = (torch.cat(batches)[:, 0, row, 0] - 120 for row in (0, -1))
    assert (own != drawn).all()
    assert set(drawn.tolist()) == set(range(10))


def test_draws_depend_on_the_seed_and_the_place_alone(images):
    whole = images(["borrow", "borrow"])
    torch.testing.assert_close(images(["borrow", "borrow"], "DATALOADER.NUM_WORKERS", 2, start=5), whole[5:])
    assert not torch.equal(torch.cat(images(["borrow", "borrow"], "SEED", 1)), torch.cat(whole))


def test_a_draw_never_gives_a_held_out_image():
    write_digits()
    drawn = []

    @TRANSFORMS.register("peek")
    def peek(sample, context):
        drawn.extend(context.draw()[0].numpy().tobytes() for _ in range(8))
        return sample

    loader = make_data_loader(resolve_config(on_digits("INPUT.TRAIN_TRANSFORMS", "peek")))
    list(loader)
    assert len(loader.dataset) < 60
    assert set(drawn) == {image.tobytes() for image, _ in map(loader.dataset.__getitem__, range(len(loader.dataset)))}


def test_a_damaged_image_is_not_drawn_and_is_named(caplog):
    write_photos()
    loader = make_data_loader(on_photos("INPUT.TRAIN_TRANSFORMS", ["resize", "borrow"]))
    Path("photos/train/a/0.jpg").write_bytes(b"gone")
    assert len(list(loader)) == 6
    assert "0.jpg is damaged" in caplog.text


def test_nothing_is_drawn_in_evaluation(toy):
    assert train(toy("INPUT.TEST_TRANSFORMS", "stamps_context", "SOLVER.MAX_ITER", 1))
    with pytest.raises(UserError, match="outside training"):
        train(toy("INPUT.TEST_TRANSFORMS", "borrow", "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", "other"))


def test_a_setting_that_is_called_context_stays_the_transforms_own(images):
    TRANSFORMS.register("margin")(lambda sample, context=3: add(sample, context))
    assert images(["margin"])[0].min() >= 3
    assert images([{"NAME": "margin", "ARGS": {"context": 50}}])[0].min() >= 50


@pytest.mark.parametrize(
    ("until", "length", "steps"), [(0.9, 10, 9), (0.07, 100, 7), (0.5, 5, 3), (0, 4, 0), (1, 4, 4)]
)
def test_a_transform_runs_while_the_step_is_under_its_share_of_the_run(images, until, length, steps):
    batches = images([{"NAME": "add", "UNTIL": until}], "SOLVER.MAX_ITER", length)
    assert [bool(batch.min() >= 100) for batch in batches] == [True] * steps + [False] * (length - steps)


def test_neither_the_cache_nor_a_shortcut_outlasts_until():
    write_photos()
    transforms = [{"NAME": "center_crop", "ARGS": {"fraction": 0.3}, "UNTIL": 0.5}, "resize"]
    ended, plain = (
        list(make_data_loader(on_photos("INPUT.TRAIN_TRANSFORMS", each, "INPUT.REDUCED_DECODING", False, *cache)))
        for each, cache in ((transforms, ("DATALOADER.CACHE", True)), (["resize"], ()))
    )
    assert [torch.equal(a.images, b.images) for a, b in zip(ended, plain, strict=True)] == [False] * 3 + [True] * 3


def test_extending_a_run_moves_until_and_says_so(toy, capsys):
    settings = ("INPUT.TRAIN_TRANSFORMS", [{"NAME": "flip", "UNTIL": 0.5}])
    train(toy(*settings, "SOLVER.MAX_ITER", 4))
    assert "flip runs for the first 2 of the 4 steps.\n" in capsys.readouterr().out
    train(toy(*settings, "SOLVER.MAX_ITER", 10))
    assert "first 5 of the 10 steps. The run's new length has moved that point from step 2" in capsys.readouterr().out


def test_until_in_steps_is_refused(toy):
    with pytest.raises(UserError, match="is a fraction of the run"):
        resolve_config(toy("INPUT.TRAIN_TRANSFORMS", [{"NAME": "flip", "UNTIL": 900}]))


def test_each_view_gets_the_common_transforms_and_then_its_own(images):
    arguments = {
        "transforms": [{"NAME": "add", "ARGS": {"amount": 10}}],
        "each": [[], ["add", "stamps_context"], "add"],
    }
    weak, strong, third = images([{"NAME": "views", "ARGS": arguments}])[2]
    assert torch.equal(weak, images([])[2] + 10)
    assert torch.equal(third, weak + 100)
    assert torch.equal(strong[:, 1:], third[:, 1:])
    assert strong[:, 0, 0, 0].tolist() == [2] * 5


def test_views_draw_their_own_random_numbers(toy):
    views = {"NAME": "views", "ARGS": {"transforms": ["shift"], "count": 3}}
    (first, second, third), labels = next(make_data_loader(toy("INPUT.TRAIN_TRANSFORMS", [views])))
    assert len({view.numpy().tobytes() for view in (first, second, third)}) == 3
    assert labels.shape == (5,)


def test_views_refuse_a_target_that_they_would_leave_wrong(blocks):
    views = ("INPUT.TRAIN_TRANSFORMS", [{"NAME": "views", "ARGS": {"transforms": ["flip"]}}])
    with pytest.raises(UserError, match="cannot follow several"):
        next(make_data_loader(blocks(*views)))
    write_digits()
    with pytest.raises(UserError, match="different labels"):
        train(on_digits(*views, "INPUT.CLASS_FLIP_PAIRS", [["a", "b"]]))
