import os
import platform
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks.reliability.kills import differences
from framework import HOOKS, Hook, UserError, train
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.writer import BackgroundWriter
from tests.runs import NOISY, TOY, final_weights, losses, sabotage, train_net, train_reference

FOLDER = Path("output/toy/checkpoints")


def wait_for_the_writer():
    for thread in threading.enumerate():
        if thread.name.startswith("checkpoint"):
            thread.join()


def saved_steps(folder=FOLDER):
    return [int(name[5:13]) for name in sorted(os.listdir(folder)) if name.endswith(".pth")]


def cut_short(content):
    return content[:1000]


def with_one_bit_of_a_weight_changed(content):
    place = content.index(torch.load(FOLDER / "step_00000020.pth")["model"]["head.weight"].numpy().tobytes())
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def with_a_tensor_marked_as_a_folder(content):
    """torch.load then fills it with whatever is in memory, and the zip's own CRCs all pass."""
    place = content.rindex(b"PK\1\2", 0, content.rindex(b"/data/0")) + 38
    return content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage", [cut_short, with_one_bit_of_a_weight_changed, with_a_tensor_marked_as_a_folder, lambda content: b""]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(toy, capsys, damage):
    train(toy(*NOISY))
    newest = FOLDER / "step_00000020.pth"
    newest.write_bytes(damage(newest.read_bytes()))
    train(toy(*NOISY, "SOLVER.MAX_EPOCHS", 4, "CHECKPOINT.KEEP", 1))
    assert "step_00000020.pth is damaged, so the run goes back to step 18" in capsys.readouterr().out
    assert sorted(os.listdir(FOLDER)) == ["step_00000020.pth", "step_00000020.pth.damaged"]
    train_reference(toy(*NOISY, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


def test_a_checkpoint_that_a_user_has_saved_again_resumes(toy, capsys):
    train(toy("SOLVER.MAX_EPOCHS", 1))
    torch.save(torch.load(FOLDER / "step_00000005.pth"), FOLDER / "step_00000005.pth")
    train(toy())
    assert "Resuming at step 5" in capsys.readouterr().out


def test_with_no_good_checkpoint_the_run_stops_every_time_and_never_starts_over(toy):
    with pytest.raises(ZeroDivisionError):
        train(toy(*sabotage("raise", step=12)))
    for path in FOLDER.iterdir():
        path.write_bytes(cut_short(path.read_bytes()))
    for _ in range(2):
        with pytest.raises(UserError, match=r"Every checkpoint .* is damaged: step_00000010.pth, step_00000005.pth"):
            train(toy(*sabotage("raise", step=12)))
    assert max(losses()) == 11


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The holes are those of glibc's heap.")
def test_holes_in_the_heap_go_back_to_the_system_once_a_checkpoint_is_written(toy):
    kept, resident = [], {}

    @HOOKS.register("makes_holes")
    class MakesHoles(Hook):
        def after_train_iter(self, runner):
            if runner.steps_done == 1:
                kept.extend([b"x" * 100_000 for _ in range(2000)][::100])
            wait_for_the_writer()
            resident[runner.steps_done] = psutil.Process().memory_info().rss

    train(toy("HOOKS", "makes_holes"))
    assert resident[4] - resident[8] > 100e6


def test_the_writer_holds_its_copy_until_that_is_freed_and_not_only_until_it_is_saved(toy):
    freeing, may_end = threading.Event(), threading.Event()

    class SlowToFree:
        def __del__(self):
            freeing.set()
            may_end.wait(30)

    saving = threading.Event()
    writer = BackgroundWriter(SimpleNamespace(save=lambda checkpoint, keep: saving.wait(30)), toy(), None)
    writer.write({"model": SlowToFree()}, False)
    saving.set()
    writer.wait()
    assert freeing.wait(30)
    assert writer.holds_copy
    may_end.set()
    wait_for_the_writer()
    assert not writer.holds_copy


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(toy, monkeypatch):
    went_on, save = threading.Event(), CheckpointStore.save

    @HOOKS.register("marks_step_8")
    class MarksStep(Hook):
        def after_train_iter(self, runner):
            if runner.steps_done == 8:
                went_on.set()

    def late_save(*arguments):
        assert went_on.wait(60)
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save", late_save)
        train(toy("HOOKS", "marks_step_8", "DATASETS.TEST", [], "SOLVER.MAX_EPOCHS", 2))
    train(toy("SOLVER.MAX_EPOCHS", 1, "OUTPUT_DIR", "short"))
    late, prompt = (torch.load(Path(folder, "step_00000005.pth")) for folder in (FOLDER, "short/checkpoints"))
    torch.testing.assert_close(late["model"], prompt["model"], rtol=0, atol=0)
    torch.testing.assert_close(*(each["training"]["optimizer"]["state"] for each in (late, prompt)), rtol=0, atol=0)


def test_a_checkpoint_is_synced_before_it_gets_its_name_and_its_folder_after(toy, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.append((os.fstat(file).st_ino, saved())), fsync(file)))
    saved = (FOLDER / "step_00000001.pth").exists
    train(toy("SOLVER.MAX_ITER", 1, "DATASETS.TEST", []))
    before = [Path("output/toy/metrics.jsonl"), FOLDER / "step_00000001.pth"]
    assert {(path.stat().st_ino, False) for path in before} | {(FOLDER.stat().st_ino, True)} <= set(synced)


@pytest.mark.slow
def test_a_save_by_minutes_comes_between_those_by_steps_on_all_processes():
    train_net("--config", TOY, "--num-procs", 2, "CHECKPOINT", "{MINUTES: 1e-9, KEEP: 4}")
    assert saved_steps() == [17, 18, 19, 20]


def test_an_evaluation_that_fails_costs_no_training(toy):
    hook = sabotage("raise", step=10, event="after_eval", marker="failed")
    with pytest.raises(ZeroDivisionError):
        train(toy(*NOISY, *hook))
    assert saved_steps()[-1] == 10
    train(toy(*NOISY, *hook))
    train_reference(toy(*NOISY, "OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoints_whole(toy):
    hook = sabotage("fill_disk", step=12, marker="filled")
    printed = train_net("--config", TOY, *hook, "LOG_INTERVAL", 50, "TEST.EVAL_PERIOD", 50, status=2)
    assert "The disk is full" in printed.splitlines()[-1]
    assert "step_00000015.pth" in printed.splitlines()[-1]
    assert "Traceback" not in printed
    assert sorted(os.listdir(FOLDER)) == ["step_00000005.pth", "step_00000010.pth"]
    train(toy(*hook))
    train_reference(toy("OUTPUT_DIR", "undisturbed"))
    torch.testing.assert_close(final_weights(), final_weights("undisturbed"), rtol=0, atol=0)


def test_checkpoints_elsewhere_resume_a_run_whose_output_folder_is_gone(toy):
    train(toy("CHECKPOINT.DIR", "kept", "SOLVER.MAX_EPOCHS", 2))
    Path("output/toy/model_final.pth").unlink()
    with pytest.raises(UserError, match=r"whose checkpoints are in .*kept"):
        train(toy())
    train(toy("CHECKPOINT.DIR", "kept", "OUTPUT_DIR", "new"))
    train_reference(toy("OUTPUT_DIR", "undisturbed"))
    assert losses("new") == {step: loss for step, loss in losses("undisturbed").items() if step > 10}
    assert Path("new/model_best.pth").exists()


def test_one_runs_checkpoints_do_not_continue_in_anothers_folder(toy):
    train(toy("CHECKPOINT.DIR", "first", "SOLVER.MAX_EPOCHS", 1))
    train(toy("CHECKPOINT.DIR", "second", "SOLVER.MAX_EPOCHS", 1, "SEED", 1, "OUTPUT_DIR", "other"))
    with pytest.raises(UserError, match=r"whose checkpoints are in .*first"):
        train(toy("CHECKPOINT.DIR", "second", "SEED", 1))


def test_a_torn_last_line_of_the_metrics_is_dropped(toy):
    train(toy("SOLVER.MAX_EPOCHS", 1))
    with Path("output/toy/metrics.jsonl").open("ab") as file:
        file.write(b'{"iter": 6}\n\0\0\n{"iter": 7, "ep')
    train(toy())
    train_reference(toy("OUTPUT_DIR", "undisturbed"))
    assert differences(Path("output/toy"), Path("undisturbed")) == []
