import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import framework as vr

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CLASSES = ("background", "red", "green", "absent")
SMALL = {
    "MODEL.BACKBONE.WEIGHTS": "",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.BACKBONE.FROZEN_BN": False,
    "INPUT.SIZE": 64,
    "SOLVER.BASE_LR": 0.005,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 40,
    "DATALOADER.NUM_WORKERS": 0,
}


def write_data(root, splits):
    """Images of several sizes with a red and a green block. The masks ignore the first rows, and alternate in mode."""
    random = np.random.RandomState(0)
    for split, count in splits.items():
        for folder in ("images", "masks"):
            (root / folder / split).mkdir(parents=True)
        for number in range(count):
            labels = np.zeros((random.choice([60, 80]), random.choice([70, 120])), np.uint8)
            for label in (1, 2):
                top, left = (random.randint(side - 30) for side in labels.shape)
                labels[top : top + 30, left : left + 30] = label
            pixels = random.randint(60, size=(*labels.shape, 3)) + 190 * (labels[..., None] == [1, 2, 9])
            Image.fromarray(pixels.astype(np.uint8)).save(root / "images" / split / f"{number}.png")
            labels[:3] = 255
            mask = Image.fromarray(labels)
            if number % 2:
                mask.putpalette(random.randint(256, size=768).tolist())
            mask.save(root / "masks" / split / f"{number}.png")
    (root / "classes.txt").write_text("\n".join(CLASSES))
    return root


def config(data, output, *overrides):
    cfg = vr.get_cfg()
    cfg.merge_from_file(HERE / "config.yaml")
    cfg.merge_from_list([*(word for pair in SMALL.items() for word in pair), *overrides])
    cfg.merge_from_list(["DATASETS.ROOT", str(data), "OUTPUT_DIR", str(output)])
    return cfg


def visionrig(*arguments):
    subprocess.run([sys.executable, "-m", "framework", *map(str, arguments)], check=True, timeout=300)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmentation")
    data = write_data(folder / "data", {"train": 24, "val": 7})
    return data, folder / "run", vr.train(config(data, folder / "run"))


def test_its_miou_is_that_of_the_masks_that_predict_writes(run, tmp_path):
    data, output, results = run
    source = ("--weights", output / "model_final.pth", "--plugins", HERE / "segmentation")
    visionrig("predict", *source, "--input", data / "images" / "val", "--output", tmp_path)
    true, found = (
        np.concatenate([np.ravel(Image.open(folder / f"{number}.png")) for number in range(7)])
        for folder in (data / "masks" / "val", tmp_path / "masks")
    )
    true, found = true[true != 255], found[true != 255]
    ious = [100 * ((true == k) & (found == k)).sum() / ((true == k) | (found == k)).sum() for k in range(3)]
    assert [results[f"IoU-{name}"] for name in CLASSES[:3]] == pytest.approx(ious, abs=0.01)
    assert results["IoU-absent"] is None
    assert results["mIoU"] == pytest.approx(np.mean(ious), abs=0.01)
    assert results["mIoU"] > 70
    assert len(list((tmp_path / "pictures").iterdir())) == 7
    records = json.loads((tmp_path / "predictions.json").read_text())[0]["predictions"]
    assert {record["label"] for record in records} == set(CLASSES[:3])


def test_two_processes_give_the_results_of_one(run, tmp_path):
    data, output, results = run
    shutil.copy(output / "model_final.pth", tmp_path / "weights.pth")
    settings = ("MODEL.WEIGHTS", tmp_path / "weights.pth", "OUTPUT_DIR", tmp_path / "two")
    visionrig("train", "--config", output / "config.yaml", "--data", data, "--eval-only", "--num-procs", 2, *settings)
    (file,) = (tmp_path / "two").rglob("results.json")
    assert json.loads(file.read_text()) == pytest.approx(results, abs=0.01)


def test_padding_is_ignored_and_is_not_background(run, tmp_path):
    jitter = {"NAME": "large_scale_jitter", "ARGS": {"min_scale": 0.5, "max_scale": 0.5}}
    _, labels = next(iter(vr.make_data_loader(config(run[0], tmp_path, "INPUT.TRAIN_TRANSFORMS", [jitter]))))
    assert (labels[:, 32:] == 255).all()
    assert labels[:, :32, :32].unique().tolist() == [0, 1, 2, 255]


def test_a_folder_with_no_splits_is_held_out_of_and_cached(tmp_path):
    data = write_data(tmp_path / "data", {"": 20})
    cfg = config(data, tmp_path / "run", "DATASETS.HOLDOUT", 0.3, "SOLVER.MAX_ITER", 1, "DATALOADER.CACHE", True)
    loader = vr.make_data_loader(cfg)
    assert loader.is_cached
    assert 0 < len(loader.dataset) < 20
    assert vr.train(cfg)["mIoU"] is not None
    assert f"{20 - len(loader.dataset)} of its 20 images are held out" in (tmp_path / "run" / "log.txt").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "has no mask"),
        (lambda file: Image.open(file).convert("RGB").save(file), "colours and not labels"),
        (lambda file: Image.open(file).resize((9, 8)).save(file), "is 9x8 pixels, but its image"),
        (lambda file: Image.open(file).point(lambda value: 7).save(file), "has the value 7"),
    ],
)
def test_a_bad_mask_is_named(damage, message, tmp_path):
    data = write_data(tmp_path / "data", {"train": 4, "val": 1})
    damage(data / "masks" / "train" / "0.png")
    with pytest.raises(vr.UserError, match=message) as error:
        vr.train(config(data, tmp_path / "run", "SOLVER.MAX_ITER", 1))
    assert "masks/train/0.png" in str(error.value)
