from pathlib import Path

import pytest
from torch import nn

from framework import MODELS, UserError, train
from framework.config.plugins import import_plugins
from framework.registry import OPTIMIZERS, Registry
from framework.registry.component import Component
from tests.runs import TOY, config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER:\n  OPTIMIZER: adamm", "a.yaml:3: SOLVER.OPTIMIZER.NAME: no optimizer .* Did you mean adam"),
        ("MODEL:\n  ARGS:\n    dropuot: 1", "a.yaml:4: MODEL.ARGS.dropuot is not an argument .* Did you mean dropout"),
        ("SOLVER: {LR_SCHEDULER: multistep}", "a.yaml:2: SOLVER.LR_SCHEDULER.ARGS lacks `milestones`"),
        ("SOLVER.OPTIMIZER.ARGS.lr: 1", "Set SOLVER.BASE_LR instead"),
        ("HOOKS: [{NAME: step_counter, PRIORITY: HIHG}]", "a.yaml:2: HOOKS.0.PRIORITY: .* Did you mean HIGH"),
        ("HOOKS: [{ARGS: {}}]", "HOOKS.0.NAME: no hook"),
    ],
)
def test_a_wrong_name_or_argument_is_refused_before_anything_is_written(text, message):
    Path("a.yaml").write_text(f"_BASE_: {TOY}\n{text}")
    with pytest.raises(UserError, match=message):
        train(config("a.yaml"))
    assert not Path("output").exists()


def test_a_module_without_a_constructor_takes_no_arguments():
    registry = Registry("model", ())
    registry.register("classifier")(type("Bare", (nn.Module,), {}))
    with pytest.raises(UserError, match="width is not an argument"):
        Component(registry, config("coco_r18", "MODEL.ARGS.width", "3").MODEL)


def test_two_plugins_cannot_share_a_name():
    registry = Registry("thing", ())
    registry.register("a")(dict)
    with pytest.raises(UserError, match=r"both builtins\.dict and builtins\.list"):
        registry.register("a")(list)


def test_a_plugin_wins_over_a_built_in_name(monkeypatch):
    monkeypatch.setattr(OPTIMIZERS, "_plugins", {})
    OPTIMIZERS.register("adam")(dict)
    assert OPTIMIZERS.entries()["adam"].target is dict


def test_registering_wrongly_is_an_error():
    with pytest.raises(TypeError, match="under a name"):
        MODELS.register(nn.Linear)


def test_subclassing_a_registered_function_is_refused_with_what_to_do():
    with pytest.raises(UserError, match=r"test_registry.py:\d+: the optimizer 'adam' is a function.* calls it"):

        class Mine(OPTIMIZERS.get("adam")): ...


def write_plugin(path, name, extra=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"from framework import MODELS\n{extra}\n@MODELS.register({name!r})\ndef make(): ...")


def test_plugins_are_files_folders_packages_or_modules(monkeypatch):
    write_plugin("one/model.py", "from_file", "import neighbour_of_plugin")
    Path("one/neighbour_of_plugin.py").touch()
    write_plugin("two/model.py", "from_same_file_name")
    write_plugin("two/json.py", "from_name_of_a_library")
    write_plugin("two/test_model.py", "from_test_file")
    write_plugin("a package é/inner.py", "from_package")
    Path("a package é/__init__.py").write_text("from . import inner")
    write_plugin("site/installed_plugin.py", "from_module")
    monkeypatch.syspath_prepend("site")

    for _ in range(2):
        import_plugins(["one/model.py", "two", "a package é", "installed_plugin"])
    registered = {name for name in MODELS.entries() if name.startswith("from_")}
    assert registered == {"from_file", "from_same_file_name", "from_name_of_a_library", "from_package", "from_module"}


@pytest.mark.parametrize("plugin", ["gone.py", "no_such_module", "no_such.module", "some/where"])
def test_a_missing_plugin_is_named(plugin):
    with pytest.raises(UserError, match=plugin):
        import_plugins([plugin])


def test_a_plugin_that_fails_raises_its_own_error():
    Path("broken_plugin.py").write_text("import a_library_that_is_absent")
    with pytest.raises(ModuleNotFoundError, match="a_library_that_is_absent"):
        import_plugins(["broken_plugin.py"])
