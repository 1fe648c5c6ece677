import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import datasets

from framework import UserError, make_data_loader
from framework.classification.cifar10 import Cifar10
from framework.classification.in_memory import InMemory
from framework.classification.mnist import Mnist
from framework.data.build import make_training_mapper
from framework.data.loader.batch_maker import choose_batch_maker
from framework.data.orders import Shuffle
from framework.data.sampler import TrainingSampler
from tests.runs import config
from tests.small_files import write_cifar10, write_mnist


@pytest.mark.parametrize(
    "name",
    [
        lambda name: name,
        lambda name: f"{name}.gz",
        lambda name: f"MNIST/raw/{name}",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"{name}/{name}",
    ],
)
def test_mnist_is_found_as_people_have_it(name):
    images, labels = write_mnist("m", name=name)
    data = Mnist(Path("m"), "test")
    assert np.array_equal(data.images[:, 0], images)
    assert np.array_equal(data.labels, labels)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("images-idx3", lambda content: content[:-1], "holds fewer than"),
        ("images-idx3", gzip.compress, "only if it is gzipped"),
        ("images-idx3", lambda content: b"", "cannot be read"),
        ("images-idx3", lambda content: struct.pack(">4I", 0x803, 2**31, 28, 28), "the limit is"),
        ("labels-idx1", lambda content: struct.pack(">2I", 0x801, 1) + b"\1", "30 images, but 1 labels"),
        ("labels-idx1", lambda content: content[:-1] + b"\x0a", "has the label 10"),
    ],
)
def test_a_faulty_idx_file_is_named(file, change, message):
    write_mnist("m", name=str)
    path = Path(f"m/train-{file}-ubyte")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"{path.name}.*{message}"):
        Mnist(Path("m"))


@pytest.mark.parametrize(
    "labels", [list, np.array, lambda each: list(np.array(each)), lambda each: np.array(each, ">i2")]
)
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar10_is_read_whichever_python_pickled_it(protocol, labels):
    images = write_cifar10("c", protocol, labels)
    data = Cifar10(Path("c"))
    assert np.array_equal(data.images, np.tile(images, (5, 1, 1, 1)))
    assert (data.labels.tolist(), data.classes[3]) == (list(range(8)) * 5, "cat")


def test_a_batch_that_would_run_code_is_refused_and_does_not():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    write_cifar10("c")
    for content, message in ((MakesAFolder(), "could run any code"), (np.array([None]), "not of numbers")):
        Path("c/data_batch_2").write_bytes(pickle.dumps({"data": content}))
        with pytest.raises(UserError, match=f"data_batch_2 .*{message}"):
            Cifar10(Path("c"))
    assert not Path("made").exists()


@pytest.mark.real_data
def test_the_real_files_give_what_torchvision_reads(real_data, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    for split in ("train", "test"):
        ours, theirs = Cifar10(real_data / "cifar10", split), datasets.CIFAR10(real_data / "cifar10", split == "train")
        assert np.array_equal(ours.images.permute(0, 2, 3, 1), theirs.data)
        assert (ours.labels.tolist(), ours.classes) == (theirs.targets, theirs.classes)
    Path("MNIST/raw").mkdir(parents=True)
    for file in (real_data / "mnist").glob("*.gz"):
        Path("MNIST/raw", file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    ours, theirs = Mnist(real_data / "mnist"), datasets.MNIST(".")
    assert torch.equal(ours.images[:, 0], theirs.data)
    assert torch.equal(ours.labels, theirs.targets)


def augmented(*overrides):
    transforms = ("INPUT.TRAIN_TRANSFORMS", "[flip, {NAME: shift, ARGS: {pixels: 1}}]")
    return config("cifar10_cnn", "DATASETS.ROOT", "c", "SOLVER.MAX_EPOCHS", 12, *transforms, *overrides)


@pytest.mark.parametrize("is_batched", [True, False])
def test_each_image_gets_one_of_all_the_flips_and_shifts(monkeypatch, is_batched):
    padded = np.pad(write_cifar10("c"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    ways = [(step, top, left) for step in (1, -1) for top in range(3) for left in range(3)]
    way_of = {
        (label, padded[label, :, :, ::step][:, top : top + 32, left : left + 32].tobytes()): (step, top, left)
        for label in range(8)
        for step, top, left in ways
    }
    if is_batched:
        monkeypatch.setattr(InMemory, "__getitem__", None)
    else:
        monkeypatch.delattr(InMemory, "get_batch")
    batches = make_data_loader(augmented("DATALOADER.NUM_WORKERS", 0))
    used = [
        way_of[int(label), image.numpy().tobytes()] for batch in batches for image, label in zip(*batch, strict=True)
    ]
    assert len(used) == 480
    assert all(10 < used.count(way) < 50 for way in ways)


def test_a_batchs_augmentation_does_not_depend_on_the_processes_or_the_workers():
    write_cifar10("c")
    here, by_worker = (make_data_loader(augmented("DATALOADER.NUM_WORKERS", count)) for count in (0, 1))
    assert all(torch.equal(ours[0], theirs[0]) for ours, theirs in zip(here, by_worker, strict=True))
    by_worker.close()
    slicer = choose_batch_maker(here.dataset, make_training_mapper(augmented(), here.dataset), training=True)
    sampler = TrainingSampler(Shuffle(40), 11, seed=0)
    slices = [slicer(sampler.plan(5, rank, 3)).images for rank in range(3)]
    assert torch.equal(torch.cat(slices), slicer(sampler.plan(5)).images)
