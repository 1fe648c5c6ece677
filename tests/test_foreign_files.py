"""No command deletes or replaces a file that it cannot prove to be its own."""

import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import UserError, train
from framework.annotations.cache import cache_folder
from framework.eval_only import evaluate
from framework.io.archives import unpack_in_place
from tests.dataset_files import write, write_image
from tests.digits import command, contents, on_digits, train_digits, write_digits
from tests.runs import TOY, final_weights, sabotage

RUN_NAMES = [
    *("config.yaml", "log.txt", "metrics.jsonl", "results.json", "timing.json", "directions.json", "run.json", ".lock"),
    *("model_best.pth", "model_final.pth", "model_step_00000002.pth", "confusion_matrix.json", "worst_images.json"),
    *("checkpoints/step_1000/a.bin", "checkpoints/step_1.pth", "checkpoints/step_00000001.pth", "bare.pth"),
    *("checkpoints/step_00000001/notes.txt", "checkpoints/step_00000002/state.pth", "checkpoints/step_00000099.pth"),
    *("checkpoints/step_00000001.pth.damaged", "tensorboard/events.out.tfevents.1.host", "profile/trace_rank0.json"),
    *("plugin_source/step_00000000/toy_plugin.py", "eval/results.json", "eval/log.txt", "provenance.json"),
]
TOY_RUN = ("train", "--config", TOY, "SOLVER", "{MAX_ITER: 3, CHECKPOINT_PERIOD: 1}", "CHECKPOINT.KEEP", 1)
WEIGHTS = ("--weights", "output/toy/model_final.pth")
# Each command, where OUT stands for its output folder, and the names that it might write there.
COMMANDS = {
    "train": ((*TOY_RUN, "OUTPUT_DIR", "OUT", "CHECKPOINT.MODEL_FILE", "OUT/bare.pth"), RUN_NAMES),
    "checkpoints": ((*TOY_RUN, "OUTPUT_DIR", "OUT_run", "CHECKPOINT.DIR", "OUT/checkpoints"), RUN_NAMES),
    "mirror": ((*TOY_RUN, "OUTPUT_DIR", "OUT_run", "CHECKPOINT.REMOTE", "OUT"), RUN_NAMES),
    "eval-only": ((*TOY_RUN, "--eval-only", "OUTPUT_DIR", "OUT", "MODEL.WEIGHTS", WEIGHTS[1]), RUN_NAMES),
    "predict": (("predict", *WEIGHTS, "--input", "d", "--output", "OUT"), ["predictions.json", "pictures/a/1.jpg"]),
    "check-data": (("check-data", "--data", "d", "--output", "OUT"), ["classes.png", "samples.png"]),
    "report": (("report", "output/toy", "--output", "OUT/report.html"), ["report.html"]),
    "export": (("export", *WEIGHTS, "--output", "OUT/model.onnx"), ["model.onnx"]),
    "new": (("new", "mine", "--folder", "OUT"), ["mine/model.py"]),
}


def plant(file, kind):
    file.parent.mkdir(parents=True, exist_ok=True)
    if kind == "tensors":
        with file.open("wb") as opened:
            torch.save({"model": {"weight": torch.ones(2)}}, opened)
    elif kind == "picture":
        write_image(file, format="JPEG")
    else:
        write(file, {"text": "mine\n", "json": '{"iter": 1, "epoch": 1}\n'}[kind])


def run_into(folder, name):
    return command(*(re.sub(r"^OUT(?!PUT)", str(folder), str(word)) for word in COMMANDS[name][0]))


