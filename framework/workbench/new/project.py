"""Writes a new project from a task's templates."""

import os
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from framework.config.node import get_cfg, make_choice
from framework.config.plugins import import_plugins
from framework.config.sources import locate_plugin
from framework.errors import UserError
from framework.registry import DATASETS, TASKS
from framework.registry.component import Component

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_SAMPLES = 4
_BASE_TEMPLATES = Path(__file__).with_name("templates")


def write_project(name: str, task_name: str, parent: Path, plugins: Sequence[str] = ()) -> Path:
    """Writes the folder `parent / name`, and returns it. `plugins` register the task, if it is not built in."""
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a project. Give up to 64 letters, digits, _ and -, such as my_net.")
    folder = parent / name
    if os.path.lexists(folder):
        raise UserError(f"{folder} is there already, and is left as it is. Choose another name.")
    plugins = [str(locate_plugin(plugin)) for plugin in plugins]
    import_plugins(plugins)
    task, module = _find_task(task_name), name.replace("-", "_").lower()
    words = "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name))
    values = {
        "name": name,
        "class_name": words.removesuffix("Net") + "Net",
        "folder": shlex.quote(folder.as_posix()),
        "task": task_name,
        "dataset": task.generated_dataset,
        "plugins": plugins,
        "plugin_arguments": shlex.join([*plugins, (folder / "model.py").as_posix()]),
    }
    texts = _render(Path(task.template), values)
    texts[f"test_{module}.py"] = texts.pop("test.py")
    samples = _make_samples(task_name, task.generated_dataset) if task.generated_dataset else []
    try:
        folder.mkdir(parents=True)
        for file, text in texts.items():
            (folder / file).write_text(text, "utf-8")
        for number, image in enumerate(samples):
            (folder / "samples").mkdir(exist_ok=True)
            image.save(folder / "samples" / f"{number}.png")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise UserError(f"{folder} cannot be written to: {error.strerror}.") from None
    return folder


def _find_task(name: str) -> Any:
    """Returns the class of a task that has a template."""
    offered = {key: entry.target for key, entry in TASKS.entries().items() if getattr(entry.target, "template", None)}
    if name not in offered:
        problem = "has no `template`" if name in TASKS else "is not registered, and a plugin's needs --plugins"
        raise UserError(f"--task: the task {name!r} {problem}. These have a template: {', '.join(sorted(offered))}.")
    return offered[name]


def _render(templates: Path, values: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each NAME.jinja by NAME. The task's templates replace or extend the base ones."""
    base = jinja2.FileSystemLoader(_BASE_TEMPLATES)
    loader = jinja2.ChoiceLoader([jinja2.FileSystemLoader(templates), base, jinja2.PrefixLoader({"base": base})])
    engine = jinja2.Environment(
        loader=loader, keep_trailing_newline=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    if not (templates / "model.py.jinja").is_file():
        raise UserError(f"The task's `template`, {templates}, has to be a folder that holds model.py.jinja.")
    files = {file.name for folder in (templates, _BASE_TEMPLATES) for file in folder.glob("*.jinja")}
    return {file.removesuffix(".jinja"): engine.get_template(file).render(values) for file in files}


def _make_samples(task_name: str, dataset_name: str) -> list[Image.Image]:
    """Returns a few test images of a generated dataset, under the default config and model options."""
    cfg, choice = get_cfg(), make_choice({"NAME": dataset_name, "ARGS": {"split": "test"}}, "generated_dataset")
    task = Component(TASKS, make_choice(task_name, "--task")).build(cfg, model_options=defaultdict(bool))
    dataset = Component(DATASETS, choice).build(cfg, task=task)
    return [dataset[number][0] for number in range(_SAMPLES)]
