"""DATASETS.STREAMS, and a folder of images without labels."""

import shutil
from pathlib import Path
from typing import Annotated

import pytest
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.reliability.kills import differences
from framework import DATASETS, STEPS, HoldOut, Prefetcher, Supplied, UserError, build_model, make_data_loader, train
from framework.config.derived import scaled
from framework.distributed import comm
from framework.engine.grad_accumulation import micro_batches
from framework.resolve import resolve_config
from tests.dataset_files import write, write_image
from tests.digits import command, on_digits, write_digits
from tests.photos import write_photos
from tests.runs import REPOSITORY, TOY, assert_equals_one_process, config, final_weights, sabotage, train_net

STEP = """
from framework import STEPS

@STEPS.register("with_extra")
def with_extra(model, batch):
    return {**model(*batch), "loss_extra": model(*batch.streams["extra"])["loss_cls"]}
"""


def stream(images=10, **keys):
    extra = {"DATASETS": [{"NAME": "toy", "ARGS": {"length": 13, "seed": 2}}], "IMS_PER_BATCH": images, **keys}
    return "DATASETS.STREAMS", {"extra": extra}


@pytest.fixture(scope="module")
def two_losses(tmp_path_factory):
    (plugin := tmp_path_factory.getbasetemp() / "two_losses.py").write_text(STEP)
    return "PLUGINS", str(plugin), "SOLVER.STEP", "with_extra"


@pytest.fixture
def looking():
    """A step that reads the stream `folder`, and makes nothing of it."""
    STEPS.register("looks")(lambda model, batch: batch.streams["folder"] and model(*batch))
    return "SOLVER.STEP", "looks"


def rows(images):
    return [image.numpy().tobytes() for image in images]


def test_every_batch_is_full_and_each_stream_goes_through_its_own_epochs(toy):
    loader = make_data_loader(toy(*stream(4)))
    batches = list(loader)
    assert (loader.iters_per_epoch, len(batches)) == (5, 20)
    assert {(len(each.images), len(each.streams["extra"].images)) for each in batches} == {(5, 4)}
    assert len({row for each in batches[:5] for row in rows(each.images)}) == 21
    for start in (0, 4):
        assert len({row for each in batches[start : start + 4] for row in rows(each.streams["extra"].images)}) == 13


def test_a_run_takes_the_steps_of_a_plain_loop(toy, two_losses):
    cfg = toy(*stream(TRANSFORMS=["flip"]), *two_losses, "SOLVER.MAX_ITER", 7)
    model = build_model(cfg)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for batch in make_data_loader(cfg):
        optimizer.zero_grad()
        for images, labels in (batch, batch.streams["extra"]):
            mean, std = (torch.tensor(each).view(3, 1, 1) for each in (cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD))
            model((images - mean) / std, labels)["loss_cls"].backward()
        optimizer.step()
    train(toy(*stream(TRANSFORMS=["flip"]), *two_losses, "SOLVER.MAX_ITER", 7, "SOLVER.MICRO_BATCH", 2))
    torch.testing.assert_close(final_weights(), model.state_dict(), atol=1e-5, rtol=0, check_stride=False)


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_and_micro_batches_cut_each_stream_in_the_main_ones_proportions(toy, monkeypatch, world_size):
    cfg = toy(*stream(TRANSFORMS=["shift"]), "SOLVER.MAX_ITER", 6)
    whole, by_rank = list(make_data_loader(cfg)), []
    for rank in range(world_size):
        loader = make_data_loader(cfg)
        with monkeypatch.context() as patch:
            patch.setattr(comm, "world_size", lambda: world_size)
            patch.setattr(comm, "rank", lambda rank=rank: rank)
            batches = list(loader)
        by_rank.append([[part for part, _ in micro_batches(batch, 2)] for batch in batches])
    for step, expected in enumerate(whole):
        parts = [part for batches in by_rank for part in batches[step]]
        extras = [part.streams["extra"] for part in parts]
        assert [(each.size, each.weight) for each in extras] == [(2 * each.size, each.weight) for each in parts]
        assert rows(torch.cat([each.images[: each.size] for each in extras])) == rows(expected.streams["extra"].images)


