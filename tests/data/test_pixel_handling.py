"""What was visible stays visible, and a label stays true, from the file to the model."""

import json
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from framework import Predictor, UserError, make_data_loader, train
from framework.annotations.image_files import read_image
from framework.annotations.mirroring import mirrored_labels
from framework.annotations.tones import Tones, measure_range
from framework.data.build import make_test_mapper, make_training_mapper
from framework.data.datasets.build import build_training_set
from framework.tasks.build import build_task
from framework.weights.pixel_statistics import adopt_pixel_statistics
from tests import input_cases as cases
from tests.dataset_files import write
from tests.runs import config

D = Path("d")
SMALL = (
    *("DATASETS.ROOT", "d", "MODEL.BACKBONE", "{WEIGHTS: '', FREEZE_AT: 0}", "INPUT.SIZE", 32, "MODEL.DEVICE", "cpu"),
    *("DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 1, "SOLVER.PRECISION", "fp32"),
)


def classify(*overrides):
    return config("classify_r18", *SMALL, *overrides)


def samples_of(cfg):
    dataset = build_training_set(cfg)
    mapper = make_training_mapper(cfg, dataset)
    return [mapper(dataset, place) for place in range(len(dataset))]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_dark_ink_and_light_ink_on_nothing_both_stay_visible(mode):
    image = Image.new("RGBA", (3, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    image.putpixel((2, 0), (255, 255, 255, 255))
    image.convert(mode).save("a.png")
    assert np.asarray(Tones().convert(read_image(Path("a.png")), "L")).tolist() == [[0, 128, 255]]


def test_transparent_drawings_reach_the_model():
    cases.transparent_drawings(D)
    for image, _ in samples_of(classify("INPUT.TRAIN_TRANSFORMS", [])):
        assert image.unique().tolist() == [0, 128]


@pytest.mark.slow
def test_a_narrow_range_of_16_bits_fills_8_in_training_after_a_resume_and_in_predict():
    cases.narrow_16_bit(D)
    pixels = torch.stack([image for image, _ in samples_of(classify("INPUT.TRAIN_TRANSFORMS", []))])
    assert (pixels.min(), pixels.max(), len(pixels.unique()) > 240) == (0, 255, True)
    train(classify())
    train(classify("SOLVER.MAX_ITER", 2))
    predictor = Predictor("output/classify_r18/model_final.pth")
    low, high = predictor.cfg.INPUT.PIXEL_RANGE
    assert (low, high) == pytest.approx((30_000, 30_900), abs=10)
    values = np.asarray(Image.open("d/val/warm/0.png"))
    assert predictor("d/val/warm/0.png") == predictor(
        np.uint8(((values - low) / (high - low) * 255).round().clip(0, 255))
    )


def test_a_script_of_ones_own_gets_the_range_in_its_config_and_anew_for_other_data():
    cases.narrow_16_bit(D)
    make_data_loader(cfg := classify())
    assert cfg.INPUT.PIXEL_RANGE[0] == pytest.approx(30_000, abs=10)
    shutil.rmtree(D)
    cases.class_folders(D)
    make_data_loader(cfg)
    assert cfg.INPUT.PIXEL_RANGE is None


def test_16_bit_colour_keeps_its_low_bytes():
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    values = np.arange(256 * 3).reshape(1, 256, 3) // 3 + [1000, 1000, 1000]
    parts = [b"IHDR" + struct.pack(">IIBBBBB", 256, 1, 16, 2, 0, 0, 0)]
    parts += [b"IDAT" + zlib.compress(b"\0" + values.astype(">u2").tobytes()), b"IEND"]
    write("a.png", b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    image = read_image(Path("a.png"))
    assert measure_range([image]) == [1000, 1255]
    np.testing.assert_array_equal(Tones((1000, 1255)).convert(image, "RGB"), values - 1000)


def test_a_hot_pixel_does_not_set_the_range():
    values = np.random.default_rng(0).integers(100, 200, (64, 64), dtype=np.uint16)
    values[0, :2] = 0, 65535
    assert measure_range([Image.fromarray(values)]) == [100, 199]


def test_classify_r18_sees_all_of_a_wide_image():
    image = np.zeros((64, 256, 3), np.uint8)
    image[:, :8, 0] = image[:, -8:, 2] = 255
    tested = make_test_mapper(classify(), build_task(classify())).map_image(image)[0]
    assert min(tested[0, 0, 0], tested[2, 0, -1]) > 200
    cases.wide_images(D)
    torch.manual_seed(0)
    cfg = classify("INPUT.TRAIN_TRANSFORMS.1.ARGS.p", 0)
    has_the_cap = [bool((image[1] < 64).any()) for _ in range(8) for image, _ in samples_of(cfg)]
    assert np.mean(has_the_cap) > 0.5


def test_left_and_right_classes_change_places_in_a_flip():
    cases.left_and_right_classes(D)
    flipping = "DATASETS.ROOT", "d", "INPUT.TRAIN_TRANSFORMS", "[{NAME: flip, ARGS: {p: 1}}]"
    target = samples_of(config("fcos_r18_small", *flipping))[0][1]
    assert (target["labels"].tolist(), target["boxes"][:, 0].tolist()) == ([1, 0], pytest.approx([60, 20]))
    shutil.rmtree(D)
    cases.class_folders(D, ("TurnLeft", "TurnRight", "stop"))
    assert [label for _, label in samples_of(classify(*flipping[2:]))][::4] == [1, 0, 2]
    kept = classify(*flipping[2:], "INPUT.CLASS_FLIP_PAIRS", [])
    assert [label for _, label in samples_of(kept)][::4] == [0, 1, 2]
    with pytest.raises(UserError, match="would keep the labels of TurnLeft and TurnRight"):
        samples_of(classify("INPUT.BATCH_TRANSFORMS", "flip"))


def test_letters_are_no_sides_unless_they_are_given():
    assert mirrored_labels(["L", "R", "upright", "b", "d"], None) == {}
    assert mirrored_labels(["L", "R", "upright", "b", "d"], [["b", "d"]]) == {3: 4, 4: 3}


def statistics(*overrides):
    adopt_pixel_statistics(cfg := classify(*overrides))
    return cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD


def test_weights_bring_the_statistics_that_are_beside_them_unless_the_config_sets_its_own():
    write("w/config.json", json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}))
    torch.save({"weight": torch.ones(1)}, "w/model.bin")
    assert statistics("MODEL.BACKBONE.WEIGHTS", "w/model.bin") == ([127.5] * 3, [63.75] * 3)
    assert statistics("MODEL.BACKBONE.WEIGHTS", "w/model.bin", "MODEL.PIXEL_MEAN", [9] * 3)[0] == [9] * 3


@pytest.mark.slow
def test_timms_weights_bring_their_statistics():
    name = "tf_mobilenetv3_small_minimal_100"
    backbone = "MODEL.BACKBONE.NAME", "timm", "MODEL.BACKBONE.ARGS"
    assert statistics(*backbone, {"name": name, "pretrained": True}) == ([127.5] * 3,) * 2


@pytest.mark.slow
def test_fine_tuning_keeps_a_runs_statistics_and_resumes_without_its_weights():
    cases.class_folders(D)
    train(classify("OUTPUT_DIR", "first", "MODEL.PIXEL_MEAN", [50] * 3))
    tuning = "MODEL.WEIGHTS", "first/model_final.pth"
    train(classify(*tuning))
    shutil.rmtree("first")
    train(classify(*tuning, "SOLVER.MAX_ITER", 2))
    assert Predictor("output/classify_r18/model_final.pth").cfg.MODEL.PIXEL_MEAN == [50] * 3


@pytest.mark.slow
def test_a_full_dev_shm_is_named():
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    cases.class_folders(D)
    for workers in (1, 4):
        words = ["train", "--config", "classify_r18", *map(str, SMALL), "DATALOADER.NUM_WORKERS", str(workers)]
        words += ["INPUT.SIZE", "128"]
        ended = subprocess.run([*small, sys.executable, "-m", "framework", *words], capture_output=True, text=True)
        assert (ended.returncode, "too little shared memory" in ended.stderr) == (2, True), ended.stderr
