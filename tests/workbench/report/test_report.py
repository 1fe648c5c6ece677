import json
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from framework import DATASETS, train
from framework.cli import main
from framework.eval_only import evaluate
from framework.workbench.report.pictures import VERDICT_COLOURS
from framework.workbench.report.scalars import read_scalars
from tests.block_files import edit_blocks
from tests.reports import in_browser, report, section, seen, where, written
from tests.runs import REPOSITORY, metrics, python, results, sabotage

ONE_SEED = "With one seed, the report cannot tell whether a difference is real."
AWKWARD = ["<script>", "</td><img src=http://127.0.0.1:9/a.png onerror=alert(1)>", r"$\nope{$ & {{ 7*7 }} 猫"]


@DATASETS.register("awkward_names")
class AwkwardNames(DATASETS.entries()["toy"].target):
    def __init__(self):
        super().__init__()
        self.classes = AWKWARD

    def file_name(self, index):
        return f"<b>{index}\udcff.png"


@pytest.fixture
def browser():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(in_browser())


@pytest.mark.chromium
def test_in_a_browser_charts_and_marks_show_names_stay_text_and_nothing_is_fetched(toy, blocks, browser):
    data = ("DATASETS.TRAIN", "awkward_names", "DATASETS.TEST", "awkward_names", "SOLVER.MAX_EPOCHS", 2)
    train(toy(*data, "OUTPUT_DIR", "base", "SOLVER.BASE_LR", 1e-4))
    train(toy(*data, "OUTPUT_DIR", "<i>$mine^$"))
    document = edit_blocks("val", lambda document: document["annotations"][0].update(category_id=2))
    evaluate(blocks("MODEL.NAME", "colour_finder"))
    report("base", "<i>$mine^$", "output/blocks")
    tab = browser()

    assert tab.locator("script, #worst figcaption b").count() == 0
    assert set(AWKWARD) <= set(tab.locator(".by-class tbody th").all_inner_texts())
    assert set(AWKWARD) == set(tab.locator("#worst .score bdi").all_inner_texts())
    assert re.fullmatch(r"<b>\d+\?\.png", tab.locator("#worst .file").first.inner_text())
    assert tab.locator(".card h2").all_inner_texts() == ["base baseline", "<i>$mine^$", "blocks"]
    gain = results("<i>$mine^$")["top1"] - results("base")["top1"]
    assert tab.locator(".verdict").all_inner_texts() == [f"{gain:+.2f} against base"]
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")

    titles = tab.locator(".chart figcaption b").all_inner_texts()
    assert titles[:2] == ["val/top1", "total_loss"]
    assert {"lr", "images_per_second", "val/loss"} <= set(titles)
    assert tab.evaluate("[...document.querySelectorAll('.chart')].every(c => c.querySelectorAll('.curve').length == 2)")
    # The highest point of the drawn loss is at the step of the highest logged one.
    rows, columns = where(seen(tab.locator(".chart svg").nth(1)), "#0072b2").nonzero()
    losses = [line["total_loss"] for line in metrics("<i>$mine^$")]
    peak = np.interp(columns[rows.argmin()], (columns.min(), columns.max()), (0, len(losses) - 1))
    assert peak == pytest.approx(np.argmax(losses), abs=0.3)

    assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 * 12 + 2 * 6)
    truth, (x, y, width, height) = tab.locator(".detected .truth .photo").first, document["annotations"][0]["bbox"]
    photo, missed = truth.bounding_box(), truth.locator(".box.wrong").bounding_box()
    scale = photo["width"] / document["images"][0]["width"]
    drawn = [missed["x"] - photo["x"], missed["y"] - photo["y"], missed["width"], missed["height"]]
    assert drawn == pytest.approx(np.array([x, y, width, height]) * scale, abs=1.5)
    assert truth.locator(".box.wrong").inner_text() == "red"
    assert truth.locator(".point.wrong").count() == 4
    shown = seen(truth)
    assert where(shown, VERDICT_COLOURS["wrong"]).sum() > 2 * (width + height) * scale
    assert 50 < shown[round((y + height / 2) * scale), round((x + width / 2) * scale), 0] < 200  # the mask's red


def test_each_run_is_judged_against_the_first_that_has_its_result(capsys):
    page = report(
        written("base", {"top1": 70.0, "top5": None, "loss": 0.9}),
        written("mine", {"top1": 72.5, "top5": None, "loss": 1.0}),
        written("same", {"top1": 70.0 + 1e-13, "loss": float("nan")}),
        written("masks", {"segm/AP": 30.0, "bbox/AP": 40.0}),
        written("boxes", {"bbox/AP": 38.0}),
    )
    assert capsys.readouterr().out.splitlines() == [
        "base: top1 70.00",
        f"mine: top1 72.50, +2.50 against base. {ONE_SEED}",
        f"same: top1 70.00, +0.00 against base. {ONE_SEED}",
        "masks: segm/AP 30.00",
        f"boxes: bbox/AP 38.00, -2.00 against masks. {ONE_SEED}",
        f"The report is in {Path('report.html').absolute()}",
    ]
    assert "base mine same top1 70.00 72.50 +2.50 70.00 = loss 0.9 1 +0.1 n/a masks" in section(page, "results")
    assert re.findall(r'class="change (\w+)"', page) == ["better", "level", "worse", "worse"]