@pytest.fixture
def trained(toy):
    train(toy("SOLVER.MAX_ITER", 2))
    for name in ("a/1", "a/2", "b/1", "b/2"):
        write_image(f"d/{name}.png", 8, 8)


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("name", COMMANDS)
def test_foreign_files_in_any_commands_output_folder_stay_as_they_are(name, capsys):
    names = st.sampled_from([*COMMANDS[name][1], "notes.txt"])

    @settings(max_examples=30 if COMMANDS[name][1] is RUN_NAMES else 5)
    @given(st.dictionaries(names, st.sampled_from(["text", "json", "tensors", "picture"]), min_size=1, max_size=2))
    def check(planted):
        folder = Path(tempfile.mkdtemp(dir="."))
        for file, kind in planted.items():
            plant(folder / file, kind)
        before = contents(folder)
        status, said = run_into(folder, name), capsys.readouterr().err
        assert {file: file.read_bytes() for file in before} == before
        assert status == 0 or (status == 2 and any(Path(file).parts[0] in said for file in planted)), said

    check()


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"new"}))
def test_a_command_may_be_repeated_over_its_own_output(name):
    assert [run_into("again", name), run_into("again", name)] == [0, 0]


def test_another_tools_checkpoints_outlast_a_run_and_its_resume(toy):
    write("output/toy/checkpoints/step_1000/weights.bin", "theirs")
    train(toy("SOLVER.MAX_ITER", 5))
    write("output/toy/checkpoints/step_00000001/notes.txt", "mine")
    train(toy("CHECKPOINT.KEEP", 1))
    assert sorted(os.listdir("output/toy/checkpoints")) == ["step_00000001", "step_00000020.pth", "step_1000"]
    assert Path("output/toy/checkpoints/step_1000/weights.bin").read_text() == "theirs"


def test_a_run_does_not_replace_the_weights_that_it_starts_from(toy):
    train(toy("SOLVER.MAX_ITER", 1))
    Path("tuned").mkdir()
    shutil.copy("output/toy/model_best.pth", "tuned")
    with pytest.raises(UserError, match=r"tuned/model_best\.pth would be replaced"):
        train(toy("OUTPUT_DIR", "tuned", "MODEL.WEIGHTS", "tuned/model_best.pth"))
    assert os.listdir("tuned") == ["model_best.pth"]


@pytest.mark.parametrize("left_out", [["checkpoints"], ["checkpoints", ".*"]])
def test_an_unfinished_run_that_was_copied_without_its_checkpoints_does_not_start_over(toy, left_out):
    settings = sabotage("raise", step=8, marker="failed")
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    shutil.copytree("output/toy", "copy", ignore=shutil.ignore_patterns(*left_out))
    before = contents("copy")
    with pytest.raises(UserError, match=r"copy/model_best\.pth is of a run that has no checkpoint"):
        train(toy(*settings, "OUTPUT_DIR", "copy"))
    assert {file: file.read_bytes() for file in before} == before


def test_a_run_that_failed_before_its_first_checkpoint_starts_over_but_keeps_its_best_from_another(toy):
    settings = (*sabotage("raise", step=8, marker="failed"), "SOLVER.CHECKPOINT_PERIOD", 100)
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    with pytest.raises(UserError, match=r"model_best\.pth"):
        train(toy(*settings, "SEED", 1))
    assert train(toy(*settings))


def test_a_fetch_from_the_mirror_does_not_replace_another_runs_weights(toy):
    train(toy("SOLVER.MAX_ITER", 2, "OUTPUT_DIR", "other", "SEED", 1, "CHECKPOINT.REMOTE", "mirror"))
    train(toy("SOLVER.MAX_ITER", 2))
    shutil.rmtree("output/toy/checkpoints")
    before = contents("output/toy")
    with pytest.raises(UserError, match=r"model_final\.pth is another run's"):
        train(toy("SEED", 1, "CHECKPOINT.REMOTE", "mirror"))
    assert contents("output/toy") == before


def test_a_hand_written_config_is_not_replaced(capsys):
    write_digits()
    write("run/config.yaml", text := "# My notes\n_BASE_: mnist_cnn\n")
    assert command("train", "--config", "run/config.yaml", "--data", "digits", "OUTPUT_DIR", "run") == 2
    assert "run/config.yaml would be replaced" in capsys.readouterr().err
    assert contents("run") == {Path("run/config.yaml"): text.encode()}


