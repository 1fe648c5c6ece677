"""Detection is a plugin: it uses nothing that a user's folder could not."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from framework.registry import built_in
from tests.block_files import write_blocks
from tests.runs import REPOSITORY, final_weights, losses, results, train_net
from tests.warm_start import warm_python

TRAIN_AND_LIST_MODULES = """
import sys
from framework.cli import main

assert main(["train", *sys.argv[1:]]) == 0
print(*{name.split(".")[2] for name in sys.modules if name.startswith("framework.detection.")})
"""


def copy_under_other_names(folder):
    """Prefixes each name in the core's registries with `my_`, and renames one of the config keys."""
    shutil.copytree(REPOSITORY / "framework" / "detection", folder, ignore=shutil.ignore_patterns("__pycache__"))
    tables = {name: table for name, table in vars(built_in).items() if name.isupper()}
    for file in folder.rglob("*.py"):
        text = re.sub(rf'(@(?:{"|".join(tables)})\.register\(\s*")', r"\1my_", file.read_text())
        text = re.sub(r'(task=|dataset = )"detection"', r'\1"my_detection"', text)
        text = text.replace('evaluators = ("coco",)', 'evaluators = ("my_coco",)')
        file.write_text(text.replace("RPN_MATCHER", "MY_MATCHER").replace("rpn_matcher", "my_matcher"))
    modules = [module for table in tables.values() for module in table if module.startswith("framework.detection.")]
    with (folder / "__init__.py").open("a") as file:
        file.writelines(
            f"import_module({module.removeprefix('framework.detection')!r}, __name__)\n" for module in modules
        )


@pytest.mark.slow
def test_a_copy_of_the_folder_trains_mask_rcnn_bit_for_bit():
    write_blocks(Path("blocks"))
    copy_under_other_names(Path("my_detection"))

    shutil.copytree(REPOSITORY / "configs", "configs")
    shutil.copytree("configs", "my_configs")
    recipe = Path("my_configs/faster_rcnn_r18_small.yaml")
    recipe.write_text(recipe.read_text().replace("RPN_MATCHER", "MY_MATCHER") + "PLUGINS: [../my_detection]\n")

    def arguments(prefix):
        def split(name):
            return [{"NAME": f"{prefix}detection", "ARGS": {"split": name}}]

        regions = {"candidates": [50, 50], "proposals": [30, 30], "regions_per_image": 16}
        sizes = {"MIN_SIZE_TRAIN": 64, "MIN_SIZE_TEST": 64}
        transforms = {"TRAIN_TRANSFORMS": ["flip", "crop", "resize_short_side", f"{prefix}mosaic"]}
        return (
            *("--config", f"{prefix}configs/mask_rcnn_r18_small.yaml", "--data", "blocks"),
            *("OUTPUT_DIR", f"{prefix}run"),
            *("MODEL.NAME", f"{prefix}mask_rcnn", "MODEL.BACKBONE.WEIGHTS", "", "INPUT", sizes | transforms),
            *("DATASETS", {"TRAIN": split("train"), "TEST": split("val")}, "DATALOADER.NUM_WORKERS", 0),
            *("SOLVER", {"MAX_ITER": 2, "IMS_PER_BATCH": 2}, "LOG_INTERVAL", 1),
            *("MODEL.ARGS", regions | {"score_threshold": 0.0, "anchor_scale": 4}, "TEST.DETECTIONS_PER_IMAGE", 5),
        )

    train_net(*arguments(""))
    copied = warm_python("-c", TRAIN_AND_LIST_MODULES, "PLUGINS", "my_detection", *arguments("my_"))
    assert copied.returncode == 0, copied.stdout
    # The recipe's keys are looked up. No dataset, model or task is.
    assert set(copied.stdout.splitlines()[-1].split()) == {"keys"}
    assert "MY_MATCHER" in Path("my_run/config.yaml").read_text()
    torch.testing.assert_close(final_weights("my_run"), final_weights("run"), atol=0, rtol=0)
    assert (losses("my_run"), results("my_run")) == (losses("run"), results("run"))
    masks = [Path(run, "detections_segm.json").read_text() for run in ("run", "my_run")]
    assert masks[0] == masks[1] != "[]\n"


def test_the_linter_keeps_plugins_from_every_private_module_with_no_exemption():
    contracts = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    assert not [key for contract in contracts for key in contract if key.startswith("ignore")]
    (contract,) = (each for each in contracts if "framework.detection" in each.get("source_modules", ()))
    layers = {f"framework.{name}" for layer in contracts[0]["layers"] for name in layer.split(" | ")}
    public = {"framework.comm", "framework.rle"}
    assert layers - public - set(contract["source_modules"]) == set(contract["forbidden_modules"])