def test_the_baselines_own_best_metric_is_the_headline_and_an_earlier_best_is_told():
    lines = [{"iter": step, "val/loss": loss} for step, loss in ((10, 0.5), (20, 0.25), (30, 0.75))]
    base = written("base", {"top1": 70, "loss": 0.5}, config="TEST: {BEST_METRIC: loss}")
    verdicts = section(report(base, written("mine", {"top1": 80, "loss": 0.75}, lines)), "verdicts")
    assert f"mine 0.75 loss, 1 seed +0.25 against base {ONE_SEED} Finished" in verdicts
    assert "best 0.25 at step 20" in verdicts


def test_a_run_that_has_further_to_go_is_also_set_against_the_baseline_at_its_own_step():
    base = written("base", {"top1": 70}, [{"iter": 10, "val/top1": 40}, {"iter": 20, "val/top1": 70}])
    mine = written("mine", {"top1": 60}, [{"iter": 10, "val/top1": 60}, {"iter": 13, "lr": 1}], is_finished=False)
    assert section(report(base, mine), "verdicts").endswith(
        f"-10.00 against base so far {ONE_SEED} Not finished: step 13 · evaluated at step 10 At step 10, base had 40.00"
    )


def test_scalars_are_grouped_and_losses_are_known_by_their_sum():
    line = {"iter": 1, "total_loss": 0.75, "boxes": 0.5, "classes": 0.25, "lr": 0.1, "grad_norm/head": 3}
    page = report(written("run", lines=[line | {"val/bbox/AP": 1, "val/bbox/AP-cat": 1, "val/total_loss": 2}]))
    assert re.findall(r"<h3>(.*?)</h3>|<figcaption><b>(.*?)</b>", page[page.index('id="curves"') :]) == [
        *(("Losses", ""), ("", "boxes"), ("", "classes"), ("Rate, speed and the rest", ""), ("", "lr")),
        *(("grad_norm", ""), ("", "grad_norm/head"), ("Validation: bbox", ""), ("", "val/bbox/AP")),
        *(("Validation", ""), ("", "val/total_loss")),
    ]


@pytest.mark.slow
def test_only_the_keys_that_differ_are_shown_and_no_plugin_is_imported():
    Path("plugin.py").write_text("raise SystemExit('imported')")
    shared = f"PLUGINS: [{Path('plugin.py').resolve()}]\nMODEL: {{NAME: mine}}\n"
    base = written("a/run", config=shared + "OUTPUT_DIR: a\nSEED: 0\nSOLVER: {BASE_LR: 0.1}")
    other = "SOLVER: {BASE_LR: 1.0e-2, OPTIMIZER: {ARGS: {nesterov: true}}}\nHOOKS: [{NAME: ema, ARGS: {decay: 0.9}}]"
    mine = written("b/run", config=shared + other + "\nNEW_KEY: https://me:secret@host/a")
    script = "import sys; from framework.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    result = python(
        "-c", script, "report", base, mine, "./a/run/", "--output", "r.html", env={"PYTHONPATH": REPOSITORY}
    )
    assert result.returncode == 0, result.stdout
    assert section(Path("r.html").read_text(encoding="utf-8"), "config") == (
        "Config the keys that differ a/run b/run SOLVER.BASE_LR 0.1 0.01 SOLVER.OPTIMIZER.ARGS.nesterov not set true "
        "HOOKS [] [ema(decay: 0.9)] NEW_KEY not set https://***@host/a"
    )


def test_a_run_in_progress_is_shown_as_far_as_it_has_got(toy, capsys):
    with pytest.raises(ZeroDivisionError):
        train(toy(*sabotage("raise", step=4)))
    with Path("output/toy/metrics.jsonl").open("a") as file:
        file.write('{"iter": 4, "epoch": 1, "total_lo')
    Path("starting").mkdir()
    Path("starting/log.txt").write_text(Path("output/toy/log.txt").read_text().splitlines()[0])
    page = report("output/toy", "starting")
    assert "toy baseline No result yet Not finished: step 3 of 20" in section(page, "verdicts")
    assert "starting No result yet" in section(page, "verdicts")
    assert "total_loss" in section(page, "leading")
    assert "WARNING" not in capsys.readouterr().out