def test_edits_to_a_runs_own_config_are_kept():
    write_digits()
    train_digits()
    file = Path("run/config.yaml")
    file.write_text(edited := file.read_text().replace("MAX_ITER: 6", "MAX_ITER: 8  # two more"))
    assert command("train", "--config", file) == 0
    assert command("train", "--config", file, "SOLVER.MAX_ITER", 9) == 0
    assert [each.read_text() for each in Path("run").glob("config_edited_*")] == [edited]


def test_predict_does_not_draw_over_an_albums_own_pictures(trained, capsys):
    for name in ("album/IMG_1.jpg", "album/pictures/IMG_1.jpg"):
        write_image(name)
    before = contents("album")
    assert command("predict", *WEIGHTS, "--input", "album", "--output", "album") == 2
    assert "album/pictures/IMG_1.jpg would be replaced" in capsys.readouterr().err
    assert contents("album") == before


def test_extending_keeps_the_final_weights_under_their_step_and_logs_the_jump_in_the_rate(toy):
    settings = ("SOLVER.LR_SCHEDULER", "cosine", "CHECKPOINT.REMOTE", "mirror")
    train(toy(*settings, "SOLVER.MAX_ITER", 10))
    first = Path("output/toy/model_final.pth").read_bytes()
    train(toy(*settings, "OUTPUT_DIR", "elsewhere"))
    assert [Path(folder, "model_step_00000010.pth").read_bytes() for folder in ("elsewhere", "mirror")] == [first] * 2
    assert Path("elsewhere/model_final.pth").read_bytes() != first
    assert "The learning rate jumps from 0.00122 to 0.025" in Path("elsewhere/log.txt").read_text()


def test_repeating_a_finished_command_on_moved_data_writes_nothing():
    def state():
        return {file: (content, file.stat().st_mtime_ns) for file, content in contents("run").items()}

    write_digits()
    scores, before = train(on_digits("CHECKPOINT.MODEL_FILE", "run/bare.pth")), state()
    os.rename("digits", "moved")
    assert train(on_digits("CHECKPOINT.MODEL_FILE", "run/bare.pth", "DATASETS.ROOT", "moved")) == scores
    assert state() == before


def test_final_weights_that_a_kill_kept_from_being_written_are_written_by_the_same_command(toy):
    train(toy())
    expected = final_weights()
    Path("output/toy/model_final.pth").unlink()
    train(toy())
    torch.testing.assert_close(final_weights(), expected, rtol=0, atol=0)


def test_an_evaluation_does_not_make_a_hand_written_config_the_frameworks(toy):
    write("output/toy/config.yaml", "SEED: 1\n")
    evaluate(toy())
    with pytest.raises(UserError, match=r"config\.yaml would be replaced"):
        train(toy())


def test_the_cache_drops_only_its_own_old_files():
    write_digits()
    for name in ("indexes/backup.zip", "images/a.pixels", "hashes/.b.partial", f"indexes/{'0' * 32}.zip"):
        write(cache_folder() / name, "old")
        os.utime(cache_folder() / name, (0, 0))
    train(on_digits("DATALOADER.CACHE", True))
    old = sorted(file.name for file, content in contents(cache_folder()).items() if content == b"old")
    assert old == [".b.partial", "a.pixels", "backup.zip"]


def test_unpacking_replaces_no_file_that_is_there():
    write("channel/labels.csv", "corrected")
    with zipfile.ZipFile("channel/data.zip", "w") as archive:
        archive.writestr("labels.csv", "old")
    with pytest.raises(UserError, match=r"would replace channel/labels\.csv"):
        unpack_in_place(Path("channel"))
    assert Path("channel/labels.csv").read_text() == "corrected"
