import json
import os
import re
import shlex
from pathlib import Path

import pytest

import framework
from benchmarks.comparison import page as comparison_page
from framework import get_cfg, train
from framework.config.aliases import ALIASES
from framework.config.keys import flat_keys
from framework.resolve import resolve_config
from tests.dataset_files import write_image
from tests.photos import write_photos
from tests.runs import REPOSITORY, config, final_weights, losses, metrics, python, results
from tests.warm_start import visionrig

DOCS = REPOSITORY / "docs"


def code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.slow
def test_every_example_of_adding_a_component_runs(blocks):
    for language, code in [*code_blocks("extending.md"), *code_blocks("api.md")]:
        if language == "sh":
            program, *arguments = shlex.split(code)
            by_hand = program == "python"
            result = python(*arguments, env={"PYTHONPATH": str(REPOSITORY)}) if by_hand else visionrig(*arguments)
            assert result.returncode == 0, result.stdout
        else:
            file = Path(code.splitlines()[0].removeprefix("# "))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)

    assert sorted(os.listdir("output")) == ["all_mine", "by_hand", "hook", "tiny_sample"]
    assert results("output/tiny_sample")["top1"] > 50
    assert metrics("output/hook/sample")[-1]["gradient_norm"] > 0
    assert results("output/all_mine")["mistakes"] == results("output/by_hand")["mistakes"] == 0
    assert metrics("output/all_mine")[4]["lr"] == pytest.approx(1e-2 * (1 - 9 / 20) ** 2)
    assert max(losses("output/by_hand")) == 10

    brief = ("DATASETS.ROOT", "blocks", "SOLVER.MAX_ITER", 1, "INPUT", {"MIN_SIZE_TRAIN": 64, "MIN_SIZE_TEST": 64})
    train(config("projects/laterals/laterals.yaml", *brief))
    assert final_weights("output/laterals")["neck.2.weight"].shape == (64, 512, 1, 1)

    for name in ("cat.1", "cat.2", "dog.1"):
        write_image(f"pets/{name}.jpg")
    result = python(
        "-m",
        "framework",
        "check-data",
        "--data",
        "pets",
        "--json",
        "--plugins",
        "projects/prefixes/reader.py",
        env={"PYTHONPATH": str(REPOSITORY)},
    )
    assert json.loads(result.stdout)["classes"] == ["cat", "dog"]


def test_the_options_of_the_classifiers_recipe_name_real_components():
    Path("a.yaml").write_text(next(code for language, code in code_blocks("data.md") if language == "yaml"))
    assert resolve_config(config("a.yaml")).SOLVER.STEP.ARGS == {"p": 0.5}


@pytest.mark.slow
def test_the_example_of_augmenting_on_the_device_trains_and_is_checked():
    Path("a.yaml").write_text(next(code for language, code in code_blocks("speed.md") if language == "yaml"))
    write_photos()
    brief = ("--config", "a.yaml", "--data", "photos", "MODEL.NAME", "toy_net", "SOLVER.MAX_ITER", 2)
    brief += ("PLUGINS", REPOSITORY / "tests" / "toy_plugin.py", "SOLVER.BACKBONE_MULTIPLIER", 1)
    for command in (("train", *brief), ("check-data", "--data", "photos", "--config", "a.yaml", "--output", "seen")):
        result = visionrig(*command)
        assert result.returncode == 0, result.stdout
    assert list(losses("output/a")) == [1, 2]


def test_the_performance_page_is_what_the_stored_comparison_gives():
    assert (DOCS / "performance.md").read_text(encoding="utf-8") == comparison_page.text()


def test_the_example_of_the_optional_hooks_names_real_ones():
    Path("a.yaml").write_text(code_blocks("hooks.md")[0][1])
    assert len(resolve_config(config("a.yaml")).HOOKS) == 5


def test_the_api_page_has_every_exported_name():
    assert set(framework.__all__) <= set(re.findall(r"`(\w+)[`(]", (DOCS / "api.md").read_text(encoding="utf-8")))


def test_the_example_config_loads():
    Path("a.yaml").write_text(code_blocks("config.md")[0][1])
    assert config("a.yaml").SOLVER.LR_SCHEDULER.NAME == "cosine"


def test_the_detection_examples_name_real_components():
    examples = [code for language, code in code_blocks("detection.md") if language == "yaml"]
    assert examples
    for code in examples:
        Path("a.yaml").write_text(code)
        assert resolve_config(config("a.yaml")).MODEL.NAME == "mask_rcnn"


def test_the_reference_has_every_key_with_its_default_and_whether_it_may_change():
    rows = re.findall(r"^\| `([A-Z0-9_.]+)` \| `(.*?)` \| (✓?)", (DOCS / "config.md").read_text(encoding="utf-8"), re.M)
    assert {name: bool(mark) for name, _, mark in rows} == {
        name: getattr(key, "free", False) for name, key in flat_keys().items()
    }
    documented = get_cfg()
    documented.merge_from_list([word for name, default, _ in rows for word in (name, default)])
    assert documented == get_cfg()


def test_every_alias_is_documented():
    page = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("coco_r18.md", "small_cnns.md"))
    assert all(f"| `{alias.flag} {alias.metavar}` | `{alias.key}` |" in page for alias in ALIASES)


def test_links_between_pages_lead_somewhere():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "projects").rglob("README.md"), *DOCS.glob("*.md")]
    links = [page.parent / to for page in pages for to in re.findall(r"\]\(([^:)#]+)[)#]", page.read_text("utf-8"))]
    assert links
    assert [link for link in links if not link.exists()] == []
