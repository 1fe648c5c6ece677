import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.runs import REPOSITORY, python, results
from tests.warm_start import warm_python

pytestmark = pytest.mark.slow

PIP_OPTIONS = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def pip(*arguments):
    result = python("-m", "pip", *arguments, *PIP_OPTIONS)
    assert result.returncode == 0, result.stdout


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", "wheels")
    return next(Path("wheels").glob("visionrig-*.whl"))


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def install(package):
    """Into site/. Returns the environment in which it is used."""
    source = Path("source").absolute()
    for folder in ("framework", "configs"):
        shutil.copytree(REPOSITORY / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, source)
    pip("install", package(source), "--target", "site")
    shutil.rmtree(source)
    return {"PYTHONPATH": str(Path("site").absolute())}


def test_a_copy_from_git_runs_a_recipe_by_name(tmp_path):
    installed = install(as_git_url)
    found = python("-c", "from framework.config.sources import recipes; print(recipes()['coco_r18'])", env=installed)
    assert Path(found.stdout.strip()).is_relative_to(tmp_path / "site")
    result = python("site/bin/visionrig", "train", "--config", "coco_r18", "SOLVER.MAX_ITER", 1, env=installed)
    assert result.returncode == 0, result.stdout
    assert "top1" in results("output/coco_r18_sample")


@pytest.mark.parametrize("task", ["classification", "detection"])
def test_from_a_wheel_a_new_projects_readme_runs_from_top_to_bottom(task, tmp_path, monkeypatch):
    installed = install(as_wheel)
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    found = warm_python("-c", "import framework; print(framework.__file__)", env=installed)
    assert Path(found.stdout.strip()).is_relative_to(tmp_path / "site")
    result = warm_python("../site/bin/visionrig", "new", "my_net", "--task", task, env=installed)
    assert result.returncode == 0, result.stdout
    commands = re.findall(r"^visionrig (.*)", Path("projects/my_net/README.md").read_text(), re.M)
    assert [command.split()[0] for command in commands] == ["check-model", "train", "predict", "export", "report"]
    for command in commands:
        result = warm_python("../site/bin/visionrig", *shlex.split(command), env=installed)
        assert result.returncode == 0, result.stdout

    assert results("output/my_net")["top1" if task == "classification" else "bbox/AP50"] > 70
    predicted = json.loads(Path("output/my_net/predicted/predictions.json").read_text())
    assert "triangle" in [each["label"] for each in predicted[2]["predictions"][: 3 if task == "detection" else 1]]
    assert Path("output/my_net/model.onnx").stat().st_size > 10_000
    assert "triangle" in Path("output/my_net/report.html").read_text()
    assert list(Path("../site/framework/recipes/bases").glob("*.yaml"))
