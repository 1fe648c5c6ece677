import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch

import framework
from benchmarks.speed.comparison import page as comparison_page
from framework import get_cfg, make_data_loader, train
from framework.config.aliases import ALIASES
from framework.config.declared import all_keys
from framework.resolve import resolve_config
from tests.dataset_files import write_image
from tests.photos import write_photos
from tests.releases import check_out
from tests.runs import REPOSITORY, config, final_weights, losses, metrics, results
from tests.warm_start import visionrig, warm_python

DOCS = REPOSITORY / "docs"
CODE = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)


def code_blocks(page):
    return CODE.findall((DOCS / page).read_text(encoding="utf-8"))


def released_blocks(commit, pages):
    return [block for page in pages for block in CODE.findall((check_out(commit) / "docs" / page).read_text("utf-8"))]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["", pytest.param("0da0089", marks=pytest.mark.git)], ids=["today", "released"])
def test_every_example_of_adding_a_component_runs(blocks, release):
    topics = [f"extending/{topic}.md" for topic in ("models", "detectors", "hooks", "data", "solver", "tasks")]
    pages = (*topics, "extending.md", "api.md")
    examples = released_blocks(release, pages) if release else [block for page in pages for block in code_blocks(page)]
    run_examples(examples, "depth", "groups")
    brief = ("DATASETS.ROOT", "blocks", "SOLVER.MAX_ITER", 1, "INPUT", {"MIN_SIZE_TRAIN": 64, "MIN_SIZE_TEST": 64})
    train(config("projects/diou/diou.yaml", *brief))
    assert metrics("output/diou")[0]["loss_box_reg"] > 0
    assert {"lr/head", "lr/depth_1"} <= metrics("output/groups")[-1].keys()
    assert resolve_config(config("streams.yaml")).DATASETS.STREAMS.unlabelled.IMS_PER_BATCH == 96
    assert results("output/depth")["error"] < 0.02

    brief = ("PLUGINS", "projects/tiny/average.py", "HOOKS", "uniform_average", "OUTPUT_DIR", "averaged")
    train(config("projects/all_mine/all_mine.yaml", *brief))
    assert losses("averaged") == losses("output/all_mine")
    assert not torch.equal(*(final_weights(run)["backbone.weight"] for run in ("averaged", "output/all_mine")))

    for number in range(20):
        write_image(f"flat/{'ab'[number % 2]}.{number}.jpg")
    data = {"ROOT": "flat", "TRAIN": [{"NAME": "every_nth", "ARGS": {"dataset": "flat"}}], "TEST": []}
    flat = ("projects/all_mine/all_mine.yaml", "PLUGINS", "projects/flat", "OUTPUT_DIR", "new", "DATASETS", data)
    assert len(make_data_loader(config(*flat)).dataset) == 10
    held_out = ("DATASETS.TEST", [{"NAME": "flat", "ARGS": {"split": "val"}}])
    assert len(make_data_loader(config(*flat, *held_out)).dataset) == 8


@pytest.mark.slow
@pytest.mark.git
def test_the_examples_of_the_first_releases_docs_run_unchanged(blocks):
    run_examples(released_blocks("514102f", ("extending.md", "api.md")))


def run_examples(examples, *further_runs):
    for language, code in sorted(examples, key=lambda example: example[0] == "sh"):  # the files first
        if language == "sh":
            program, *arguments = shlex.split(code)
            by_hand = program == "python"
            result = warm_python(*arguments, env={"PYTHONPATH": str(REPOSITORY)}) if by_hand else visionrig(*arguments)
            assert result.returncode == 0, result.stdout
        else:
            file = Path(code.splitlines()[0].removeprefix("# "))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)

    assert sorted(os.listdir("output")) == sorted(["all_mine", "by_hand", "hook", "tiny_sample", *further_runs])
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
    result = warm_python(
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
    Path("a.yaml").write_text(next(code for language, code in code_blocks("classification.md") if language == "yaml"))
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
    rows += [(name.replace(".NAME", ".ARGS"), "{}", mark) for name, _, mark in rows if name.endswith(".NAME")]
    assert {name: bool(mark) for name, _, mark in rows} == {
        name: getattr(key, "free", False) for name, key in all_keys().items()
    }
    documented = get_cfg()
    documented.merge_from_list([word for name, default, _ in rows for word in (name, default)])
    assert [documented.at(name) for name in all_keys()] == [get_cfg().at(name) for name in all_keys()]


def test_every_alias_is_documented():
    page = (DOCS / "migrating.md").read_text(encoding="utf-8")
    assert all(f"| `{alias.flag} {alias.metavar}` | `{alias.key}` |" in page for alias in ALIASES)


def test_links_between_pages_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text("utf-8")), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "projects").rglob("README.md"), *DOCS.rglob("*.md")]
    links = [
        (page.parent / to if to else page, anchor)
        for page in pages
        for to, anchor in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", CODE.sub("", page.read_text("utf-8")))
    ]
    assert links
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors(to))] == []


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"[\w/]+\.py", (DOCS / "architecture.md").read_text("utf-8"))
    assert named
    assert [name for name in named if not (REPOSITORY / "framework" / name).exists()] == []


@pytest.mark.parametrize("term", ["ddp", "fsdp", "ema", "mixup", "accumulation", "postprocess"])
def test_a_feature_is_found_by_its_usual_name(term):
    assert any(term in file.stem.split("_") for file in (REPOSITORY / "framework").rglob("*.py"))
