"""Nested components, supplied values, and what a plugin's dataset gets by them."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import pytest
import torch
from torch import nn

from framework import (
    DATASETS,
    EVALUATORS,
    MODELS,
    STEPS,
    TRANSFORMS,
    HoldOut,
    ImageFile,
    Supplied,
    UserError,
    make_data_loader,
    train,
)
from framework.eval_only import evaluate
from tests.photos import on_photos, write_photos
from tests.runs import TOY, config, final_weights, losses
from tests.warm_start import warm_python

TOY_PLUGIN = ("PLUGINS", TOY.with_name("toy_plugin.py"))


class Wrapper:
    def __init__(self, inner: Annotated[Any, DATASETS], shift: float = 0):
        self.inner, self.classes, self.shift = inner, inner.classes, shift

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        image, target = self.inner[index]
        if self.shift:
            target["boxes"] += self.shift
        return image, target


class Files:
    classes = ("a", "b")

    def __init__(self, root: Path, holdout: Annotated[HoldOut, Supplied()], split: str = "train"):
        files = sorted(root.glob("train/*/*.jpg"))
        self.files = [files[position] for position in holdout.select(files, split)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return ImageFile(self.files[index]), self.classes.index(self.files[index].parent.name)


def wrapped(name, split, **arguments):
    DATASETS.register("wrapper")(Wrapper)
    return [{"NAME": "wrapper", "ARGS": {"inner": {"NAME": name, "ARGS": {"split": split}}, **arguments}}]


def assert_same_run(*overrides):
    write_photos()
    shutil.rmtree("photos/val")
    common = (*TOY_PLUGIN, "DATASETS.HOLDOUT", 0.3, "DATALOADER.CACHE", True)
    expected = train(on_photos(*common, "OUTPUT_DIR", "a"))
    assert train(on_photos(*common, *overrides, "OUTPUT_DIR", "b")) == expected
    torch.testing.assert_close(final_weights("b"), final_weights("a"), atol=0, rtol=0)
    assert torch.load("b/model_final.pth")["split"] == torch.load("a/model_final.pth")["split"]
    assert Path("b/log.txt").read_text().count("Decoding the") >= 1


def test_get_gives_the_registered_thing_or_the_nearest_name():
    assert issubclass(MODELS.get("classifier"), nn.Module)
    with pytest.raises(UserError, match="Did you mean flip"):
        TRANSFORMS.get("flp")


def test_a_wrapped_dataset_has_the_runs_root_holdout_cache_and_reduced_decoding():
    assert_same_run("DATASETS.TRAIN", wrapped("classification", "train"))


def test_a_subclass_that_passes_its_keywords_on_keeps_the_holdout():
    @DATASETS.register("subclass")
    class Subclass(DATASETS.get("classification")):
        def __init__(self, extra: int = 0, **arguments):
            super().__init__(**arguments)

    write_photos()
    shutil.rmtree("photos/val")
    sizes = [
        len(make_data_loader(on_photos(*TOY_PLUGIN, "DATASETS.TRAIN", n)).dataset)
        for n in ("subclass", "classification")
    ]
    assert sizes[0] == sizes[1] < 10


def test_a_plugins_own_files_are_held_out_cached_and_remembered(monkeypatch):
    DATASETS.register("files")(Files)
    write_photos()
    own = ("DATASETS.TRAIN", "files", "DATASETS.TEST", "[{NAME: files, ARGS: {split: val}}]", "DATASETS.HOLDOUT", 0.3)
    cfg = on_photos(*TOY_PLUGIN, *own, "DATALOADER.CACHE", True, "DATALOADER.NUM_WORKERS", 1)
    train(cfg)
    split = torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"))["split"]
    trained, held = (len(split[side]) // 16 for side in ("trained", "held_out"))
    assert (trained + held, len(make_data_loader(cfg).dataset)) == (10, trained)
    assert held > 0
    monkeypatch.setattr("framework.data.images.decoder.read_image", lambda *_: pytest.fail("It was decoded."))
    next(make_data_loader(on_photos(*TOY_PLUGIN, *own, "DATALOADER.CACHE", True)))


def test_a_wrapped_test_set_is_scored_by_its_index_unless_its_objects_change(blocks):
    seen = []

    @EVALUATORS.register("ids")
    class Ids:
        higher_is_better = ("none",)

        def process(self, predictions, targets):
            seen[-1] += [(target["image_id"], target["boxes"].tolist()) for target in targets]

        def compute(self):
            return {"none": 0}

    for test in (
        [{"NAME": "detection", "ARGS": {"split": "val"}}],
        wrapped("detection", "val"),
        wrapped("detection", "val", shift=1),
    ):
        seen.append([])
        evaluate(blocks("DATASETS.TEST", test, "TEST.EVALUATORS", "ids", "TEST.IMS_PER_BATCH", 1))
    assert seen[1] == seen[0]
    assert [boxes for _, boxes in seen[2]] == [[[value + 1 for value in box] for box in boxes] for _, boxes in seen[0]]


def test_nested_components_of_other_kinds_get_what_the_framework_supplies(toy):
    @TRANSFORMS.register("in_turn")
    def in_turn(sample, steps: list[Annotated[Any, TRANSFORMS]]):
        for step in steps:
            sample = step(sample)
        return sample

    @STEPS.register("with_teacher")
    def with_teacher(model, batch, teacher: Annotated[nn.Module, MODELS], seed: Annotated[int, Supplied("SEED")]):
        assert (teacher.eval()(batch[0]).shape[1], batch[0].shape[-1], seed) == (2, 12, 7)
        return model(*batch)

    write_photos()
    steps = "[{NAME: in_turn, ARGS: {steps: [flip, {NAME: resize}]}}]"
    teacher = "{NAME: with_teacher, ARGS: {teacher: {NAME: classifier, ARGS: {backbone: resnet18}}}}"
    cfg = on_photos(*TOY_PLUGIN, "INPUT.TRAIN_TRANSFORMS", steps, "SOLVER.STEP", teacher, "INPUT.SIZE", 12, "SEED", 7)
    train(cfg)
    saved = config(Path(cfg.OUTPUT_DIR, "config.yaml"))
    assert saved.to_dict()["INPUT"]["TRAIN_TRANSFORMS"][0]["ARGS"]["steps"][0] == {"NAME": "flip", "ARGS": {"p": 0.5}}
    train(saved)  # it is the same run
    changed = steps.replace("flip", "{NAME: flip, ARGS: {p: 1}}")
    with pytest.raises(UserError, match=r"steps\.0\.ARGS\.p was 0\.5"):
        train(config(Path(cfg.OUTPUT_DIR, "config.yaml"), "INPUT.TRAIN_TRANSFORMS", changed))


def test_a_mistake_in_a_nested_component_names_its_whole_key(toy):
    with pytest.raises(UserError, match=r"DATASETS\.TRAIN\.0\.ARGS\.inner\.NAME: no dataset .* Did you mean toy"):
        train(toy("DATASETS.TRAIN", wrapped("tooy", "train")))


def test_a_wrapped_datasets_folder_may_move_on_resume():
    write_photos()
    DATASETS.register("wrapper")(Wrapper)

    def at(folder, steps):
        inner = {"NAME": "classification", "ARGS": {"root": folder}}
        datasets = {"ROOT": "", "TRAIN": [{"NAME": "wrapper", "ARGS": {"inner": inner}}], "TEST": []}
        return on_photos(*TOY_PLUGIN, "DATASETS", datasets, "SOLVER.MAX_ITER", steps, "LOG_INTERVAL", 1)

    train(at("photos", 1))
    Path("photos").rename("moved")
    train(at("moved", 2))
    assert list(losses("output/classify_r18")) == [1, 2]


COLLECTIVES = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
from framework import comm
from framework.distributed.comm import set_dummy_batch

ROWS = torch.arange(10.0).view(5, 2)
SLICES = slice(0, 3), slice(3, 5), slice(0, 1)  # the last rank has a dummy image

def loss_of(rows, rank):
    return ((rows @ rows.T).sin() * (rank + 1)).sum()

def main(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=3)
    set_dummy_batch(rank == 2)
    own, whole = ROWS[SLICES[rank]].clone().requires_grad_(), ROWS.clone().requires_grad_()
    gathered = comm.all_gather(own)
    assert torch.equal(gathered, ROWS)
    loss_of(gathered, rank).backward()
    sum(loss_of(whole, each) for each in range(3)).backward()
    torch.testing.assert_close(own.grad, whole.grad[SLICES[rank]] * (rank != 2))
    assert [comm.all_reduce(torch.tensor(rank + 1.0), op) for op in ("sum", "mean", "max", "min")] == [6, 2, 3, 1]
    assert (comm.broadcast({"rank": rank}, 1), comm.broadcast(torch.tensor(rank), 2)) == ({"rank": 1}, 2)
    comm.barrier()

if __name__ == "__main__":
    mp.start_processes(main, nprocs=3, start_method="fork")
"""


@pytest.mark.slow
def test_all_gather_takes_uneven_sizes_leaves_out_a_dummy_and_gives_the_gradients_of_one_process(tmp_path):
    Path("collectives.py").write_text(COLLECTIVES)
    result = warm_python("collectives.py", tmp_path / "store")
    assert result.returncode == 0, result.stdout
