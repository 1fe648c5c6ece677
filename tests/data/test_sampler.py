import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.data.orders import Shuffle, repeat_factors
from framework.data.sampler import TrainingSampler, evaluation_plans

lengths, batch_sizes, world_sizes = st.integers(1, 60), st.integers(1, 70), st.integers(1, 9)


@given(lengths, batch_sizes, world_sizes, st.integers(0, 10**6))
def test_an_epoch_shows_every_sample_once(length, batch_size, world_size, epoch):
    sampler = TrainingSampler(Shuffle(length), batch_size, seed=1)
    steps = range(epoch * sampler.iters_per_epoch, (epoch + 1) * sampler.iters_per_epoch)
    plans = [sampler.plan(step, rank, world_size) for step in steps for rank in range(world_size)]
    assert sorted(index for plan in plans for index in plan.indices[: plan.size]) == list(range(length))


@given(lengths, batch_sizes, world_sizes, st.integers(0, 1000))
def test_the_slices_make_up_one_processs_batch_with_its_seeds(length, batch_size, world_size, step):
    whole = TrainingSampler(Shuffle(length), batch_size, seed=1).plan(step)
    slices = [
        TrainingSampler(Shuffle(length), batch_size, seed=1).plan(step, rank, world_size) for rank in range(world_size)
    ]
    placed = [item for plan in slices for item in enumerate(plan.indices[: plan.size], plan.first)]
    assert placed == list(enumerate(whole.indices, whole.first))
    assert all(plan.indices for plan in slices)
    assert [plan.weight / world_size for plan in slices] == pytest.approx([plan.size / whole.size for plan in slices])


def test_the_order_differs_by_epoch_and_by_seed():
    orders = {
        tuple(TrainingSampler(Shuffle(30), 30, seed).plan(step).indices) for seed in range(3) for step in range(3)
    }
    assert len(orders) == 9


@given(lengths, batch_sizes)
def test_evaluation_takes_every_sample_once_in_order(length, batch_size):
    assert [index for plan in evaluation_plans([()] * length, batch_size, 0) for index in plan.indices] == list(
        range(length)
    )


def epoch_of(sampler, epoch):
    steps = range(epoch * sampler.iters_per_epoch, (epoch + 1) * sampler.iters_per_epoch)
    return [sampler.plan(step).indices for step in steps]


@given(st.lists(st.integers(0, 1), min_size=1, max_size=60), st.integers(1, 9), st.integers(0, 5))
def test_grouped_batches_show_every_sample_once_and_mix_only_the_rest(groups, batch_size, epoch):
    used, fresh = (TrainingSampler(Shuffle(len(groups)), batch_size, 0, groups=np.array(groups)) for _ in range(2))
    epoch_of(used, 7)
    batches = epoch_of(used, epoch)
    assert batches == epoch_of(fresh, epoch)
    assert sorted(index for batch in batches for index in batch) == list(range(len(groups)))
    assert sum(len({groups[index] for index in batch}) > 1 for batch in batches) <= 1


def test_repeat_factors_follow_the_formula_and_are_met_on_average_in_epochs_of_one_length():
    labels = [[0]] * 15 + [[0, 1, 1], [1], [1], [2], []]
    repeats = repeat_factors(labels, threshold=0.3)
    assert repeats.tolist() == pytest.approx([1] * 15 + [2**0.5] * 3 + [6**0.5, 1])
    sampler = TrainingSampler(Shuffle(20, repeats), 4, 0)
    counts = np.array([np.bincount(np.concatenate(epoch_of(sampler, epoch))) for epoch in range(400)])
    assert set(counts.sum(1)) == {23}
    assert (np.abs(counts - repeats) < 1).all()
    assert counts.mean(0) == pytest.approx(repeats, abs=0.15)
