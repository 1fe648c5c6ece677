"""Near copies stay on one side of a hold-out, and images that are merely alike do not count as such."""

import gzip
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from framework import HoldOut, train
from framework.annotations import holdout, near_copies
from framework.annotations.content import image_hashes
from framework.annotations.image_groups import group_images
from framework.annotations.overlap import describe_near_overlap
from framework.annotations.trained_split import Split
from framework.data.datasets.holdout import _index_of
from framework.eval_only import evaluate
from tests.digits import command, on_digits

RESIZED = ("INPUT.TRAIN_TRANSFORMS", "resize", "INPUT.TEST_TRANSFORMS", "resize")


def on_photos(*overrides):
    return on_digits(*RESIZED, *overrides)


def photo(seed, width=96, height=64):
    """Blobs of two sizes."""
    noise = np.random.default_rng(seed)
    layers = (noise.integers(0, 256, (height // cell, width // cell, 3), dtype=np.uint8) for cell in (16, 4))
    return Image.blend(*(Image.fromarray(each).resize((width, height), Image.BICUBIC) for each in layers), 0.3)


def drawing(seed):
    """Four shapes on a plain ground."""
    draw, image = random.Random(seed), Image.new("RGB", (64, 48), (120, 120, 120))
    for left in range(8, 56, 12):
        top, side = draw.randint(0, 30), draw.randint(8, 16)
        paint = draw.choice([ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle])
        paint((left, top, left + side, top + side), draw.choice(["red", "blue"]), "black")
    return image


def pan(scene, frames, step=1):
    return [scene.crop((step * frame, 0, step * frame + scene.height, scene.height)) for frame in range(frames)]


def still_camera(seed, frames):
    images = [photo(seed) for _ in range(frames)]
    for frame, image in enumerate(images):
        ImageDraw.Draw(image).rectangle((left := frame * 80 // frames, 20, left + 14, 44), "white")
    return images


def versions(seed):
    image = photo(seed, 192, 128)
    return [image, image.resize((96, 64)), image.resize((80, 80)), image.convert("L"), image.point(lambda v: v * 0.8)]


def save(images, folder="d", suffix="png", is_shuffled=True):
    """Returns their paths, whose names say nothing of their order if `is_shuffled`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    numbers = random.Random(0).sample(range(len(images)), len(images)) if is_shuffled else range(len(images))
    paths = [Path(folder, f"{number}.{suffix}") for number in numbers]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths


def groups_of(paths, stretches=5):
    index = _index_of(paths)
    return sorted(sorted(group.positions) for group in group_images(index, image_hashes(index), stretches))


def held(paths, seed=0, earlier=None):
    return HoldOut(0.2, seed, earlier or Split()).select(paths, "val")


KINDS = {
    "a pan over a drawing": lambda seed: pan(drawing(seed), 16),
    "a pan over a photo": lambda seed: pan(photo(seed), 10, step=3),
    "a still camera": lambda seed: still_camera(seed, 8),
    "versions of a photo": versions,
}


@pytest.mark.parametrize(("kind", "suffix"), list(zip(KINDS, ["png", "jpg", "jpg", "jpg"], strict=True)))
def test_each_scenes_images_are_one_group_and_on_one_side_whatever_their_names(kind, suffix):
    scenes = [KINDS[kind](seed) for seed in range(10)]
    paths, size = save([image for scene in scenes for image in scene], suffix=suffix), len(scenes[0])
    assert groups_of(paths) == np.arange(10 * size).reshape(10, size).tolist()
    assert list(Counter(position // size for position in held(paths)).values()) == [size, size]


def test_the_trees_find_them_among_more_images_than_a_leaf_holds(monkeypatch):
    monkeypatch.setattr(near_copies, "_LEAF_SIZE", 16)
    paths = save([image for seed in range(60) for image in pan(photo(seed), 2)])
    assert groups_of(paths) == np.arange(120).reshape(60, 2).tolist()


def test_a_clip_that_pauses_is_one_group():
    frames, noise = pan(photo(0), 3, step=3), np.random.default_rng(0)
    pauses = [np.asarray(each) ^ noise.integers(0, 2, (64, 64, 3), np.uint8) for each in frames for _ in range(6)]
    paths = save([*map(Image.fromarray, pauses), *map(photo, range(1, 21))])
    assert groups_of(paths)[0] == list(range(18))


def test_a_narrow_range_of_16_bits_has_near_copies_too():
    frames = [image.convert("L") for seed in range(3) for image in pan(photo(seed), 2)]
    paths = save([Image.fromarray(np.asarray(each).astype(np.uint16) + 30_000) for each in frames])
    assert groups_of(paths) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    "make",
    [
        drawing,
        lambda seed: ImageOps.pad(photo(seed), (96, 128)),
        lambda seed: Image.new("L", (40, 40), seed),
        lambda seed: photo(seed, 16, 16).resize((2, 1)),
    ],
    ids=["drawings", "letterboxed", "blank", "tiny"],
)
def test_images_that_are_merely_alike_are_not_joined(make):
    assert len(groups_of(save(list(map(make, range(40)))))) == 40


@pytest.mark.parametrize("is_shuffled", [False, True], ids=["numbered", "names in no order"])
@pytest.mark.parametrize(
    "make", [lambda: pan(photo(0, 176), 50, step=2), lambda: still_camera(0, 50)], ids=["pan", "still"]
)
def test_one_long_clip_is_split_by_stretches_of_time(make, is_shuffled):
    paths = save(make(), is_shuffled=is_shuffled)
    assert groups_of(paths, stretches=2) == [list(range(25)), list(range(25, 50))]
    found = {tuple(held(paths, seed)) for seed in range(6)}
    assert found <= {tuple(range(start, start + 10)) for start in range(0, 50, 10)}
    assert len(found) > 1


def test_with_one_clip_a_class_each_class_has_a_stretch_held_out(capsys):
    for seed, name in enumerate("abc"):
        save(pan(photo(seed), 20), f"digits/{name}", is_shuffled=False)
    assert command("check-data", "--data", "digits") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "60 images are frames of 3 long clips" in text
    assert "12 of its 60 training images are held out" in text


def test_earlier_sides_hold_and_new_near_copies_of_a_trained_image_are_trained_on():
    paths = save([image for seed in range(10) for image in pan(photo(seed), 6)])
    hashes = image_hashes(_index_of(paths)).reshape(10, 6)
    earlier = Split(trained=hashes[:8, 0], held_out=hashes[2:, 1])
    assert held(paths, earlier=earlier) == [*range(13, 48, 6), *range(48, 60)]


def test_a_run_resumes_and_is_scored_on_its_own_split_without_another_search(monkeypatch):
    for seed, name in enumerate("ab"):
        save([image for clip in range(5) for image in pan(photo([seed, clip]), 6)], f"digits/{name}")
    train(on_photos())
    assert "near copies of training images" not in Path("run/log.txt").read_text()
    monkeypatch.delattr(holdout, "group_images")
    assert train(on_photos("SOLVER.MAX_ITER", 8)) == pytest.approx(evaluate(on_photos()))


def test_near_copies_in_the_users_validation_split_are_counted(capsys):
    for seed, name in enumerate("ab"):
        clips = [pan(photo([seed, clip]), 2) for clip in range(8)]
        first, *_ = save([clip[0] for clip in clips[:6]], f"digits/train/{name}")
        save([clip[1] for clip in clips[3:]], f"digits/val/{name}")
        shutil.copy(first, f"digits/val/{name}/identical.png")
    train(on_photos())
    capsys.readouterr()
    command("check-data", "--data", "digits")
    for text in (Path("run/log.txt").read_text(), " ".join(capsys.readouterr().out.split())):
        assert "2 of the 12 validation images are identical" in text
        assert ": 6 of the 12 validation images are near copies" in text


def test_near_copies_of_held_out_images_in_another_training_set_are_counted():
    for seed, name in enumerate("ab"):
        for side, folder in enumerate(("first", "second")):
            save([pan(photo([seed, clip]), 2)[side] for clip in range(8)], f"{folder}/{name}")
    first, second = ({"NAME": "classification", "ARGS": {"root": root}} for root in ("first", "second"))
    validation = {"NAME": "classification", "ARGS": {"root": "first", "split": "val"}}
    train(on_photos("DATASETS.ROOT", "", "DATASETS.TRAIN", [first, second], "DATASETS.TEST", [validation]))
    assert re.search(r": (\d+) of the \1 validation images are near copies", Path("run/log.txt").read_text())


def test_a_count_from_a_sample_says_so():
    indexes = [_index_of(save([pan(photo(seed), 2)[side] for seed in range(20)], str(side))) for side in (0, 1)]
    training, validation = ((index, image_hashes(index)) for index in indexes)
    assert ": 20 of the 20" in describe_near_overlap([training], validation, most=20)
    assert ": at least " in describe_near_overlap([training], validation, most=15)


@pytest.mark.slow
@pytest.mark.real_data
def test_of_coco_bccd_and_mnist_only_bccds_repeated_fields_of_view_are_joined(real_data):
    digits = np.frombuffer(gzip.decompress((real_data / "mnist/t10k-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8)
    paths = save(list(map(Image.fromarray, digits.reshape(-1, 28, 28)[:2000])))
    paths += sorted([*real_data.glob("coco/*2017/*.jpg"), *real_data.glob("bccd/JPEGImages/*.jpg")])
    joined = [[paths[each] for each in group] for group in groups_of(paths) if len(group) > 1]
    near = [[path.stem[-3:] for path in group] for group in joined if len({path.read_bytes() for path in group}) > 1]
    assert near == [["037", "038"], ["229", "258"], ["386", "391"]]
