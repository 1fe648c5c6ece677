"""No band is lost between a file and a model, in training or in any command."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from PIL import Image

from framework import Predictor, UserError, build_model, make_data_loader, train
from framework.annotations.sketches import _sketch, _thumbnail
from framework.cli import main
from framework.data.build import make_training_mapper
from framework.data.datasets.build import build_training_set
from framework.eval_only import evaluate
from tests import band_files, input_cases
from tests.band_files import LOWS, SPREADS, TELLING, save
from tests.dataset_files import write
from tests.releases import check_out, run_release
from tests.runs import config, final_weights, losses, results

SMALL = (
    *("DATASETS.ROOT", "d", "MODEL.BACKBONE.WEIGHTS", "", "MODEL.DEVICE", "cpu", "SOLVER.PRECISION", "fp32"),
    *("INPUT.SIZE", 32, "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 2),
    *("SOLVER.LR_SCHEDULER", "constant", "LOG_INTERVAL", 1, "OUTPUT_DIR", "run"),
)
SIDES = ("INPUT.MIN_SIZE_TRAIN", 64, "INPUT.MIN_SIZE_TEST", 64)
WEIGHTS = "run/model_final.pth"


def classify(*overrides):
    return config("classify_r18", *SMALL, *overrides)


def first_image(cfg):
    dataset = build_training_set(cfg)
    return make_training_mapper(cfg, dataset)(dataset, 0)[0]


def check_data(capsys, *arguments):
    capsys.readouterr()
    main(["check-data", "--data", "d", "--json", "--decode", *arguments])
    return json.loads(capsys.readouterr().out)


def predict(*arguments, weights=WEIGHTS):
    assert main(["predict", "--weights", weights, "--output", "found", *arguments]) == 0
    return json.loads(Path("found/predictions.json").read_text())


@pytest.mark.parametrize("suffix", [".tif", ".npy"])
def test_the_model_gets_each_band_over_its_range_in_the_training_images(suffix):
    band_files.class_folders("d", suffix=suffix)
    save(f"d/val/rows/bright{suffix}", np.full((32, 32, 6), 65_000, np.uint16))
    image = first_image(cfg := classify("INPUT.TRAIN_TRANSFORMS", []))
    lows, highs = np.transpose(cfg.INPUT.BAND_RANGES)
    assert (np.abs([lows - LOWS, highs - LOWS - SPREADS]) < 0.02 * SPREADS).all()
    values = (np.load if suffix == ".npy" else tifffile.imread)(f"d/train/columns/0{suffix}")
    np.testing.assert_allclose(image.permute(1, 2, 0), (255 * (values - lows) / (highs - lows)).clip(0, 255), atol=0.51)


@pytest.mark.slow
def test_classes_that_differ_in_the_fifth_band_alone_are_learnt_and_predicted():
    band_files.class_folders("d", count=32)
    solver = "{MAX_ITER: 150, IMS_PER_BATCH: 8, BASE_LR: 1e-3, BACKBONE_MULTIPLIER: 1}"
    train(classify("MODEL.NAME", "cifar10_cnn", "SOLVER", solver, "INPUT.TRAIN_TRANSFORMS", "[shift, flip]"))
    found = predict("--input", "d/val")
    assert np.mean([each["file"].startswith(each["predictions"][0]["label"]) for each in found]) >= 0.95
    assert len(list(Path("found/pictures").rglob("*.jpg"))) == 64


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["classify_r18", "fcos_r18_small"])
def test_a_run_on_bands_resumes_bit_for_bit_from_the_cache_or_the_files(recipe):
    (band_files.coco if "fcos" in recipe else band_files.class_folders)("d")
    own = (
        *SMALL,
        *SIDES,
        "MODEL.PIXEL_MEAN",
        [100, 110, 120],
        "INPUT.TRAIN_TRANSFORMS",
        "[color_jitter, resize, flip]",
    )
    train(config(recipe, *own, "SOLVER.MAX_ITER", 4, "OUTPUT_DIR", "whole"))
    train(config(recipe, *own))
    train(config(recipe, *own, "SOLVER.MAX_ITER", 4, "DATALOADER.CACHE", True))
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), atol=0, rtol=0)
    assert losses("run") == losses("whole")
    assert evaluate(config(recipe, *own)) == pytest.approx(results("whole"), nan_ok=True)
    assert main(["report", "run", "--output", "report.html"]) == 0
    assert all(each["picture"] for each in json.loads(Path("run/worst_images.json").read_text())["images"])


@pytest.mark.slow
def test_files_arrays_and_the_exported_model_agree():
    band_files.class_folders("d")
    train(classify())
    file, predictor = "d/val/rows/0.tif", Predictor(WEIGHTS)
    values, expected = tifffile.imread(file), predictor(file)
    np.save("a.npy", channels_first := values.transpose(2, 0, 1))
    for image in ("a.npy", values, channels_first, values.astype("float32"), torch.tensor(channels_first.astype(int))):
        assert predictor(image) == expected
    for image in (values[..., :4], Image.new("RGB", (32, 32))):
        with pytest.raises(UserError, match=r"has [34] bands, but the model takes 6"):
            predictor(image)

    assert main(["export", "--weights", WEIGHTS, "--output", "model.onnx"]) == 0
    assert Predictor("model.onnx")(file)[0] == pytest.approx(expected[0], abs=1e-4)
    session = onnxruntime.InferenceSession("model.onnx")
    ranges = json.loads(session.get_modelmeta().custom_metadata_map["band_ranges"])
    pixels = np.stack(
        [np.interp(band, ends, [0, 255]).round() for band, ends in zip(channels_first, ranges, strict=True)]
    )
    (logits, *_) = session.run(None, {"images": pixels[None].astype(np.float32)})
    assert float(torch.tensor(logits).softmax(1).max()) == pytest.approx(expected[0]["score"], abs=1e-4)


@pytest.mark.slow
def test_a_detector_on_bands_predicts_in_tiles_writes_a_dataset_and_exports():
    band_files.coco("d", suffix=".npy")
    train(config("fcos_r18_small", *SMALL, *SIDES, "MODEL.ARGS.score_threshold", 0.001))
    found = predict("--input", "d/valid", "--tile", "48", "--format", "yolo", "--threshold", "0.001")
    assert [bool(each["predictions"]) for each in found] == [True] * 4
    assert sorted(file.name for file in Path("found/images").iterdir()) == [f"{number}.npy" for number in range(4)]
    assert main(["export", "--weights", WEIGHTS, "--output", "model.onnx", "--input", "d/valid/0.npy"]) == 0
    assert onnxruntime.InferenceSession("model.onnx").get_inputs()[0].shape[1] == 6


@pytest.mark.parametrize("bands", [2, 6])
@pytest.mark.parametrize(
    "transform", ["{NAME: color_jitter, ARGS: {hue: 0.1}}", "rand_augment", "random_erasing", "large_scale_jitter"]
)
def test_augmentations_change_bands_and_never_mix_them(transform, bands):
    band_files.class_folders("d", count=1, bands=bands)
    ranges = [[0, 60_000]] * bands
    cfg = classify("INPUT.TRAIN_TRANSFORMS", f"[{transform}]", "INPUT.BAND_RANGES", ranges)
    values = tifffile.imread(file := "d/train/columns/0.tif")

    def augment():
        return torch.stack([(torch.manual_seed(seed), first_image(cfg))[1] for seed in range(6)])

    before = augment()
    assert before.shape[1] == bands
    assert (before[0] != before).any()
    values[..., -1] = 50_000
    save(file, values)
    after = augment()
    assert torch.equal(before[:, :-1], after[:, :-1])
    assert not torch.equal(before[:, -1], after[:, -1])


@pytest.mark.parametrize(
    "transforms", ["[mosaic, color_jitter]", "[rescale, crop_around_objects]", "[zoom_out, iou_crop]"]
)
def test_a_detectors_augmentations_keep_the_bands(transforms):
    band_files.coco("d")
    scale = ("INPUT.SCALE", 1) if "rescale" in transforms else ()
    assert len(first_image(config("fcos_r18_small", *SMALL, *scale, "INPUT.TRAIN_TRANSFORMS", transforms))) == 6


def test_a_transform_that_returns_a_pil_image_does_not_have_its_bands_scaled_again():
    band_files.class_folders("d", count=1, bands=3)
    cfg = classify("INPUT.TRAIN_TRANSFORMS", "[flip]")
    mapper = make_training_mapper(cfg, build_training_set(cfg))
    assert mapper.transforms[0].convert(Image.new("RGB", (2, 2), (9, 9, 9))).unique().tolist() == [9]


def test_a_model_built_before_its_loader_takes_the_bands():
    band_files.class_folders("d", count=1)
    model = build_model(cfg := classify())
    assert model.backbone.conv1.in_channels == len(make_data_loader(cfg).pixel_format.mean) == 6


@pytest.mark.parametrize("layout", ["table", "yolo"])
def test_arrays_are_the_images_of_other_layouts_too(capsys, layout):
    for number in range(6):
        save(f"d/images/{number}.npy", band_files.stored(np.random.default_rng(number).random((32, 32, 6))))
        if layout == "yolo":
            write(f"d/labels/{number}.txt", f"{number % 2} 0.5 0.5 0.2 0.2")
    rows = "".join(f"{number}.npy,{'ab'[number % 2]}\n" for number in range(6))
    write("d/labels.csv", f"file,label\n{rows}") if layout == "table" else write("d/classes.txt", "a\nb")
    report = check_data(capsys)
    assert (report["errors"], report["splits"]) == ([], {"train": {"images": 6, "annotations": 6}})
    assert any("have 6 bands" in text for text in report["repairs"])


def test_the_plan_gives_bands_a_small_detector_without_trying_detr():
    band_files.coco("d", count=10)
    assert main(["plan", "--data", "d", "--output", "plan.yaml"]) == 0
    assert "the images have bands" in Path("plan.yaml").read_text()
    assert config("plan.yaml").MODEL.NAME == "faster_rcnn"


def test_check_data_reports_the_bands_and_draws_them(capsys):
    band_files.class_folders("d")
    for more in ((), ("--config", "classify_r18")):
        report = check_data(capsys, "--output", "sheets", *more)
        assert not report["errors"]
        assert ["have 6 bands" in text for text in report["repairs"]] == [True]
        assert np.asarray(Image.open("sheets/samples.png").convert("RGB")).std(2).mean() > 10


@pytest.mark.parametrize(("split", "message"), [("train", "differ in their number"), ("val", "the model takes 6")])
@pytest.mark.parametrize("odd", ["odd.tif", "odd.png"])
def test_an_image_with_other_bands_is_named_before_training(capsys, split, message, odd):
    band_files.class_folders("d")
    file = f"d/{split}/rows/{odd}"
    save(file, np.ones((32, 32, 5), np.uint16)) if odd.endswith("tif") else Image.new("RGB", (32, 32)).save(file)
    assert any(message in text and odd in text for text in check_data(capsys)["errors"])
    with pytest.raises(UserError, match=message):
        train(classify())


def test_a_fourth_band_that_is_tagged_as_alpha_is_reported_and_can_be_kept(capsys):
    band_files.class_folders("d", bands=4)
    for file in Path("d").rglob("*.tif"):
        tifffile.imwrite(file, tifffile.imread(file), photometric="rgb", extrasamples=["unassalpha"])
    assert any("set INPUT.TRANSPARENCY band" in text for text in check_data(capsys)["repairs"])
    assert len(first_image(classify())) == 3
    assert len(first_image(cfg := classify("INPUT.TRANSPARENCY", "band"))) == 4
    assert cfg.INPUT.BAND_RANGES[3] == pytest.approx([0, 500], abs=15)


def test_near_copies_are_seen_in_any_band_whatever_its_range():
    random = np.random.default_rng(0)
    scenes = np.full((2, 96, 96, 6), 0.5)
    scenes[..., TELLING] = random.random((2, 12, 12)).repeat(8, 1).repeat(8, 2)
    for name, shares in {"a": scenes[0], "copy": scenes[0] * 0.9, "other": scenes[1]}.items():
        save(f"{name}.tif", band_files.stored(shares))
    own, copy, other = _sketch(np.stack([_thumbnail(Path(f"{name}.tif")) for name in ("a", "copy", "other")]))[
        "texture"
    ]
    assert np.corrcoef(own.ravel(), copy.ravel())[0, 1] > 0.95
    assert np.corrcoef(own.ravel(), other.ravel())[0, 1] < 0.5


@pytest.mark.slow
def test_a_model_of_photos_refuses_bands_until_it_is_told_to_leave_them_out():
    input_cases.class_folders(Path("d"))
    train(classify())
    values = np.random.default_rng(0).integers(256, size=(32, 32, 4), dtype=np.uint8)
    save("a.tif", values, photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(UserError, match=r"a\.tif.* has 4 bands, but the model takes grey or colour"):
        Predictor(WEIGHTS)("a.tif")
    predictor = Predictor(WEIGHTS, overrides=["INPUT.BAND_RANGES", []])
    assert predictor("a.tif") == predictor(values[..., :3])


RELEASED = """
import json, sys
from framework.cli import main

