from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision import tv_tensors

from framework import DATASETS, MODELS, TASKS, TRANSFORMS, Prefetcher, Task, UserError, make_data_loader, train
from framework.data.inverse_transform import InverseTransform
from tests.photos import on_photos, photo, write_photos
from tests.runs import (
    REPOSITORY,
    TOY,
    assert_equals_one_process,
    config,
    final_weights,
    losses,
    results,
    sabotage,
    train_net,
)
from tests.small_files import write_cifar10

PLUGIN = Path(__file__).with_name("brightness_plugin.py")
BRIGHTNESS = (
    *("PLUGINS", PLUGIN, "MODEL.NAME", "meter", "DATASETS.TRAIN", "noise", "DATASETS.TEST", "noise"),
    *("SOLVER.CHECKPOINT_PERIOD", 2, "INPUT.TRAIN_TRANSFORMS", "flip"),
)


@pytest.fixture
def plain(toy):
    """The config of a model on the bare Task, whose dataset repeats one sample."""
    TASKS.register("plain")(Task)
    MODELS.register("plain", task="plain")(nn.Identity)

    def make(sample, *overrides):
        DATASETS.register("repeated")(lambda: [sample] * 4)
        return toy("MODEL.NAME", "plain", "DATASETS.TRAIN", "repeated", "DATASETS.TEST", [], *overrides)

    return make


def test_a_task_with_a_float_target_learns(toy):
    assert len(PLUGIN.read_text().splitlines()) < 40
    assert train(toy(*BRIGHTNESS, "SOLVER.MAX_EPOCHS", 12, "SOLVER.LR_SCHEDULER", "cosine"))["error"] < 0.05


@pytest.mark.slow
def test_it_accumulates_on_two_processes_and_resumes_exactly(toy):
    command = ("--config", TOY, "--num-procs", 2, *BRIGHTNESS, "SOLVER.MICRO_BATCH", 2)
    train_net(*command)
    assert_equals_one_process(toy(*BRIGHTNESS, "OUTPUT_DIR", "one"))
    killed = (*command, "OUTPUT_DIR", "killed", *map(str, sabotage("raise", 7, marker="marker")))
    train_net(*killed, status=1)
    assert "Resuming at step 6" in train_net(*killed)
    torch.testing.assert_close(final_weights("killed"), final_weights(), atol=0, rtol=0)
    assert (losses("killed"), results("killed")) == (losses(), results())


@pytest.mark.parametrize("data", ["photos", "cifar10"])
def test_a_copy_of_the_classification_task_gives_the_same_run(toy, data):
    source, copy = REPOSITORY / "framework" / "classification", Path(f"copy_for_{data}")
    copy.mkdir()
    for name in ("task.py", "commands.py", "mistakes.py"):
        text = (source / name).read_text().replace('TASKS.register("classification")', f'TASKS.register("{data}")')
        assert "from framework." not in text
        (copy / name).write_text(text.replace("Classification", "Sorting"))
    (copy / "__init__.py").write_text(
        "from framework import MODELS\nfrom . import task\n"
        f'MODELS.register("toy_for_the_copy", task="{data}", channels_last=True)(MODELS.get("toy_net"))\n'
    )
    write_photos() if data == "photos" else write_cifar10(data)
    common = ("PLUGINS", TOY.with_name("toy_plugin.py"), "DATASETS.ROOT", data)
    common += () if data == "photos" else ("INPUT", {"TRAIN_TRANSFORMS": ["shift", "flip"], "TEST_TRANSFORMS": []})
    train(on_photos(*common, "OUTPUT_DIR", "a"))
    train(on_photos(*common, "PLUGINS", copy, "MODEL.NAME", "toy_for_the_copy", "OUTPUT_DIR", "b"))
    torch.testing.assert_close(final_weights("b"), final_weights("a"), atol=0, rtol=0)
    assert (losses("b"), results("b")) == (losses("a"), results("a"))
    assert Path("b/worst_images.json").read_bytes() == Path("a/worst_images.json").read_bytes()


def test_a_model_for_an_unknown_task_is_refused_by_name(toy):
    MODELS.register("typo", task="detektion")(nn.Identity)
    with pytest.raises(UserError, match="Did you mean detection"):
        train(toy("MODEL.NAME", "typo"))