def test_a_resumed_run_with_two_test_sets_beside_its_evaluation_on_other_data(toy):
    sets = ("DATASETS.TEST", "[toy, {NAME: toy, ARGS: {length: 2}}]")
    for steps in (2, 4):
        train(toy(*sets, "SOLVER.MAX_ITER", steps))
    evaluate(toy())
    page = report("output/toy", "output/toy/eval")
    assert f"toy_2/top1 {results()['toy_2/top1']:.2f}" in section(page, "results")
    scored = [name for name, value in results().items() if name.startswith("toy_2/top1-") and value is not None]
    assert f"toy_2/top1 {len(scored)} in all, the weakest first" in section(page, "classes")
    assert "Finished at step 4" in section(page, "verdicts")
    assert "Evaluated only Its test set is not that of toy," in section(page, "verdicts")
    assert "4 steps were timed, over 2 starts" in section(page, "time")
    assert "toy/eval has no config.yaml" in section(page, "config")
    assert [gallery.count("<img") for gallery in page.split("<details")[1:4]] == [12, 2, 12]


def test_what_is_missing_damaged_or_newer_gets_a_note_and_the_rest_is_shown(toy):
    train(toy("SOLVER.MAX_ITER", 2))
    shutil.copytree("output/toy", "damaged")
    worst = json.loads(Path("output/toy/worst_images.json").read_text())
    worst["images"][0]["picture"] = ""
    Path("output/toy/worst_images.json").write_text(json.dumps(worst))
    Path("damaged/worst_images.json").write_text(json.dumps(worst | {"format": 2}))
    Path("damaged/timing.json").write_text("")
    Path("damaged/confusion_matrix.json").write_text('{"classes": ["a"], "counts": [[1, 2]]}')
    Path("damaged/metrics.jsonl").write_bytes(b'\0\0\xff\n[]\n{"iter": 2, "total_loss": null, "lr": 1, "tag": "a"}\n')
    page = report("output/toy", "damaged")
    for note in ("left out: 1, 2.", "its format is 2, and", "timing.json cannot be read", "row 1 has 2 counts"):
        assert note in section(page, "verdicts")
    assert "damaged has no worst images" in section(page, "worst")
    assert (page.count("The image could not be read."), page.count("<img")) == (1, 11)
    assert list(read_scalars(Path("damaged/metrics.jsonl")).curves) == ["lr"]


def test_confusions_are_the_largest_counts_off_the_diagonal():
    matrix = {"classes": ["cat", "dog", "fox"], "counts": [[50, 2, 0], [7, 1, 3], [0, 0, 9]]}
    Path(written("run", {"top1": 1}), "confusion_matrix.json").write_text(json.dumps(matrix))
    assert section(report("run"), "classes").endswith("Images dog cat 7 of 11 dog fox 3 of 11 cat dog 2 of 52")


def test_many_steps_classes_and_scalars_make_a_small_page_that_keeps_the_extremes():
    lines = [{"iter": step, "total_loss": 900 if step == 12_345 else 1 + step % 2} for step in range(1, 50_001)]
    lines.append({"iter": 50_000, **{f"grad_norm/layer{number}": number for number in range(500)}})
    base = written("base", {"top1": 50, **{f"top1-c{number}": 50 for number in range(5000)}}, lines)
    page = report(base, written("mine", {"top1": 50, **{f"top1-c{n}": (n * 7 % 5000) / 50 for n in range(5000)}}))
    assert len(page) < 400_000
    shown = re.findall(r"c(\d+) 50.00", section(page, "classes"))
    assert [int(number) * 7 % 5000 for number in shown] == [*range(100), *range(4900, 5000)]
    assert "The 4,800 classes in the middle" in section(page, "classes")
    assert "grad_norm/layer16 and 483 more" in section(page, "curves")
    curve = read_scalars(Path("base/metrics.jsonl")).curves["total_loss"]
    assert curve.steps[curve.highs == 900] == pytest.approx([12_345], abs=100)
    assert np.median(curve.means) == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no folder nowhere."),
        ([""], "A RUN is empty."),
        (["output"], "output is not a run: it has no metrics.jsonl, results.json or log.txt of one. These in it are: "),
        (["output/run", "project"], "project is not a run"),
        (["output/run/metrics.jsonl"], "Did you mean output/run?"),
        (["other_tool"], "other_tool/results.json is not a run's results"),
        (["output/run", "--output", "output/run/metrics.jsonl"], "does not end in .html"),
        (["output/run", "--output", "project/config.yaml/a.html"], "cannot be written"),
    ],
)
def test_a_mistake_exits_2_with_what_to_do(arguments, message, capsys):
    written("output/run")
    written("other_tool", [{"image_id": 1}])
    Path(written("project", config="SEED: 1"), "metrics.jsonl").rename("project/log.txt")
    assert main(["report", "--output", "report.html", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("report.html").exists()
