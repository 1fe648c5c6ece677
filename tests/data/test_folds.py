"""DATASETS.FOLDS: every image is held out once, with its near copies, and never by weights that have seen it."""

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch

from framework import DATASETS, HoldOut, ImageFile, Supplied, UserError, train
from framework.eval_only import evaluate
from framework.resolve import resolve_config
from framework.run import Run
from tests.data.test_near_copies import pan, photo, save, versions
from tests.digits import on_digits, write_digits
from tests.runs import config, final_weights, losses, sabotage


def fold(number, folds=3):
    return "DATASETS.FOLDS", folds, "DATASETS.FOLD", number


def sides(cfg):
    """The files that a run would train on, and those of each of its test sets."""
    run = Run(resolve_config(cfg), None, 1)
    _, validator = run.prepare_hooks(None)
    validator.close()
    evaluation, _ = run._build_evaluation(run.dataset.vocabulary, run.earlier_split)
    datasets = (run.dataset, *(each.dataset for each in evaluation.sets))
    return [{Path(each.describe(index)) for index in range(len(each))} for each in datasets]


def partition(make_config, files, folds=3):
    """Returns the folds, once it has checked that they and their training sets divide up `files`."""
    files, parts = {Path(file).absolute() for file in files}, []
    for number in range(folds):
        kept, held = sides(make_config(*fold(number, folds)))
        assert kept == files - held
        parts.append(held)
    assert sorted(file for part in parts for file in part) == sorted(files)
    return parts


def test_folds_are_even_in_every_class_and_go_by_content_and_the_holdouts_seed():
    for name, count in zip("abcd", (1, 4, 8, 21), strict=True):
        write_digits(classes=name, count=count)
    parts = partition(on_digits, Path("digits").rglob("*.png"))
    for name in "abcd":
        assert np.ptp([sum(file.parent.name == name for file in part) for part in parts]) <= 1
    assert np.ptp(list(map(len, parts))) <= 1

    assert sides(on_digits(*fold(1), "SEED", 7, "DATASETS.HOLDOUT", 0))[1] == parts[1]
    assert sides(on_digits(*fold(1), "DATASETS.HOLDOUT_SEED", 1))[1] != parts[1]
    content = {file.read_bytes() for file in parts[1]}
    for number, file in enumerate(sorted(Path("digits").rglob("*.png"), reverse=True)):
        file.rename(file.with_name(f"renamed_{number}.png"))
    assert {file.read_bytes() for file in sides(on_digits(*fold(1)))[1]} == content


def held_by_fold(paths, folds):
    return [HoldOut(1 / folds, folds=folds, fold=number).select(paths, "val") for number in range(folds)]


def test_copies_near_copies_and_clips_are_each_in_one_fold():
    families = [versions(seed) for seed in range(4)] + [pan(photo(seed, 128), 8) for seed in (10, 11)]
    families += [[photo(seed)] * 2 for seed in (20, 21)] + [[photo(seed)] for seed in range(30, 40)]
    paths, owners = save([each for family in families for each in family]), np.repeat(range(18), [*map(len, families)])
    for seed in range(3):
        photo(50 + seed).save(path := Path("d", f"augmented_jpg.rf.{seed}abc.png"))
        paths, owners = [*paths, path], np.append(owners, 18)
    parts = held_by_fold(paths, 4)
    assert sorted(position for part in parts for position in part) == list(range(len(paths)))
    assert Counter(owner for part in parts for owner in set(owners[part])) == dict.fromkeys(range(19), 1)
    assert np.ptp(list(map(len, parts))) <= 1


def test_one_long_clip_is_cut_into_a_stretch_for_each_fold():
    parts = held_by_fold(save(pan(photo(0, 160), 60), is_shuffled=False), 4)
    assert sorted(parts) == np.arange(60).reshape(4, 15).tolist()


def test_more_folds_than_different_images_are_refused():
    with pytest.raises(UserError, match="too few different images for 3 folds: 2"):
        held_by_fold(save([*versions(0)[:3], *versions(1)[:3]]), 3)


def test_a_detectors_folds_are_of_its_training_split(blocks):
    training, validation = sides(blocks())
    assert not validation & set().union(*partition(blocks, training))


def test_tags_and_a_plugins_dataset_have_folds():
    write_digits(count=4)
    files = sorted(Path("digits").rglob("*.png"))
    rows = [f"{file.relative_to('digits')},{number % 2},{int(number % 3 > 0)}" for number, file in enumerate(files)]
    Path("digits/labels.csv").write_text("\n".join(["file,odd,round", *rows]))
    tags = ("DATASETS.ROOT", "digits/labels.csv", "MODEL.BACKBONE.WEIGHTS", "", "MODEL.DEVICE", "cpu")
    partition(lambda *own: config("multi_label_r18", *tags, "DATALOADER.NUM_WORKERS", 0, *own), files)

    @DATASETS.register("listed")
    class Listed:
        classes = ("only",)

        def __init__(self, root: Path, holdout: Annotated[HoldOut, Supplied()], split: str = "train"):
            self.files = [files[position].absolute() for position in holdout.select(files, split)]

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return ImageFile(self.files[index]), 0

        def file_name(self, index):
            return self.files[index]

    data = {"TRAIN": ["listed"], "TEST": [{"NAME": "listed", "ARGS": {"split": "val"}}]}
    partition(lambda *own: on_digits("DATASETS", data, *own), files)


