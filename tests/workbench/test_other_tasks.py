"""The commands for `multi_label`, and for a plugin's task that has none of the optional methods, or only a template."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from framework import Predictor, train
from framework.cli import main
from tests.dataset_files import write_coco
from tests.runs import config
from tests.workbench.test_export import metadata, noise, normalised, opened, run

pytestmark = pytest.mark.slow

BRIGHTNESS = """
import torch
from framework import DATASETS, MODELS, TASKS, Task

TASKS.register("lightness")(type("Brightness", (Task,), {}))

@DATASETS.register("greys")
def greys(root):
    return [(torch.full((3, 8, 8), 8 * n, dtype=torch.uint8), n / 8) for n in range(32)]

@MODELS.register("brightness_net", task="lightness")
class Net(torch.nn.Linear):
    def __init__(self, learns: bool = True):
        super().__init__(3, 1)
        self.gain = 10 if learns else 0

    def forward(self, images, targets=None):
        outputs = self.gain * super().forward(images.mean((2, 3)))[:, 0]
        return {"loss": (outputs - targets).square().mean()} if self.training else outputs
"""


def command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """The folder of the project that `new` writes for multi_label, with its run in run/."""
    parent = tmp_path_factory.mktemp("tagger")
    folder = parent / parent.name  # a worker may set this up twice, and a model's name is registered once
    assert command("new", folder.name, "--task", "multi_label", "--folder", folder.parent) == 0
    assert train(config(folder / "config.yaml", "OUTPUT_DIR", str(folder / "run")))["mAP"] > 70
    return folder


def weights_of(tagger):
    return "--weights", tagger / "run" / "model_final.pth", "--plugins", tagger / "model.py"


@torch.no_grad()
@pytest.mark.parametrize("threshold", [0.5, 0.01, 1.0])
def test_a_multi_label_model_predicts_every_class_whose_sigmoid_reaches_the_threshold(tagger, threshold):
    image = Image.open(tagger / "samples" / "2.png").resize((64, 64))
    image.save("a.png")
    options = () if threshold == 0.5 else ("--threshold", threshold)
    assert command("predict", *weights_of(tagger), "--input", "a.png", "--output", "found", *options) == 0
    found = json.loads(Path("found/predictions.json").read_text())[0]["predictions"]

    predictor = Predictor(tagger / "run" / "model_final.pth", tagger / "model.py", "cpu")
    scores = predictor.model(normalised(torch.tensor(np.array(image)).permute(2, 0, 1))[None])[0].sigmoid().tolist()
    expected = sorted(zip(scores, predictor.classes, strict=True), reverse=True)
    assert found == [{"label": name, "score": pytest.approx(p, abs=0.02)} for p, name in expected if p >= threshold]
    assert (len(found) > 1) == (threshold < 1)
    assert Image.open("found/pictures/a.jpg").height == 400 + 22 * len(found)  # a bar for each


@torch.no_grad()
def test_a_multi_label_model_exports_its_sigmoid_scores(tagger):
    assert command("export", *weights_of(tagger), "--output", "model.onnx") == 0
    session, pixels = opened(), noise(3, 3, 40, 50)
    model = Predictor(tagger / "run" / "model_final.pth", tagger / "model.py", "cpu").model
    torch.testing.assert_close(run(session, pixels), {"scores": model(normalised(pixels)).sigmoid()}, atol=1e-4, rtol=0)
    assert metadata(session)["task"] == "multi_label"
    exported = Predictor("model.onnx", tagger / "model.py").model
    torch.testing.assert_close(
        exported(normalised(pixels)).sigmoid(), model(normalised(pixels)).sigmoid(), atol=1e-4, rtol=0
    )


def test_a_multi_label_model_is_checked_and_the_wrong_sign_is_found(tagger, capsys):
    assert command("check-model", "--config", tagger / "config.yaml") == 0
    assert command("new", "wrong_tagger", "--task", "multi_label") == 0
    model = Path("projects/wrong_tagger/model.py")
    model.write_text(model.read_text().replace("with_logits(logits", "with_logits(-logits"))
    assert command("check-model", "--config", model.with_name("config.yaml")) == 2
    assert re.search("FAIL Overfitting .*labels right.*sign", capsys.readouterr().out)


def test_a_multi_label_run_is_reported_with_a_table_of_its_classes(tagger, capsys):
    assert command("report", tagger / "run", "--output", "report.html") == 0
    assert re.search(r"run: mAP \d+\.\d\d\n", capsys.readouterr().out)
    page = Path("report.html").read_text()
    assert "triangle" in page
    assert "AP-triangle" not in page


def test_check_data_lets_an_image_have_several_labels_only_for_multi_label(capsys):
    for name in "abcd":
        Path("tags").mkdir(exist_ok=True)
        Image.new("RGB", (20, 20), (ord(name), 0, 0)).save(f"tags/{name}.png")
    Path("tags/_classes.csv").write_text("filename,cat,dog\na.png,1,1\nb.png,0,1\nc.png,1,0\nd.png,1,0\n")
    for split in ("train", "val"):
        write_coco(f"boxes/{split}/_annotations.coco.json", f"boxes/{split}")
    assert command("check-data", "--data", "tags", "--config", "classify_r18") == 2
    for data in ("tags", "boxes"):
        assert command("check-data", "--data", data, "--config", "multi_label_r18", "--output", f"of_{data}") == 0
        assert Path(f"of_{data}/samples.png").exists()


@pytest.fixture
def brightness(tmp_path_factory):
    """A config of a plain task, and the arguments that name its trained weights."""
    plugin = tmp_path_factory.getbasetemp() / "lightness_plugin.py"
    plugin.write_text(BRIGHTNESS)
    settings = {"PLUGINS": [str(plugin)], "MODEL.NAME": "brightness_net", "DATASETS.TRAIN": ["greys"]}
    solver = {"MAX_ITER": 2, "IMS_PER_BATCH": 4, "BASE_LR": 0.001}
    Path("plain.yaml").write_text(json.dumps(settings | {"SOLVER": solver, "INPUT.SIZE": 8, "OUTPUT_DIR": "run"}))
    train(config("plain.yaml"))
    return "--weights", "run/model_final.pth", "--plugins", plugin


def test_a_plain_task_is_checked_profiled_and_reported(brightness, capsys):
    assert command("check-model", "--config", "plain.yaml") == 0
    assert command("check-model", "--config", "plain.yaml", "MODEL.ARGS.learns", False) == 2
    assert "Failed: Overfitting." in capsys.readouterr().out
    assert command("profile", "--config", "plain.yaml", "--seconds", 0.01) == 0
    assert command("report", "run", "--output", "report.html") == 0
    capsys.readouterr()
    assert command("check-data", "--config", "plain.yaml", "--data", ".", "--json", "--output", "sheet") == 0
    assert json.loads(capsys.readouterr().out)["splits"] == {"train": {"images": 32, "annotations": 0}}
    assert Path("sheet/samples.png").exists()


def test_a_plain_task_exports_its_models_tensor(brightness):
    assert command("export", *brightness, "--output", "model.onnx") == 0
    state, pixels = torch.load("run/model_final.pth")["model"], noise(5, 3, 6, 9)
    expected = 10 * (normalised(pixels).mean((2, 3)) @ state["weight"][0] + state["bias"])
    torch.testing.assert_close(run(opened(), pixels), {"output": expected}, atol=1e-4, rtol=0)


def test_a_command_names_what_the_task_lacks(brightness, capsys):
    Image.new("RGB", (8, 8)).save("a.png")
    assert command("predict", *brightness, "--input", "a.png", "--output", "found") == 2
    assert "'lightness' has no method `to_records`" in capsys.readouterr().err
    assert command("new", "mine", "--task", "lightness", *brightness[2:]) == 2
    assert re.search("has no `template`.*classification, detection, multi_label", capsys.readouterr().err)
    assert not Path("found").exists()
    assert not Path("projects").exists()


def test_new_offers_a_plugins_task_and_its_project_trains():
    Path("sorting_plugin.py").write_text(
        "from framework import TASKS\n@TASKS.register('sorting')\nclass Sorting(TASKS.get('classification')): ...\n"
    )
    assert command("new", "sorter", "--task", "sorting") == 2
    assert command("new", "sorter", "--task", "sorting", "--plugins", "sorting_plugin.py") == 0
    cfg = config("projects/sorter/config.yaml", "SOLVER.MAX_ITER", 1)
    assert [Path(plugin).name for plugin in cfg.PLUGINS] == ["sorting_plugin.py", "model.py"]
    train(cfg)
    assert Predictor("output/sorter/model_final.pth", cfg.PLUGINS).task == "sorting"
