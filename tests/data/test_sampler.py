import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.data.sampler import TrainingSampler, evaluation_plans

lengths, batch_sizes, world_sizes = st.integers(1, 60), st.integers(1, 70), st.integers(1, 9)


@given(lengths, batch_sizes, world_sizes, st.integers(0, 10**6))
def test_an_epoch_shows_every_sample_once(length, batch_size, world_size, epoch):
    sampler = TrainingSampler(length, batch_size, seed=1)
    steps = range(epoch * sampler.iters_per_epoch, (epoch + 1) * sampler.iters_per_epoch)
    plans = [sampler.plan(step, rank, world_size) for step in steps for rank in range(world_size)]
    assert sorted(index for plan in plans for index in plan.indices[: plan.size]) == list(range(length))


@given(lengths, batch_sizes, world_sizes, st.integers(0, 1000))
def test_the_slices_make_up_one_processs_batch_with_its_seeds(length, batch_size, world_size, step):
    whole = TrainingSampler(length, batch_size, seed=1).plan(step)
    slices = [TrainingSampler(length, batch_size, seed=1).plan(step, rank, world_size) for rank in range(world_size)]
    placed = [item for plan in slices for item in enumerate(plan.indices[: plan.size], plan.first)]
    assert placed == list(enumerate(whole.indices, whole.first))
    assert all(plan.indices for plan in slices)
    assert [plan.weight / world_size for plan in slices] == pytest.approx([plan.size / whole.size for plan in slices])


def test_the_order_differs_by_epoch_and_by_seed():
    orders = {tuple(TrainingSampler(30, 30, seed).plan(step).indices) for seed in range(3) for step in range(3)}
    assert len(orders) == 9


@given(lengths, batch_sizes)
def test_evaluation_takes_every_sample_once_in_order(length, batch_size):
    assert [index for plan in evaluation_plans(length, batch_size, 0) for index in plan.indices] == list(range(length))
