from pathlib import Path

import pytest

from framework.cli import main
from framework.config import plugins


@pytest.mark.parametrize("name", ["../up", "my net", "1st", "a\nb", ""])
def test_a_name_that_cannot_be_a_folder_and_a_model_is_refused(name):
    assert main(["new", name]) == 2
    assert list(Path().iterdir()) == []


def test_a_project_that_is_there_is_left_alone():
    assert main(["new", "mine"]) == 0
    Path("projects/mine/model.py").write_text("my work")
    assert main(["new", "mine", "--task", "detection"]) == 2
    assert Path("projects/mine/model.py").read_text() == "my work"


@pytest.mark.parametrize(("task", "counts"), [("detection", "10 images of 3"), ("classification", "8 images of 2")])
def test_the_users_own_data_takes_the_place_of_the_shapes(blocks, task, counts, capsys):
    for name in ("train", "val"):
        for label, file in enumerate(sorted(Path("blocks", name).iterdir())[:8]):
            Path("pets", name, "ab"[label % 2]).mkdir(parents=True, exist_ok=True)
            Path("pets", name, "ab"[label % 2], file.name).hardlink_to(file)
    assert main(["new", f"Own-{task}", "--task", task, "--folder", "my work"]) == 0
    data = "blocks" if task == "detection" else "pets"
    assert main(["train", "--config", f"my work/Own-{task}/config.yaml", "--data", data, "SOLVER.MAX_ITER", "1"]) == 0
    assert counts in capsys.readouterr().out


@pytest.fixture
def install(monkeypatch):
    """Puts a package on the path as pip would, with the entry point."""

    def install(module, code):
        Path("site/lab-1.0.dist-info").mkdir(parents=True)
        Path("site/lab-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
        Path("site/lab-1.0.dist-info/entry_points.txt").write_text(f"[visionrig.plugins]\nlab = {module}\n")
        Path(f"site/{module}.py").write_text(code)
        monkeypatch.syspath_prepend(Path("site").absolute())
        plugins._import_installed.cache_clear()

    return install


def test_an_installed_package_adds_its_plugins(install, capsys):
    install("lab_models", "from framework import MODELS\nMODELS.register('lab_net')(lambda num_classes: None)")
    assert main(["list"]) == 0
    assert "lab_net" in capsys.readouterr().out


def test_an_installed_plugin_that_fails_shows_its_own_traceback(install, capsys):
    install("lab_broken", "import a_missing_dependency")
    assert main(["train", "--config", "coco_r18", "MODEL.NAME", "lab_other"]) == 1
    message = capsys.readouterr().err
    assert all(part in message for part in ('lab_broken.py", line 1', "a_missing_dependency", "package lab"))
    assert "registered" not in message
