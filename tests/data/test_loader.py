import os
import random
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from framework import DATASETS, MODELS, TRANSFORMS, Prefetcher, UserError, make_data_loader, train
from tests.runs import REPOSITORY, config, losses, python

AUGMENTED = ("INPUT.TRAIN_TRANSFORMS", "[toy_flip, {NAME: toy_jitter, ARGS: {brightness: 0.5}}, any_library_noise]")


@TRANSFORMS.register("any_library_noise")
def any_library_noise(sample):
    image, label = sample
    return image // 2 + random.randrange(50) + int(np.random.randint(50)), label


@DATASETS.register("made_to_order")
class MadeToOrder:
    classes = ("a", "b")

    def __init__(self, kind: str):
        self.kind = kind

    def __len__(self):
        return 6

    def __getitem__(self, index):
        image = torch.full((3, 4, 4), index, dtype=torch.uint8)
        return {
            "pid": lambda: (torch.full((3, 4, 4), float(os.getpid())), 0),
            "pil": lambda: (Image.new("L", (4, 4), 255), np.int64(1)),
            "array": lambda: (np.full((4, 4, 3), 255, np.uint8), torch.tensor(1)),
            "raises": lambda: (image, 1 // (index - 3) * 0),
            "stops": lambda: next(iter(())),
            "bad label": lambda: (image, 2 * (index == 3)),
            "float label": lambda: (image, 0.5),
            "ragged": lambda: (image[:, : 3 + (index == 3)], 0),
            "two channels": lambda: (image[:2], 0),
            "grey": lambda: (image[:1] * 0 + 255, 1),
            "no pair": lambda: {"image": image},
        }[self.kind]()


def ordered(toy, kind, *overrides):
    dataset = [{"NAME": "made_to_order", "ARGS": {"kind": kind}}]
    return make_data_loader(toy("DATASETS.TRAIN", dataset, "SOLVER.IMS_PER_BATCH", 6, *overrides))


def test_batches_do_not_depend_on_the_workers_or_on_the_global_generators(toy):
    reference = list(make_data_loader(toy(*AUGMENTED)))
    assert [len(images) for images, _ in reference] == [5, 5, 5, 5, 1] * 4
    for workers in (0, 1, 2):
        torch.manual_seed(workers)
        loader = make_data_loader(toy(*AUGMENTED, "DATALOADER.NUM_WORKERS", workers))
        torch.testing.assert_close(list(map(tuple, loader)), list(map(tuple, reference)), rtol=0, atol=0)


def test_each_showing_of_a_sample_is_augmented_differently(toy):
    loader = make_data_loader(toy(*AUGMENTED, "DATASETS.TRAIN.0.ARGS.length", 1))
    assert len({images.numpy().tobytes() for images, _ in loader}) == 4


def test_loading_without_workers_leaves_the_callers_random_state_alone(toy):
    before = torch.get_rng_state(), random.getstate()
    next(make_data_loader(toy(*AUGMENTED)))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_seek_goes_forwards_and_backwards(toy, workers):
    cfg = toy(*AUGMENTED, "DATALOADER.NUM_WORKERS", workers)
    reference = list(Prefetcher(make_data_loader(cfg), "cpu"))
    batches = Prefetcher(make_data_loader(cfg), "cpu")
    for step in (13, 2, 19):
        batches.seek(step)
        assert torch.equal(next(batches).images, reference[step].images)


def test_workers_start_late_last_through_epochs_and_end_on_close(toy):
    before = set(psutil.Process().children())
    loader = ordered(toy, "pid", "DATALOADER.NUM_WORKERS", 2)
    batches = Prefetcher(loader, "cpu")
    assert set(psutil.Process().children()) <= before
    workers = {int(next(batches).images.max()) for _ in range(3)}
    batches.seek(0)
    workers |= {int(next(batches).images.max()) for _ in range(3)}
    assert len(workers - {os.getpid()}) == len(workers) == 2
    batches.close()
    assert not any(map(psutil.pid_exists, workers))


@pytest.mark.parametrize("kind", ["pil", "array", "grey"])
def test_a_plain_dataset_may_return_other_forms(toy, kind):
    images, labels = next(ordered(toy, kind))
    assert (images.shape, images.dtype, int(images.min())) == ((6, 3, 4, 4), torch.uint8, 255)
    assert (labels.dtype, labels.tolist()) == (torch.int64, [1] * 6)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("bad label", "sample 3 of the dataset 'made_to_order': it has the label 2, not an integer from 0 to 1"),
        ("float label", "has the label 0.5"),
        ("ragged", "Add `resize`"),
        ("two channels", "2 channels, but MODEL.PIXEL_MEAN has 3"),
        ("no pair", "returned a dict, not a pair"),
    ],
)
def test_a_sample_that_breaks_the_contract_is_named(toy, kind, message):
    with pytest.raises(UserError, match=message):
        next(ordered(toy, kind))