def test_a_mask_follows_its_image_and_the_rest_is_stacked(plain):
    pixels = torch.randint(2, (6, 8), dtype=torch.uint8)
    target = {"mask": tv_tensors.Mask(pixels), "weight": 0.5, "vector": torch.ones(6, 8).tril(), "name": "a"}
    moves = [{"NAME": "flip", "ARGS": {"p": 1}}, {"NAME": "shift", "ARGS": {"pixels": 2}}]
    images, targets = next(make_data_loader(plain((pixels.repeat(3, 1, 1), target), "INPUT.TRAIN_TRANSFORMS", moves)))
    assert torch.equal(targets["mask"], images[:, 0])
    assert not torch.equal(targets["mask"][0], pixels)
    assert torch.equal(targets["vector"], target["vector"].expand(4, 6, 8))
    assert (targets["weight"].tolist(), targets["name"]) == ([0.5] * 4, ["a"] * 4)


@pytest.mark.parametrize("cache", [False, True])
def test_an_image_file_with_a_mask_is_not_shrunk_ahead_of_it(plain, cache):
    photo(200, 160).save("a.jpg")
    mask = torch.zeros(160, 200, dtype=torch.uint8).index_fill_(1, torch.arange(50), 1)
    overrides = ("INPUT.TRAIN_TRANSFORMS", "resize", "INPUT.SIZE", [16, 20], "DATALOADER.CACHE", cache)
    images, masks = next(make_data_loader(plain((Path("a.jpg"), tv_tensors.Mask(mask)), *overrides)))
    assert (images.shape, masks[0].sum(1).tolist()) == ((4, 3, 16, 20), [5] * 16)


def test_batch_transforms_are_refused_for_a_target_that_follows_the_image(plain):
    sample = torch.zeros(3, 4, 4, dtype=torch.uint8), tv_tensors.Mask(torch.zeros(4, 4))
    with pytest.raises(UserError, match="would leave boxes and masks"):
        next(make_data_loader(plain(sample, "INPUT.BATCH_TRANSFORMS", "flip")))


def test_each_view_is_transformed_normalised_and_split(plain):
    views = tuple(torch.full((3, 10, 10), value, dtype=torch.uint8) for value in (10, 30))
    pixels = ("MODEL.PIXEL_MEAN", [20] * 3, "MODEL.PIXEL_STD", [10] * 3, "INPUT.SIZE", 4)
    loader = make_data_loader(plain((views, 1), "INPUT.TRAIN_TRANSFORMS", "resize", *pixels))
    (first, second), labels = loader.dataset.task.split(*next(Prefetcher(loader, "cpu")), slice(1, 3))
    assert torch.equal(torch.stack([-first, second]), torch.ones(2, 2, 3, 4, 4))
    assert labels.tolist() == [1, 1]


def test_a_subclass_that_prepares_samples_itself_gets_no_shortcut(toy):
    @TASKS.register("zeroed")
    class Zeroed(TASKS.get("classification")):
        def after_transforms(self, sample, info):
            return sample[0], 0

    MODELS.register("for_zeroed", task="zeroed")(nn.Identity)
    write_cifar10("c")
    cfg = config("cifar10_cnn", "MODEL.NAME", "for_zeroed", "DATASETS.ROOT", "c", "DATALOADER.NUM_WORKERS", 0)
    assert not next(make_data_loader(cfg)).targets.any()


def test_dense_maps_come_back_to_the_images_own_pixels():
    ramp = torch.arange(40.0).expand(1, 30, 40) + 100 * torch.arange(30.0)[:, None]
    sample = TRANSFORMS.get("resize")((tv_tensors.Image(ramp), InverseTransform.probe((30, 40))), [60, 120])
    image, probe = TRANSFORMS.get("center_crop")(sample, [48, 96], fraction=0.8)
    back = InverseTransform.from_probe(probe, (30, 40)).maps(image.as_subclass(torch.Tensor), (48, 96))
    torch.testing.assert_close(back[:, 4:-4, 5:-5], ramp[:, 4:-4, 5:-5], atol=0.01, rtol=0)


MERGING = """
from framework import EVALUATORS
from framework.distributed import comm

original = comm.gather_object

def only_small(value):
    assert not isinstance(value, tuple), "predictions travelled"
    return original(value)

comm.gather_object = only_small

@EVALUATORS.register("counts")
class Counts:
    higher_is_better = ("all",)
    def __init__(self):
        self.own = self.others = 0
    def process(self, predictions, targets):
        self.own += len(targets)
    def state_dict(self):
        return self.own
    def merge(self, state):
        self.others += state
    def compute(self):
        return {"all": self.own + self.others, "own": self.own}
"""


@pytest.mark.slow
def test_an_evaluator_that_merges_keeps_predictions_on_their_ranks():
    Path("merging.py").write_text(MERGING)
    counted = ("PLUGINS", "merging.py", "TEST.EVALUATORS", "counts", "SOLVER.MAX_ITER", 1)
    train_net("--config", TOY, "--num-procs", 2, *BRIGHTNESS, *counted)
    assert results() == {"all": 23, "own": 12}