for folder, steps in (("run", 2), ("whole", 4)):
    assert main(["train", *json.loads(sys.argv[1]), "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", str(steps)]) == 0
assert main(["predict", "--weights", "whole/model_final.pth", "--input", "d/val", "--output", "released"]) == 0
"""


@pytest.mark.slow
@pytest.mark.git
def test_a_released_run_still_reads_only_the_colours_and_the_first_page():
    band_files.class_folders("d")
    for file in Path("d").rglob("*.tif"):
        values = tifffile.imread(file)
        if file.stem == "0":
            tifffile.imwrite(file, values.transpose(2, 0, 1), imagej=True)
        elif file.stem == "1":
            tifffile.imwrite(file, values[..., 0], extratags=[(42113, "s", 0, str(values[0, 0, 0]), True)])
        else:
            save(file, values[..., :4].astype(np.uint8), photometric="rgb", extrasamples=["unspecified"])
    run_release(check_out("0da0089"), RELEASED, json.dumps(["--config", "classify_r18", *map(str, SMALL)]))
    train(classify("SOLVER.MAX_ITER", 4))
    assert losses("run") == pytest.approx(losses("whole"), abs=1e-4)
    released = json.loads(Path("released/predictions.json").read_text())
    for ours, theirs in zip(predict("--input", "d/val", weights="whole/model_final.pth"), released, strict=True):
        assert ours["predictions"][0] == pytest.approx(theirs["predictions"][0], abs=1e-5)