def test_an_exception_in_a_worker_names_the_sample(toy):
    with pytest.raises(ZeroDivisionError, match="while loading sample 3 of the dataset 'made_to_order'"):
        next(Prefetcher(ordered(toy, "raises", "DATALOADER.NUM_WORKERS", 1), "cpu"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named_and_the_batch_stays_whole(coco, workers, caplog):
    damaged = coco / "train2017" / "2.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    loader = make_data_loader(config("coco_r18", "DATASETS.ROOT", coco, "DATALOADER.NUM_WORKERS", workers))
    assert len(next(loader).images) == len(loader.dataset)
    assert f"{damaged} is damaged" in caplog.text


def test_too_little_shared_memory_is_explained(toy, monkeypatch):
    def full(size):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    with pytest.raises(UserError, match="--shm-size"):
        next(make_data_loader(toy("DATALOADER.NUM_WORKERS", 1)))


def test_torchvisions_image_folder_plugs_in_as_it_is(toy):
    DATASETS.register("image_folder")(ImageFolder)
    for name, shade in (("dark", 0), ("light", 255)):
        Path("pictures", name).mkdir(parents=True)
        Image.new("RGB", (9, 7), (shade,) * 3).save(f"pictures/{name}/1.png")
    loader = make_data_loader(toy("DATASETS.TRAIN", "image_folder", "DATASETS.ROOT", "pictures"))
    images, labels = next(loader)
    assert loader.classes == ["dark", "light"]
    assert images[:, 0, 0, 0].tolist() == (labels * 255).tolist()


def test_one_folder_never_replaces_both_the_training_and_the_test_folder(toy):
    DATASETS.register("image_folder")(ImageFolder)
    sets = {split: [{"NAME": "image_folder", "ARGS": {"root": split}}] for split in ("TRAIN", "TEST")}
    with pytest.raises(UserError, match="would put one folder in place of"):
        train(toy("DATASETS", sets, "DATASETS.ROOT", "."))


def test_a_stop_iteration_in_a_dataset_is_not_the_end_of_the_data(toy):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(ordered(toy, "stops"))


def test_float_images_pass_unchanged_with_one_warning(toy, caplog):
    assert {int(images.max()) for images, _ in Prefetcher(ordered(toy, "pid"), "cpu")} == {os.getpid()}
    assert caplog.text.count("DATASETS.TRAIN are floats") == 1


def test_datasets_that_split_at_random_agree_on_the_split(toy):
    @DATASETS.register("random_half")
    class RandomHalf(list):
        classes = ("a",)

        def __init__(self, half: int):
            self += torch.randperm(20).chunk(2)[half].tolist()

    halves = [{"NAME": "random_half", "ARGS": {"half": half}} for half in (0, 1)]
    assert sorted(make_data_loader(toy("DATASETS.TRAIN", halves)).dataset) == list(range(20))


def test_torchvisions_rotation_takes_its_usual_argument(toy):
    TRANSFORMS.register("stock_rotation")(v2.RandomRotation)
    rotation = "{NAME: stock_rotation, ARGS: {degrees: 40, interpolation: bilinear}}"
    rotated = next(make_data_loader(toy("INPUT.TRAIN_TRANSFORMS", rotation)))
    assert not torch.equal(rotated.images, next(make_data_loader(toy())).images)


def test_statistics_on_the_scale_of_0_to_1_are_refused(toy):
    with pytest.raises(UserError, match="by 255"):
        make_data_loader(toy("MODEL.PIXEL_MEAN", "[0.485, 0.456, 0.406]", "MODEL.PIXEL_STD", "[0.2, 0.2, 0.2]"))


def test_a_detector_trains_on_padded_images_and_dicts(toy):
    @DATASETS.register("boxes")
    class Boxes(list):
        classes = ("thing",)

        def __init__(self):
            for height, width in ((4, 6), (5, 3)):
                target = {"boxes": torch.tensor([[0.0, 0, width, height]]), "labels": torch.tensor([0])}
                self.append((torch.full((3, height, width), 255, dtype=torch.uint8), target))

    @MODELS.register("corner_finder", task="detection")
    class CornerFinder(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 4)

        def forward(self, images, targets):
            assert images.tensors.shape == (2, 3, 32, 32)
            for image, (height, width), target in zip(images.tensors, images.sizes, targets, strict=True):
                assert target["boxes"].tolist() == [[0, 0, width, height]]
                assert image.count_nonzero() == image[:, :height, :width].count_nonzero() == 3 * height * width
            return {"loss_box": (self.bias - torch.cat([target["boxes"] for target in targets])).square().mean()}

    train(toy("MODEL.NAME", "corner_finder", "DATASETS.TRAIN", "boxes", "DATASETS.TEST", "[]"))
    assert losses()[4] < losses()[1]


@pytest.mark.slow
def test_a_low_limit_on_open_files_is_raised():
    script = (
        "import resource as r; from framework.runtime.open_files import raise_open_file_limit;"
        "r.setrlimit(r.RLIMIT_NOFILE, (64, 1000)); raise_open_file_limit(); print(r.getrlimit(r.RLIMIT_NOFILE))"
    )
    assert python("-c", script, env={"PYTHONPATH": str(REPOSITORY)}).stdout.strip() == "(1000, 1000)"
