import shutil
import subprocess
from pathlib import Path

import pytest

from tests.runs import REPOSITORY, python, results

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


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_recipe_by_name(package, tmp_path):
    source = tmp_path / "source"
    for folder in ("framework", "configs"):
        shutil.copytree(REPOSITORY / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, source)
    pip("install", package(source), "--target", "site")
    shutil.rmtree(source)

    installed = {"PYTHONPATH": str(tmp_path / "site")}
    found = python("-c", "from framework.config.sources import recipes; print(recipes()['coco_r18'])", env=installed)
    assert Path(found.stdout.strip()).is_relative_to(tmp_path / "site")
    result = python("site/bin/visionrig", "train", "--config", "coco_r18", "SOLVER.MAX_ITER", 1, env=installed)
    assert result.returncode == 0, result.stdout
    assert "top1" in results("output/coco_r18_sample")
