"""What a report knows of runs beyond their configs: their pixels, labels, starting weights and lengths."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

from framework import DATASETS, MODELS, train
from framework.data.datasets.build import build_training_set
from framework.data.datasets.digests import digest_test_set
from tests.block_files import edit_blocks, write_blocks
from tests.digits import command, on_digits, write_digits
from tests.runs import TOY, config
from tests.workbench.report.test_report_seeds import BASE, groups, printed, seeds

Toy, ToyNet = DATASETS.get("toy"), MODELS.get("toy_net")
NOT_COMPARED = "Its test set is not that of base, so the two are not compared."


def as_released(*folders):
    for folder in folders:
        Path(folder, "provenance.json").unlink(missing_ok=True)


def invert(file):
    ImageOps.invert(Image.open(file)).save(file)


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_same_names_with_other_pixels_are_another_dataset_and_a_moved_one_is_the_same(split, capsys):
    write_digits("digits/train", count=4)
    write_digits("digits/val", count=2, seed=1)
    for copy in ("moved", "edited"):
        shutil.copytree("digits", copy)
    invert(min(Path("edited", split, "a").iterdir()))
    for folder, data in (("base", "digits"), ("moved_run", "moved"), ("edited_run", "edited")):
        train(on_digits("OUTPUT_DIR", folder, "DATASETS.ROOT", data, "SOLVER.MAX_ITER", 1))
    for _ in ("by provenance.json", "by the checkpoints"):
        lines = printed(capsys, "base", "moved_run", "edited_run")
        warnings = [line for line in lines if line.startswith("WARNING")]
        assert warnings == ([f"WARNING: edited_run: {NOT_COMPARED}"] if split == "val" else [])
        as_released("base", "moved_run", "edited_run")


def test_seeds_between_which_a_training_image_changed_are_not_one_setting(capsys):
    write_digits("digits/train", count=4)
    write_digits("digits/val", count=2, seed=1)
    for seed in range(3):
        if seed == 2:
            invert("digits/train/a/0_0.png")
        train(on_digits("OUTPUT_DIR", f"base_{seed}", "SEED", seed, "SOLVER.MAX_ITER", 1))
    runs = ("base_0", "base_1", "base_2")
    for _ in ("by provenance.json", "by the checkpoints"):
        assert groups(*runs) == {"base": 2, "base_2": 1}
        assert "since the pixels or labels of their training data differ" in printed(capsys, *runs)[-2]
        as_released(*runs)


@pytest.mark.parametrize("field", ["labels", "images"])
def test_a_plugins_test_set_with_one_other_label_or_pixel_is_another(field, toy, capsys):
    @DATASETS.register("edited")
    class Edited(Toy):
        def __init__(self):
            super().__init__()
            if Path("edit").exists():
                values = getattr(self, field).view(-1)
                values[7] = (values[7] + 1) % 3

    for folder in ("base", "same", "mine"):
        if folder == "mine":
            Path("edit").touch()
        train(toy("OUTPUT_DIR", folder, "DATASETS.TEST", "edited", "SOLVER.MAX_ITER", 1))
    lines = printed(capsys, "base", "same", "mine")
    assert [line for line in lines if line.startswith("WARNING")] == [f"WARNING: mine: {NOT_COMPARED}"]


@pytest.mark.parametrize("holds_paths", [True, False])
def test_eval_only_tells_other_pixels_in_the_files_that_a_plugins_dataset_lists(holds_paths, capsys):
    @DATASETS.register("listed")
    class Listed:
        def __init__(self, root: Path):
            self.root, self.classes = root, Toy().classes
            files = sorted(root.glob("*/*.png"))
            self.items = [(file if holds_paths else str(file.relative_to(root)), 0) for file in files]

        def __len__(self):
            return len(self.items)

        def __getitem__(self, index):
            name, label = self.items[index]
            return Image.open(self.root / name).convert("RGB"), label

    write_digits(count=2)
    for copy in ("moved", "edited"):
        shutil.copytree("digits", copy)
    invert("edited/c/0_1.png")
    for folder, data in (("base", "digits"), ("same", "moved"), ("mine", "edited")):
        test_set = ("DATASETS.TEST", f"{{NAME: listed, ARGS: {{root: {data}}}}}")
        assert command("train", "--eval-only", "--config", TOY, "OUTPUT_DIR", folder, *test_set) == 0
    capsys.readouterr()
    lines = printed(capsys, "base", "same", "mine")
    assert [line for line in lines if line.startswith("WARNING")] == [f"WARNING: mine: {NOT_COMPARED}"]


@pytest.mark.parametrize(
    "change", [{"bbox": [1, 2, 30, 40]}, {"category_id": 2}, {"iscrowd": 1}, {"segmentation": [[0, 0, 9, 0, 9, 9]]}]
)
def test_one_edited_annotation_changes_a_detection_sets_digests(change):
    def digests(*overrides):
        cfg = config("mask_rcnn_r18_small", "DATASETS.ROOT", "blocks", "DATASETS.TRAIN", "detection", *overrides)
        return digest_test_set(build_training_set(cfg))

    write_blocks(Path("blocks"))
    before = digests()
    assert digests("MODEL.MASK_ON", False)["content"] == before["content"]
    edit_blocks("train", lambda document: document["annotations"][0].update(change))
    name = "masks" if "segmentation" in change else "content"
    assert digests()[name] != before[name]


def test_an_extended_run_is_no_seed_of_a_shorter_one_or_of_one_that_had_other_learning_rates(toy, capsys):
    def run(seed, steps):
        train(
            toy("OUTPUT_DIR", f"base_{seed}", "SEED", seed, "SOLVER.MAX_ITER", steps, "SOLVER.LR_SCHEDULER", "cosine")
        )

    for seed, steps in ((0, 4), (1, 2), (2, 2), (1, 4)):
        run(seed, steps)
    assert list(groups("base_0", "base_1", "base_2").values()) == [1, 1, 1]
    assert "since one was extended, and so had other learning rates" in printed(capsys, "base_0", "base_1")[-2]
    run(2, 4)
    assert groups("base_0", "base_1", "base_2") == {"base_0": 1, "base": 2}


def test_runs_that_started_from_other_weights_at_one_path_are_not_one_setting(toy):
    for seed in range(3):
        if seed != 1:
            torch.save(ToyNet(3).state_dict(), "start.pth")
        train(toy("OUTPUT_DIR", f"base_{seed}", "SEED", seed, "SOLVER.MAX_ITER", 1, "MODEL.WEIGHTS", "start.pth"))
    assert groups("base_0", "base_1", "base_2") == {"base": 2, "base_2": 1}


@pytest.mark.parametrize("name", ["token_mixer", "start_token"])
def test_runs_that_differ_in_a_value_that_looks_like_a_secret_are_not_one_setting(name, toy):
    @MODELS.register("mixer")
    class Mixer(ToyNet):
        def __init__(self, num_classes: int, token_mixer: str = "avgpool", start_token: str = "avgpool"):
            super().__init__(num_classes)

    for seed, value in enumerate(["maxpool", "maxpool", "attention"]):
        model = ("MODEL.NAME", "mixer", f"MODEL.ARGS.{name}", value)
        train(toy("OUTPUT_DIR", f"base_{seed}", "SEED", seed, "SOLVER.MAX_ITER", 1, *model))
    assert groups("base_0", "base_1", "base_2") == {"base": 2, "base_2": 1}
    assert "maxpool" not in Path("base_0/provenance.json").read_text()


def test_released_runs_with_a_masked_setting_are_not_one_setting_but_a_password_is_no_setting(capsys):
    folders = seeds("masked", BASE[:2], "MODEL: {ARGS: {token_mixer: '***'}}")
    assert "config.yaml has *** for MODEL.ARGS.token_mixer, which may have differed" in printed(capsys, *folders)[1]
    assert groups(*seeds("base", BASE, "MODEL: {ARGS: {password: '***', hf_token: '***'}}")) == {"base": 3}


@pytest.mark.parametrize("suffix", ["tex", "md", "csv", "html"])
def test_an_edit_inside_a_table_is_never_overwritten(suffix, capsys):
    folders, file = seeds("base", BASE), Path(f"table.{suffix}")
    for count in (2, 3):
        assert command("report", *folders[:count], "--output", file) == 0
    file.write_bytes(edited := file.read_bytes().replace(b"base", b"Ours"))
    assert b"Ours" in edited
    assert command("report", *folders, "--output", "other.md", "--output", file) == 2
    assert f"{file} would be replaced, but it has been edited" in capsys.readouterr().err
    assert (file.read_bytes(), Path("other.md").exists()) == (edited, False)
