import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from framework import MODELS, TRANSFORMS, Predictor, UserError, train
from framework.cli import main
from framework.detection.evaluation.results_file import score_file
from tests.block_files import CLASSES
from tests.runs import config, results

WEIGHTS = "output/blocks/model_final.pth"
FINDER = ("MODEL.NAME", "colour_finder", "SOLVER.MAX_ITER", 1)


def predict(weights, source, *options, status=0):
    arguments = ["predict", "--weights", weights, "--input", source, "--output", "found", *options]
    assert main(list(map(str, arguments))) == status
    return {each["file"]: each["predictions"] for each in json.loads(Path("found/predictions.json").read_text())}


def scored(found, annotations):
    document = json.loads(Path(annotations).read_text())
    ids = {image["file_name"]: image["id"] for image in document["images"]}
    records = [
        {
            "image_id": ids[file],
            "category_id": CLASSES[each["label"]],
            "score": each["score"],
            "bbox": [*each["box"][:2], *np.subtract(each["box"][2:], each["box"][:2])],
            **({"segmentation": each["mask"], "keypoints": each["keypoints"]} if "mask" in each else {}),
        }
        for file, predictions in found.items()
        for each in predictions
    ]
    Path("records.json").write_text(json.dumps(records))
    return score_file(Path(annotations), Path("records.json"))


def test_boxes_masks_and_keypoints_score_as_in_the_run_and_are_drawn_on_their_objects(blocks):
    train(blocks(*FINDER))
    found = predict(WEIGHTS, "blocks/val")
    scores = scored(found, "blocks/annotations/instances_val.json")
    for name in ("bbox/AP", "segm/AP", "keypoints/AP"):
        assert scores[name] == pytest.approx(results("output/blocks")[name], abs=0.1)
    assert scores["bbox/AP"] > 90

    image, picture = Image.open("blocks/val/0.png"), Image.open("found/pictures/0.jpg")
    x1, _, x2, y2 = (value * picture.width / image.width for value in found["0.png"][0]["box"])
    assert sum(picture.getpixel(((x1 + x2) / 2, y2 - 1))) > 350  # lighter than any block
    best = Predictor(WEIGHTS)("blocks/val/0.png")[0]
    block = np.asarray(image)[..., list(CLASSES).index(best["label"])] > 0
    assert (np.asarray(best["mask"]) != block).mean() < 0.02


def test_a_learnt_detector_gives_the_runs_own_detections_whatever_shares_its_batch(blocks):
    train(blocks("SOLVER.MAX_ITER", 12, "SOLVER.BASE_LR", 0.01, "MODEL.ARGS.score_threshold", 0.05))
    found = predict(WEIGHTS, "blocks/val", "--batch-size", 5, "--no-pictures")
    written = json.loads(Path("output/blocks/detections_bbox.json").read_text())
    scores = sorted(each["score"] for predictions in found.values() for each in predictions)
    assert len(scores) > 20
    assert scores == pytest.approx(sorted(each["score"] for each in written), abs=1e-5)
    scores = scored(found, "blocks/annotations/instances_val.json")
    assert scores["bbox/AP50"] == pytest.approx(results("output/blocks")["bbox/AP50"], abs=0.1)
    assert not Path("found/pictures").exists()


@pytest.fixture
def pets():
    """A classifier's weights, and photos in class folders of several sizes."""
    random = np.random.RandomState(0)
    for split, count in (("train", 6), ("val", 4)):
        for label, name in enumerate(("cat", "dog", "émeu")):
            Path("pets", split, name).mkdir(parents=True)
            for number in range(count):
                pixels = random.randint(0, 200, (*random.randint(20, 40, 2), 3)) + 15 * (np.arange(3) == label)
                Image.fromarray(pixels.astype(np.uint8)).save(f"pets/{split}/{name}/{number}.png")
    model = {"NAME": "toy_net", "BACKBONE": {"WEIGHTS": ""}}
    cfg = config("classify_r18", "MODEL", model, "DATASETS.ROOT", "pets", "INPUT.SIZE", 16, "SOLVER.MAX_ITER", 3)
    train(cfg)
    return "output/classify_r18/model_final.pth"


def test_a_classifiers_predictions_give_the_runs_accuracy_and_loss(pets):
    found, expected = predict(pets, "pets/val"), results("output/classify_r18")
    right = [each[0]["label"] == Path(file).parent.name for file, each in found.items()]
    shares = [p["score"] for file, each in found.items() for p in each if p["label"] == Path(file).parent.name]
    assert (100 * np.mean(right), -np.log(shares).mean()) == pytest.approx((expected["top1"], expected["loss"]))
    assert len(list(Path("found/pictures").glob("*/*.jpg"))) == 12


def test_every_form_of_an_image_gives_the_same(pets):
    predictor, image = Predictor(pets), Image.open("pets/val/cat/0.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    array = np.asarray(image)
    forms = [Path("pets/val/cat/0.png"), "turned.png", Image.open("turned.png"), image.convert("RGBA"), array]
    forms.append(torch.tensor(array).permute(2, 0, 1))
    alone = [each["score"] for each in predictor(image)]
    assert [[each["score"] for each in found] for found in predictor(forms)] == [pytest.approx(alone, abs=1e-6)] * 6
    assert (len(predictor(np.stack([array] * 2))), predictor([])) == (2, [])
    with pytest.raises(UserError, match="Image 1: it is float64"):
        predictor([array, array / 255])


def test_a_damaged_image_is_named_and_the_others_are_written(pets, capsys):
    Path("pets/val/cat/bad.jpg").write_bytes(b"no image")
    Image.open("pets/val/cat/0.png").save("pets/val/cat/0.bmp")
    assert len(predict(pets, "pets/val/cat", status=2)) == len(list(Path("found/pictures").iterdir())) == 5
    assert "bad.jpg cannot be read" in capsys.readouterr().err


def test_its_own_pictures_are_not_predicted_again(pets):
    shutil.copytree("pets/val/cat", "found")
    assert predict(pets, "found").keys() == predict(pets, "found").keys() == {f"{n}.png" for n in range(4)}
    assert list(predict(pets, "pets/val/dog/2.png")) == ["2.png"]


@pytest.mark.parametrize(("registry", "name"), [(MODELS, "toy_net"), (TRANSFORMS, "resize")])
def test_a_weight_file_imports_no_plugin_and_no_built_in_stands_in_for_one(pets, registry, name, monkeypatch, capsys):
    Path("trap.py").write_text("open('imported', 'w')")
    content = torch.load(pets)
    assert content["from_plugins"] == [["model", "toy_net"]]
    content["config"]["PLUGINS"] = [str(Path("trap.py").absolute())]
    torch.save(content | {"from_plugins": [[registry.kind, name]]}, pets)
    monkeypatch.delitem(registry._plugins, name, raising=False)
    assert main(["predict", "--weights", pets, "--input", "pets", "--output", "found"]) == 2
    assert f"{name!r} of a plugin" in (message := capsys.readouterr().err)
    assert "--plugins" in message
    assert not Path("imported").exists()


def test_a_bare_state_dict_is_refused():
    torch.save({"weight": torch.zeros(1)}, "bare.pth")
    with pytest.raises(UserError, match="holds tensors alone"):
        Predictor("bare.pth")


def test_a_run_on_a_plugins_dataset_warns_that_its_work_is_not_repeated(toy, caplog):
    train(toy("SOLVER.MAX_ITER", 1))
    Predictor("output/toy/model_final.pth")
    assert "came from 'toy', a plugin's dataset" in caplog.text
