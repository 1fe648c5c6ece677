"""Writing a new project from the templates."""

import os
import re
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import jinja2

from framework.data.datasets.generated import draw_scene
from framework.errors import UserError

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_SAMPLES = 4


def write_project(name: str, task: str, parent: Path) -> Path:
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a project. Give up to 64 letters, digits, _ and -, such as my_net.")
    folder = parent / name
    if os.path.lexists(folder):
        raise UserError(f"{folder} is there already, and is left as it is. Choose another name.")
    module = name.replace("-", "_").lower()
    values = {
        "name": name,
        "module": module,
        "class_name": "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name)).removesuffix("Net")
        + "Net",
        "folder": shlex.quote(folder.as_posix()),
        "task": task,
        "detects": task == "detection",
    }
    templates = {
        "model.py": f"{task}.py",
        "config.yaml": "config.yaml",
        f"test_{module}.py": "test.py",
        "README.md": "README.md",
    }
    engine = jinja2.Environment(keep_trailing_newline=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    try:
        (folder / "samples").mkdir(parents=True)
        for file, template in templates.items():
            text = (files(__package__) / "templates" / f"{template}.jinja").read_text("utf-8")
            (folder / file).write_text(engine.from_string(text).render(values), "utf-8")
        for number in range(_SAMPLES):
            draw_scene("test", number, (96, 128), task == "detection")[0].save(folder / "samples" / f"{number}.png")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise UserError(f"{folder} cannot be written to: {error.strerror}.") from None
    return folder
