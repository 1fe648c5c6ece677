"""Built-in components are imported when they are asked for, and no sooner."""

import json
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import framework
from framework import Registry
from framework.config.declared import import_built_in_keys
from framework.registry import built_in
from framework.registry.registry import registries
from tests.runs import REPOSITORY
from tests.small_files import write_mnist

RELEASED_CLASSIFIER = Path(__file__).with_name("released_mnist_cnn.yaml")


def imported_by(program):
    """Returns the names of the modules that a new interpreter has at the end of the program."""
    listing = "\nimport json, sys; json.dump(list(sys.modules), open('modules.json', 'w'))"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(REPOSITORY)!r})\n{program}{listing}"], check=True
    )
    return set(json.loads(Path("modules.json").read_text()))


def test_the_tables_name_every_built_in_and_its_module():
    import_built_in_keys()
    for module in pkgutil.walk_packages(framework.__path__, "framework."):
        if re.search(
            r"^ *@?[A-Z_]+\.register\(",
            Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8"),
            re.M,
        ):
            import_module(module.name)
    ours = [registry for registry in registries().values() if registry._owner.startswith("framework.")]
    assert len(ours) > 20
    for registry in ours:
        assert {name: each.target.__module__ for name, each in registry._built_in.items()} == registry._module_of


def test_a_plugins_registry_imports_a_module_when_it_is_needed(monkeypatch):
    Path("lazy").mkdir()
    Path("lazy/__init__.py").write_text(
        "from framework import Registry\nTHINGS = Registry('thing', {'.one': ['a'], '.two': ['b']})"
    )
    Path("lazy/one.py").write_text("from . import THINGS\nTHINGS.register('a')(dict)")
    Path("lazy/two.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(".")
    things: Registry = import_module("lazy").THINGS
    assert (things.get("a"), things.is_from_plugin("a"), things.names()) == (dict, True, ["a", "b"])


@pytest.mark.slow
def test_keys_and_suggestions_need_no_torch_and_no_component():
    modules = imported_by(
        """
import contextlib, framework
for registry in (framework.MODELS, framework.HOOKS, framework.HEADS):
    with contextlib.suppress(framework.UserError):
        registry.get("fcoss")
cfg = framework.get_cfg()
cfg.merge_from_file("mask_rcnn_r18_small")
"""
    )
    assert "torch" not in modules
    assert {name for name in modules if "detection" in name} == {"framework.detection", "framework.detection.keys"}


@pytest.mark.slow
def test_a_classifiers_run_imports_only_what_it_uses():
    write_mnist(Path("mnist"))
    modules = imported_by(
        f"""
import framework, torch, yaml
from framework.cli import main
from framework.config.node import stored_cfg
released = {str(RELEASED_CLASSIFIER)!r}
for steps, config in enumerate(["mnist_cnn", released], 1):
    words = "--data", "mnist", "OUTPUT_DIR", "run", "SOLVER.MAX_ITER", str(steps)
    assert main(["train", "--config", config, *words]) == 0
weights = torch.load("run/model_final.pth")
torch.save(weights | {{"format": 6, "config": yaml.safe_load(open(released))}}, "released.pth")
framework.Predictor("released.pth")
assert "framework.detection" not in sys.modules
torch.save(weights["model"], "bare.pth")
framework.Predictor("bare.pth", config="run/config.yaml")
"""
    )
    unused = r"detection|hotcoco|multi_label|hooks\.(ema|wandb|mlflow|freeze)|solver\.(muon|lamb|apex)"
    # Bare tensors might be Detectron2's ResNet, so the converters look at their names.
    looking = {f"framework.detection{inner}" for inner in ("", ".weights", ".weights.converters")}
    assert {name for name in modules if re.search(rf"^(framework\..*)?({unused})", name)} == looking
    assert modules.isdisjoint(built_in.READERS)
    assert "Resuming at step 1" in Path("run/log.txt").read_text()
