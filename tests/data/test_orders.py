"""DATALOADER.SAMPLER: the built-in samplers, a plugin's, and how they meet the loader's other keys."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework import DATASETS, SAMPLERS, TASKS, UserError, make_data_loader, train
from framework.data.orders import ClassBalanced, ClassesByImages
from framework.data.sampler import TrainingSampler
from tests.digits import on_digits, write_digits
from tests.releases import check_out, run_release
from tests.runs import BLOCKS, TOY, assert_equals_one_process, final_weights, losses, sabotage, train_net
from tests.small_files import write_mnist

PK = {"NAME": "pk", "ARGS": {"images_per_class": 4}}


def shown(order, epochs):
    """How often an epoch shows each image, on average."""
    orders = [order(epoch, np.random.RandomState(epoch)) for epoch in range(epochs)]
    return np.bincount(np.concatenate(orders)) / epochs


def batches(cfg, steps):
    sampler = make_data_loader(cfg)._sampler
    return [sampler.plan(step).indices for step in range(steps)]


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_a_class_is_drawn_in_proportion_to_a_power_of_its_size(power):
    sizes = np.array([200, 40, 10])
    labels = np.repeat(range(3), sizes)
    counts = shown(ClassBalanced(np.arange(250), labels[:, None].tolist(), 250, power), 100)
    expected = sizes ** (1 - power) / (sizes ** (1 - power)).sum()
    assert np.bincount(labels, counts) == pytest.approx(250 * expected, abs=1.5)
    assert counts.sum() == pytest.approx(250)


def test_images_with_several_classes_are_shown_as_by_drawing_a_class_and_then_an_image():
    labels = [[0, 0, 0], [0], [0], [0, 1], [1, 2], [0], [2], []]
    indices, random = np.array([0, 1, 2, 3, 4, 5, 7]), np.random.default_rng(0)  # the image 6 is filtered out
    having = [[index for index in indices if label in labels[index]] for label in range(3)]
    drawn = np.bincount([random.choice(having[random.integers(3)]) for _ in range(6000)], minlength=7) / 1000
    counts = shown(ClassBalanced(indices, labels, 7), 500)
    assert counts[:7] == pytest.approx(drawn, abs=0.12)
    assert counts[6:].tolist() == [0, 1]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 8), st.integers(1, 5), st.integers(0, 99))
def test_a_batch_has_p_classes_of_k_images_and_all_take_turns(sizes, p, k, epoch):
    p, labels = min(p, len(sizes)), np.repeat(range(len(sizes)), sizes)
    by_class = ClassesByImages(np.arange(len(labels)), labels[:, None].tolist(), len(labels), p * k, k)
    sampler = TrainingSampler(by_class, p * k, 0)
    assert sampler.iters_per_epoch == -(-len(labels) // (p * k))
    steps = range(epoch * sampler.iters_per_epoch, (epoch + 1) * sampler.iters_per_epoch)
    order = np.array([sampler.plan(step).indices for step in steps]).reshape(len(steps), p, k)
    for batch in order:
        assert len(set(labels[batch[:, 0]])) == p
        for images in batch:
            (label,) = set(labels[images])
            assert len(set(images)) == min(k, sizes[label])
    assert np.ptp(np.bincount(labels[order[..., 0].ravel()], minlength=len(sizes))) <= 1
    counts = np.bincount(order.ravel(), minlength=len(labels))
    assert all(np.ptp(counts[labels == label]) <= 1 for label, size in enumerate(sizes) if size >= k)


@pytest.mark.parametrize("sampler", ["class_balanced", PK])
def test_a_stopped_run_resumes_bit_for_bit_and_keeps_its_sampler(sampler):
    write_digits(classes="ab", count=12)
    write_digits(classes="c", count=3)
    own = ("DATALOADER.SAMPLER", sampler, "SOLVER.IMS_PER_BATCH", 8, "SOLVER.MAX_ITER", 9, "LOG_INTERVAL", 1)
    train(on_digits(*own, "OUTPUT_DIR", "calm"))
    stopping = (*own, *sabotage("raise", 6, marker="stopped"), "SOLVER.CHECKPOINT_PERIOD", 4)
    with pytest.raises(ZeroDivisionError):
        train(on_digits(*stopping))
    with pytest.raises(UserError, match=r"DATALOADER\.SAMPLER\.NAME was"):
        train(on_digits(*stopping, "DATALOADER.SAMPLER", "shuffle"))
    train(on_digits(*stopping, "DATALOADER.NUM_WORKERS", 1))
    assert losses("run") == losses("calm")
    torch.testing.assert_close(final_weights("run"), final_weights("calm"), rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_that_accumulate_learn_what_one_does(toy):
    Path("labelled.py").write_text(
        "from framework import DATASETS\n"
        "@DATASETS.register('labelled')\n"
        "class Labelled(DATASETS.get('toy')):\n"
        "    def labels_of(self, index):\n"
        "        return [int(self.labels[index])]\n"
    )
    own = ("PLUGINS", "labelled.py", "DATASETS.TRAIN", "labelled", "SOLVER.IMS_PER_BATCH", 9, "SOLVER.MAX_ITER", 5)
    own += ("DATALOADER.SAMPLER", "{NAME: pk, ARGS: {images_per_class: 3}}")
    train_net("--config", TOY, "--num-procs", 2, *own, "SOLVER.MICRO_BATCH", 2)
    assert_equals_one_process(toy(*own, "OUTPUT_DIR", "one"))


def test_data_in_memory_is_sliced_by_class():
    write_mnist(Path("digits"))
    loader = make_data_loader(on_digits("DATALOADER.SAMPLER", PK, "SOLVER.IMS_PER_BATCH", 8))
    assert [sorted(Counter(targets.tolist()).values()) for _, targets in loader] == [[4, 4]] * 6


class Boxes:
    """Every third image is tall, every tenth has the rare class, and the last four have no objects."""

    classes = ("common", "rare")

    def __len__(self):
        return 64

    def __getitem__(self, index):
        labels = torch.tensor(self.labels_of(index), dtype=torch.int64)
        boxes = torch.tensor([[2.0, 2, 20, 20]]).repeat(len(labels), 1)
        return torch.zeros(3, *self.size_of(index), dtype=torch.uint8), {"boxes": boxes, "labels": labels}

    def size_of(self, index):
        return (32, 64) if index % 3 else (64, 32)

    def labels_of(self, index):
        return [] if index >= 60 else [0, 0] if index % 10 else [1]


@pytest.fixture
def boxes(blocks):
    DATASETS.register("boxes")(Boxes)
    data = {"ROOT": "", "TRAIN": ["boxes"], "TEST": []}
    return lambda *overrides: blocks("DATASETS", data, "SOLVER.IMS_PER_BATCH", 4, *overrides)


def test_a_detectors_balanced_batches_are_grouped_by_shape_and_filtered(boxes):
    epoch = batches(boxes("DATALOADER", {"SAMPLER": "class_balanced", "FILTER_EMPTY_ANNOTATIONS": True}), 15)
    assert sum(len({index % 3 == 0 for index in batch}) > 1 for batch in epoch) <= 1
    assert Counter(tuple(Boxes().labels_of(index)) for batch in epoch for index in batch) == {(0, 0): 30, (1,): 30}


def test_grouping_does_not_break_up_batches_of_p_classes(boxes):
    for batch in batches(boxes("DATALOADER.SAMPLER", {"NAME": "pk", "ARGS": {"images_per_class": 2}}), 40):
        assert [Boxes().labels_of(index)[0] for index in batch] in ([0, 0, 1, 1], [1, 1, 0, 0])


@pytest.mark.parametrize("sampler", ["class_balanced", PK])
def test_the_seed_picks_the_order(boxes, sampler):
    first, again, other = (batches(boxes("DATALOADER.SAMPLER", sampler, "SEED", seed), 3) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("sampler", ["shuffle", "class_balanced", PK])
def test_an_epoch_keeps_its_length_where_an_image_gives_several_samples(boxes, monkeypatch, sampler):
    monkeypatch.setattr(TASKS.get("detection"), "samples_per_image", lambda self, sizes: [2, 4] * 32)
    assert make_data_loader(boxes("DATALOADER.SAMPLER", sampler)).iters_per_epoch == 3 * 64 // 4


def test_a_plugins_order_is_kept_and_leaves_the_streams_shuffled(boxes):
    @SAMPLERS.register("rotating")
    def rotating(epoch, random, indices, count: int = 4):
        return np.roll(indices, -epoch)[:count].tolist()

    stream = ("DATASETS.STREAMS", {"more": {"DATASETS": ["boxes"]}})
    own, usual = (
        make_data_loader(boxes(*stream, "DATALOADER.SAMPLER", each))._sampler
        for each in ({"NAME": "rotating", "ARGS": {"count": 6}}, "shuffle")
    )
    assert [own.plan(step).indices for step in range(3)] == [[0, 1, 2, 3], [4, 5, 0, 1], [1, 2, 3, 4]]
    assert all(own.plan(step).streams == usual.plan(step).streams for step in range(20))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda epoch, random, indices: torch.randperm(len(indices)), "depends on more than"),
        (lambda epoch, random, indices: np.random.default_rng().permutation(indices), "depends on more than"),
        (lambda epoch, random, indices: indices.reshape(-1, 4), "one flat sequence of integers"),
        (lambda epoch, random: [], "one flat sequence of integers"),
        (lambda epoch, random: [0, -1], "the sample -1, which is not among"),
        (lambda epoch, random, length: range(length), "the sample 60, which is not among"),
        (lambda epoch, random: range(4 + epoch), "5 samples for epoch 1, and 4 for epoch 0"),
    ],
)
def test_a_sampler_that_a_run_cannot_rely_on_is_refused(boxes, sampler, message):
    SAMPLERS.register("mine")(sampler)
    with pytest.raises(UserError, match=message):
        batches(boxes("DATALOADER", {"SAMPLER": "mine", "FILTER_EMPTY_ANNOTATIONS": True}), 2)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ({"SAMPLER": "class_balanced", "REPEAT_THRESHOLD": 0.5}, "Set DATALOADER.REPEAT_THRESHOLD 0"),
        ({"SAMPLER": {"NAME": "class_balanced", "ARGS": {"power": 2}}}, "power is from 0 to 1"),
        ({"SAMPLER": {"NAME": "pk", "ARGS": {"images_per_class": 3}}}, "does not divide the batch of 4"),
        (
            {"SAMPLER": {"NAME": "pk", "ARGS": {"images_per_class": 1}}},
            "needs 4 classes, and the training images have 2",
        ),
        ({"SAMPLER": "balanced"}, "class_balanced"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(boxes, loader, message):
    with pytest.raises(UserError, match=message):
        make_data_loader(boxes("DATALOADER", loader))


def test_a_dataset_that_cannot_tell_its_labels_is_named(toy):
    with pytest.raises(UserError, match=r"the sampler 'pk' needs the labels in each image, but the dataset 'toy'"):
        make_data_loader(toy("DATALOADER.SAMPLER", "pk"))


_LIST_BATCHES = """
import json, sys
import framework as vr
plans = []
for overrides in json.loads(sys.argv[2]):
    cfg = vr.get_cfg()
    cfg.merge_from_file(sys.argv[1])
    cfg.merge_from_list(overrides)
    sampler = vr.make_data_loader(cfg)._sampler
    plans.append([repr(sampler.plan(step, rank, 2)) for step in range(40) for rank in range(2)])
json.dump(plans, open("plans.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.git
def test_the_default_order_is_the_releases(blocks):
    stream = ["DATASETS.STREAMS", {"more": {"DATASETS": ["detection"]}}]
    filtered, repeated = ["DATALOADER.FILTER_EMPTY_ANNOTATIONS", True], ["DATALOADER.REPEAT_THRESHOLD", 0.9]
    cases = [[], stream, filtered, repeated, ["DATALOADER.REPEAT_THRESHOLD", 1e-6], [*stream, *filtered, *repeated]]
    cases = [["SOLVER.IMS_PER_BATCH", 6, *each] for each in cases]
    release = check_out("0da0089")
    run_release(release, _LIST_BATCHES, release / "tests" / BLOCKS.name, json.dumps(cases))
    samplers = (make_data_loader(blocks(*each))._sampler for each in cases)
    ours = [[repr(each.plan(step, rank, 2)) for step in range(40) for rank in range(2)] for each in samplers]
    assert ours == json.loads(Path("plans.json").read_text())
    assert len(set(map(tuple, ours))) >= 5