@pytest.mark.parametrize(("images", "fits"), [(3, True), (9, True), (4, False)])
def test_sizes_that_cannot_be_split_alike_are_refused_before_the_run(toy, images, fits):
    cfg = toy(*stream(images), "SOLVER.IMS_PER_BATCH", 6, "SOLVER.MICRO_BATCH", 2)
    if fits:
        assert [len(part.streams["extra"].images) for part, _ in micro_batches(next(make_data_loader(cfg)), 2)] == [
            images // 3
        ] * 3
    else:
        with pytest.raises(UserError, match="Give a multiple of 3"):
            make_data_loader(cfg)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "strategy"), [(3, "ddp"), (2, "fsdp")])
def test_several_processes_get_the_weights_of_one(toy, two_losses, count, strategy):
    settings = (*stream(), *two_losses, "SOLVER.MAX_ITER", 6)
    train_net(
        "--config", TOY, "--num-procs", count, *settings, "SOLVER.MICRO_BATCH", 1, "DISTRIBUTED.STRATEGY", strategy
    )
    assert_equals_one_process(toy(*settings, "OUTPUT_DIR", "one"))


def test_it_resumes_exactly_and_refuses_a_changed_stream(toy, two_losses):
    settings = (*stream(TRANSFORMS=["shift"]), *two_losses, *sabotage("raise", 8, marker="marker"))
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    with pytest.raises(UserError, match=r"STREAMS.extra.IMS_PER_BATCH was 10, and is now 5"):
        train(toy(*settings, "DATASETS.STREAMS.extra.IMS_PER_BATCH", 5))
    train(config("output/toy/config.yaml", "DATALOADER.NUM_WORKERS", 1))
    train(toy(*settings, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


def test_a_stream_is_dropped_by_null_and_scaled_with_the_batch(toy):
    assert toy(*stream(), "DATASETS.STREAMS.extra", "null").DATASETS.STREAMS == {}
    assert toy(*stream(), "DATASETS.STREAMS", "{}").DATASETS.STREAMS == {}
    with pytest.raises(UserError, match=r"Did you mean DATASETS.STREAMS.extra.TRANSFORMS"):
        toy(*stream(TRANSFORM=[]))
    assert scaled(toy(*stream(), "SOLVER.SCALE_WITH_WORLD_SIZE", "batch"), 3).DATASETS.STREAMS.extra.IMS_PER_BATCH == 30


def test_a_streams_labels_are_joined_by_name():
    write_digits()
    write_digits("more", "c", 4, seed=1)
    more = {"DATASETS": [{"NAME": "classification", "ARGS": {"root": "more"}}]}
    own = [{"NAME": "classification", "ARGS": {"root": "digits"}}]
    data = ("DATASETS", {"ROOT": "", "TRAIN": own, "TEST": [], "STREAMS": {"more": more}})
    write_digits("more", "b", 4, seed=1)
    assert set(next(make_data_loader(on_digits(*data))).streams["more"].targets.tolist()) == {1, 2}
    write_digits("more", "z", 4, seed=1)
    with pytest.raises(UserError, match="does not declare: 'z'"):
        make_data_loader(on_digits(*data))


def unlabelled(transforms=(), **arguments):
    folder = {"NAME": "unlabelled", "ARGS": arguments}
    return "DATASETS.STREAMS", {"folder": {"DATASETS": [folder], "TRANSFORMS": list(transforms)}}


def test_an_unlabelled_folder_has_none_of_the_held_out_images_under_any_name():
    write_digits()
    shutil.copytree("digits", "pool/2024")
    write_image("pool/żółw 1.PNG", 28, 28)
    Path("pool/._junk.png").write_text("junk")
    loader = make_data_loader(resolve_config(on_digits(*unlabelled(images="pool"))))
    trained, pool = loader.dataset, loader.dataset.streams["folder"]
    assert len(pool) == len(trained) + 1 < 60
    assert {trained[n][0].tobytes() for n in range(len(trained))} < {pool[n][0].tobytes() for n in range(len(pool))}
    images, targets = next(loader).streams["folder"]
    assert (images.shape, targets) == ((16, 1, 28, 28), [None] * 16)


def test_the_data_folder_itself_serves_without_its_test_and_validation_splits(toy):
    write_photos()
    write_image("photos/test/a/1.jpg")
    loader = make_data_loader(toy(*unlabelled(["resize"]), "DATASETS.ROOT", "photos"))
    pool = loader.dataset.streams["folder"]
    assert [Path(pool.describe(n)).parent.parent.name for n in range(len(pool))] == ["train"] * 10


def pool_of(cfg):
    pool = make_data_loader(resolve_config(cfg)).dataset.streams["folder"]
    return {Path(pool.describe(n)).relative_to(Path.cwd()) for n in range(len(pool))}


@pytest.mark.parametrize("arguments", [{}, {"images": "voc/JPEGImages"}])
def test_a_test_split_that_only_the_annotations_tell_is_left_out(arguments):
    Path("voc/JPEGImages").mkdir(parents=True)
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for number, split in enumerate(("train", "val", "test")):
        Image.new("RGB", (20, 20), (80 * number, 0, 0)).save(f"voc/JPEGImages/{number}.jpg")
        content = f"<filename>{number}.jpg</filename><object><name>a</name>{box}</object>"
        write(f"voc/Annotations/{number}.xml", f"<annotation>{content}</annotation>")
        write(f"voc/ImageSets/Main/{split}.txt", str(number))
    cfg = config("fcos_r18_small", "DATASETS.ROOT", "voc", "MODEL.BACKBONE.WEIGHTS", "", *unlabelled(**arguments))
    assert pool_of(cfg) == {Path("voc/JPEGImages/0.jpg")}


def test_split_folders_with_longer_names_are_left_out(toy):
    for seed, split in enumerate(("seg_train", "seg_test")):
        write_digits(f"scenes/{split}", count=2, seed=seed)
    assert pool_of(toy(*unlabelled(), "DATASETS.ROOT", "scenes")) == set(Path("scenes/seg_train").rglob("*.png"))


@pytest.mark.parametrize("holds_out", [True, False])
def test_the_test_images_of_a_plugin_that_has_no_file_name_are_left_out(holds_out):
    write_digits(classes="a")
    files = sorted(Path("digits").rglob("*.png"))

    @DATASETS.register("nameless")
    class Flat(list):
        classes = ("a",)

        def __init__(self, holdout: Annotated[HoldOut, Supplied()], split: str):
            if holds_out:
                super().__init__((Image.open(files[n]).copy(), 0) for n in holdout.select(files, split))
            else:
                super().__init__((file, 0) for file in (files[:5] if split == "val" else files[5:]))

    data = {
        key: [{"NAME": "nameless", "ARGS": {"split": split}}] for key, split in (("TRAIN", "train"), ("TEST", "val"))
    }
    cfg = on_digits("DATASETS", data, *unlabelled())
    assert len(pool_of(cfg)) == len(make_data_loader(cfg).dataset) < 20


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS"])
def test_weights_remember_their_unlabelled_images(looking, key):
    write_digits()
    small = ("MODEL", {"NAME": "classifier", "BACKBONE.NAME": "two_layers"}, "SOLVER.MAX_ITER", 1)
    small += ("MODEL.PIXEL_MEAN", [0] * 3, "MODEL.PIXEL_STD", [255] * 3)
    plugins = ("PLUGINS", [str(TOY.with_name("toy_plugin.py")), str(REPOSITORY / "tests/projects/methods_plugin.py")])
    first = ("DATASETS", {"TRAIN": ["shapes"], "TEST": []}, *unlabelled(), *looking)
    train(on_digits(*plugins, *small, *first))
    with pytest.raises(UserError, match="the weights have been trained on its images"):
        train(on_digits(*plugins, *small, key, "run/model_final.pth", "OUTPUT_DIR", "second"))


def test_a_step_that_reads_a_missing_stream_is_told_which_there_are(toy, two_losses):
    write_photos()
    with pytest.raises(UserError, match=r"the stream 'extra', but DATASETS.STREAMS has none"):
        train(toy(*two_losses))
    with pytest.raises(UserError, match=r"DATASETS.STREAMS has \['folder'\]"):
        train(toy(*two_losses, *unlabelled(["resize"], images="photos")))


def test_a_new_unlabelled_image_stops_a_resume(looking):
    write_digits()
    write_digits("pool", seed=1)
    train(on_digits(*unlabelled(images="pool"), *looking))
    write_image("pool/new.png", 28, 28)
    with pytest.raises(UserError, match=r"DATASETS.STREAMS differ"):
        train(on_digits(*unlabelled(images="pool"), *looking, "SOLVER.MAX_ITER", 8))


def test_a_classifier_refuses_it_as_its_training_set():
    write_digits()
    with pytest.raises(UserError, match=r"has no labels.*DATASETS.STREAMS"):
        train(on_digits("DATASETS.TRAIN", "unlabelled", "DATASETS.TEST", []))


def test_a_detector_gets_padded_views_of_unlabelled_images(blocks):
    write_photos()
    transforms = ["resize_short_side", {"NAME": "views", "ARGS": {"each": [[], ["color_jitter"]]}}]
    loader = make_data_loader(blocks(*unlabelled(transforms, images="photos"), "DATALOADER.NUM_WORKERS", 1))
    batch = next(batches := Prefetcher(loader, "cpu"))
    batches.close()
    (weak, strong), targets = micro_batches(batch, 1, loader.dataset.task.split)[1][0].streams["folder"]
    assert (weak.sizes, targets) == (strong.sizes, [None])
    assert weak.tensors.shape[2:] == tuple(side + -side % 32 for side in weak.sizes[0])
    assert weak.tensors.is_floating_point()


def test_mixup_passes_the_mixed_batch_and_its_streams_to_any_step(toy):
    seen = []

    @STEPS.register("counting")
    class Counting:
        calls = 0

        def __call__(self, model, batch):
            self.calls += 1
            seen.append((self.calls, batch[1].shape, len(batch.streams["extra"][0])))
            return {"loss": functional.cross_entropy(model.head(model.backbone(batch[0])), batch[1])}

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    for length in (2, 3):
        train(
            toy(*stream(), "SOLVER.STEP", {"NAME": "cutmix", "ARGS": {"step": "counting"}}, "SOLVER.MAX_ITER", length)
        )
    assert seen == [(calls, (5, 3), 10) for calls in (1, 2, 3)]


@pytest.mark.slow
def test_check_model_and_profile_give_the_step_its_streams(two_losses):
    assert command("check-model", "--config", TOY, *stream(), *two_losses) == 0
    assert command("profile", "--config", TOY, "--seconds", 0.01, *stream(), *two_losses) == 0


@pytest.mark.parametrize("step", ["train_step", "mixup"])
@pytest.mark.parametrize("micro_batch", [0, 2])
def test_a_stream_that_no_built_in_step_reads_is_refused(toy, step, micro_batch):
    with pytest.raises(UserError, match=r"STREAMS has 'extra', which SOLVER\.STEP does not read"):
        train(toy(*stream(), "SOLVER.STEP", step, "SOLVER.MICRO_BATCH", micro_batch))


@pytest.mark.parametrize(("first_read", "warnings"), [(1, []), (2, ["first step"]), (9, ["first step", "No step"])])
@pytest.mark.parametrize("read", [lambda each: each["extra"], lambda each: each.get("extra"), dict])
def test_a_plugins_step_may_read_a_stream_late_and_is_warned_until_then(toy, first_read, warnings, read):
    calls = []

    @STEPS.register("reads_late")
    def reads_late(model, batch):
        calls.append("extra" in batch.streams)
        if len(calls) > 3 * (first_read - 1):  # a step is three micro-batches
            read(batch.streams)
        return model(*batch)

    train(toy(*stream(), "SOLVER", {"STEP": "reads_late", "MAX_ITER": 2, "MICRO_BATCH": 2}))
    log = Path("output/toy/log.txt").read_text()
    assert [text for text in ("first step", "No step") if text in log] == warnings