def scored_images(folder):
    return int(np.sum(json.loads(Path(folder, "confusion_matrix.json").read_text())["counts"]))


def write_splits():
    for seed, (split, count) in enumerate({"train": 9, "val": 2, "test": 1}.items()):
        write_digits(f"digits/{split}", count=count, seed=seed)


def entry(split, **more):
    return {"NAME": "classification", "ARGS": {"split": split, **more}}


def test_a_validation_split_is_left_for_a_last_check():
    write_splits()
    parts = partition(on_digits, Path("digits/train").rglob("*.png"))
    results = train(on_digits(*fold(1)))
    for file in parts[0]:  # a new run would now have other folds
        file.unlink()
    assert evaluate(on_digits()) == results
    assert scored_images("run/eval") == 9
    for given in (on_digits("DATASETS.FOLDS", 0), config("run/config.yaml", "DATASETS.FOLDS", 0)):
        evaluate(given)
        assert scored_images("run/eval") == 6


def test_other_test_sets_and_a_validation_split_that_is_trained_on_stay_whole():
    write_splits()
    shutil.copytree("digits", "other")
    own = {"root": "digits"}
    data = {
        "ROOT": "",
        "TRAIN": [entry("train", **own), entry("val", **own)],
        "TEST": [entry("val", **own), entry("test", **own), entry("val", root="other")],
    }
    assert list(map(len, sides(on_digits("DATASETS", data, *fold(0))))) == [18 + 6, 9, 3, 6]


def test_a_fold_that_another_split_would_train_on_is_refused():
    write_splits()
    shutil.copytree("digits/train", "digits/trainval")
    shutil.copytree("digits/val", "digits/trainval", dirs_exist_ok=True)
    with pytest.raises(UserError, match="of the fold that is held out would be trained on"):
        sides(on_digits("DATASETS", {"TRAIN": [entry("trainval")], "TEST": [entry("val")]}, *fold(0)))


def test_a_fold_resumes_bit_for_bit_and_as_no_other_fold():
    write_digits(count=9)
    own = (*fold(2), "LOG_INTERVAL", 1)
    calm = train(on_digits(*own, "OUTPUT_DIR", "calm"))
    stopping = (*own, *sabotage("raise", 5, marker="stopped"), "SOLVER.CHECKPOINT_PERIOD", 3)
    with pytest.raises(ZeroDivisionError):
        train(on_digits(*stopping))
    with pytest.raises(UserError, match=r"DATASETS\.FOLD was 2, and is now 1"):
        train(on_digits(*stopping, *fold(1)))
    assert train(on_digits(*stopping)) == calm
    assert losses("run") == losses("calm")
    torch.testing.assert_close(final_weights("run"), final_weights("calm"), rtol=0, atol=0)


def test_no_fold_has_an_image_that_the_starting_weights_were_trained_on():
    write_digits(count=9)
    tuned = ("MODEL.WEIGHTS", "run/model_final.pth", "OUTPUT_DIR", "tuned")
    trained, held = sides(on_digits(*fold(0)))
    train(on_digits(*fold(0)))
    assert sides(on_digits(*tuned, *fold(0)))[1] == held
    with pytest.raises(UserError, match="have been trained on all of fold 1"):
        sides(on_digits(*tuned, *fold(1)))

    write_digits(count=9, seed=1)
    unseen = {file.absolute() for file in Path("digits").rglob("*.png")} - trained
    assert sorted(file for number in range(3) for file in sides(on_digits(*tuned, *fold(number)))[1]) == sorted(unseen)


def test_weights_that_were_trained_on_the_whole_training_split_are_refused_even_if_it_is_renamed():
    write_splits()
    train(on_digits())
    tuned = ("MODEL.WEIGHTS", "run/model_final.pth", "OUTPUT_DIR", "tuned", *fold(0))
    shutil.copytree("digits", "renamed")
    for root in ("digits", "renamed"):
        with pytest.raises(UserError, match="trained on this data's whole training split"):
            sides(on_digits(*tuned, "DATASETS.ROOT", root))
    write_digits("other", seed=5, count=3)
    assert len(sides(on_digits(*tuned, "DATASETS.ROOT", "other"))[1]) == 3


def test_a_damaged_image_is_in_no_fold():
    write_digits(count=40)
    Path("digits/a/empty.png").touch()
    assert sum(len(sides(on_digits(*fold(number)))[1]) for number in range(3)) == 120


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("DATASETS.FOLDS", 1), "needs at least 2 folds"),
        (fold(3), r"DATASETS\.FOLD is 3, but DATASETS\.FOLDS is 3"),
        (("DATASETS.FOLD", 1), r"DATASETS\.FOLD is 1, but DATASETS\.FOLDS is 0"),
        (fold(0), "needs a test set with `split: val`"),
        ((*fold(0), "DATASETS.TEST", []), "needs a test set with `split: val`"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(toy, overrides, message):
    with pytest.raises(UserError, match=message):
        train(toy(*overrides))
