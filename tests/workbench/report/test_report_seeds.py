import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from benchmarks.reliability.significance import share_of_claims
from framework.cli import main
from framework.workbench.report.runs import read_runs
from framework.workbench.report.seeds import group_seeds
from tests.reports import in_browser, report, section, seen, where, written

BASE, BETTER, SIMILAR = [70.0, 71.0, 72.0], [80.0, 81.0, 82.0], [70.0, 72.0, 74.0]


def seeds(name, values, config="", pattern="{name}/seed_{seed}", **options):
    """A folder for each value of top1. Its curves are as far from the other seeds' as that value is."""
    folders = []
    for seed, value in enumerate(values):
        lines = [
            {"iter": step, "total_loss": 100 / step + value, "val/top1": value - 30 + step} for step in (10, 20, 30)
        ]
        folder = pattern.format(name=name, seed=seed)
        text = f"SEED: {seed}\nOUTPUT_DIR: {json.dumps(folder)}\n{config}"
        folders.append(written(folder, {"top1": value, "loss": 100 - value}, lines, text, **options))
    return folders


def with_identity(folders, identity):
    for folder in folders:
        worst = {"format": 1, "prefix": "", "identity": identity, "threshold": None, "images": []}
        Path(folder, "worst_images.json").write_text(json.dumps(worst))
    return folders


def groups(*folders):
    return {each.name: len(each.runs) for each in group_seeds(read_runs(folders))}


def printed(capsys, *arguments):
    assert main(["report", *arguments, "--output", "table.md"]) == 0
    return capsys.readouterr().out.splitlines()[:-1]


def test_two_seeds_of_one_setting_are_a_mean_and_not_a_contest(capsys):
    assert printed(capsys, *seeds("base", [70.0, 77.69])) == ["base: top1 73.84 ± 5.44 over 2 seeds"]


def test_a_difference_is_real_only_if_welchs_interval_excludes_zero(capsys):
    base, better = seeds("base", BASE), seeds("better", BETTER, "LOG_INTERVAL: 1\nSOLVER: {BASE_LR: 1}")
    # Equal deviations of 1 give 4 degrees of freedom, for which tables have t = 2.776 at 95%: 2.776 × √(2/3) = 2.27.
    assert printed(capsys, *base, *better)[1] == (
        "better: top1 81.00 ± 1.00 over 3 seeds, which beats base by 10.00. "
        "The 95% confidence interval is +7.73 to +12.27."
    )
    assert "which trails better by 10.00" in printed(capsys, *better, *base)[1]
    assert (
        "loss 19.00 ± 1.00 over 3 seeds, which beats base by 10.00"
        in printed(capsys, *base, *better, "--metric", "loss")[1]
    )

    # With two comparisons, each is at 97.5%, where t = 3.495.
    lines = printed(capsys, *base, *better, *seeds("similar", SIMILAR, "SOLVER: {BASE_LR: 2}"))
    assert lines[1].endswith("The 97.5% confidence interval is +7.15 to +12.85.")
    assert "over 3 seeds, +1.00 against base. No clear difference: the 97.5% confidence interval is -" in lines[2]


@pytest.mark.parametrize(
    ("base", "mine", "options", "reason"),
    [
        (BASE, [99.0], {}, "With one seed"),
        ([70.0], BETTER, {}, "With one seed"),
        ([70.0, 70.0], [75.0, 75.0], {}, "The seeds do not vary"),
        (BASE, BETTER, {"is_finished": False}, "Until the runs are finished"),
    ],
)
def test_without_a_spread_to_go_by_it_says_that_it_cannot_tell(base, mine, options, reason, capsys):
    line = printed(capsys, *seeds("base", base), *seeds("mine", mine, "TF32: false", **options))[1]
    assert re.search(rf"against base\S*( so far)?\. {reason}, (so )?the report cannot tell", line)
    assert "†" not in Path("table.md").read_text(encoding="utf-8")


def test_equal_settings_are_seldom_told_apart_and_three_deviations_nearly_always():
    """With 400 trials, a true 5% is measured as over 8% one time in 200."""
    assert share_of_claims(settings=2, seeds=3, effect=0, trials=400) <= 0.08
    assert share_of_claims(settings=6, seeds=5, effect=0, trials=100) <= 0.11
    assert share_of_claims(settings=2, seeds=5, effect=3, trials=100) >= 0.9


def test_only_runs_that_differ_in_nothing_but_their_seed_are_grouped():
    base = seeds("base", BASE, pattern="{name}_s{seed}")
    longer = seeds("longer", BASE[:2], "SOLVER: {MAX_EPOCHS: 20}", pattern="{name}/{seed}")
    again = seeds("again", BASE[:2])
    assert groups(*base, *longer, *again) == {"base": 3, "longer": 2, "again": 2}

    for number, folder in enumerate(base):
        (copy := Path(folder, "plugin_source/step_00000000/model.py")).parent.mkdir(parents=True)
        copy.write_text(f"width = {number // 2}")
    assert groups(*base) == {"base": 2, "base_s2": 1}
    assert list(groups(*with_identity(again[:1], "a"), *with_identity(again[1:], "b")).values()) == [1, 1]


@pytest.mark.parametrize(
    ("earlier", "later", "count"),
    [
        ("CPU_KERNELS: true", "CPU_KERNELS: [roi_align]", 2),
        ("NAME: fcos", "NAME: fcos, NMS: {NAME: nms, ARGS: {across_classes: false}}", 2),
        ("NAME: fcos", "NAME: fcos, ARGS: {strides: [8, 16, 32, 64, 128]}", 2),
        ("NAME: fcos", "NAME: fcos, NMS: {NAME: nms, ARGS: {across_classes: true}}", 1),
        ("NAME: of_a_plugin", "NAME: of_a_plugin, ARGS: {width: 0}", 1),
    ],
)
def test_another_cpus_kernels_and_a_later_versions_default_arguments_make_no_other_setting(earlier, later, count):
    first, second = seeds("a", BASE, f"MODEL: {{{earlier}}}")[0], seeds("b", BASE, f"MODEL: {{{later}}}")[1]
    assert max(groups(first, second).values()) == max(groups(second, first).values()) == count


def test_an_unfinished_seed_is_left_out_of_the_mean_and_named(capsys):
    folders = seeds("base", [70.0, 72.0, 10.0])
    Path(folders[2], "model_final.pth").unlink()
    assert printed(capsys, *folders) == [
        "WARNING: base: Left out, since not finished or not scored: seed_2.",
        "base: top1 71.00 ± 1.41 over 2 seeds",
    ]


@pytest.mark.parametrize("witness", ["identity", "classes", "argument", "location"])
def test_results_on_other_data_are_not_compared(witness, capsys):
    def setting(name, values, data):
        config = {
            "argument": f"DATASETS: {{TEST: [{{NAME: blurred, ARGS: {{severity: {data}}}}}]}}",
            "location": f"DATASETS: {{ROOT: /data/{data}}}",
        }
        folders = seeds(name, values, f"MODEL: {{NAME: {name}}}\n{config.get(witness, '')}")
        for folder, value in zip(folders, values, strict=True):
            if witness == "classes":
                Path(folder, "results.json").write_text(json.dumps({"top1": value, f"top1-{data}": value}))
        return folders if witness == "location" else with_identity(folders, str(data * (witness == "identity")))

    folders = (*setting("cats", BETTER, 1), *setting("cars", BASE, 2), *setting("cars_2", BETTER, 2))
    lines = printed(capsys, *folders)
    assert lines[1:3] == [
        "WARNING: cars: Its test set is not that of cats, so the two are not compared.",
        "cars: top1 71.00 ± 1.00 over 3 seeds",
    ]
    assert "which beats cars by 10.00" in lines[-1]
    assert "Scored on another test set: cars; cars_2." in Path("table.md").read_text(encoding="utf-8")


def test_data_that_has_only_moved_is_compared(capsys):
    config = "DATASETS: {{ROOT: /{0}, TEST: [{{NAME: voc, ARGS: {{root: /{0}}}}}]}}"
    folders = (*seeds("base", BASE, config.format("here")), *seeds("mine", BETTER, config.format("there")))
    verdict = printed(capsys, *with_identity(folders, "same"))[1]
    assert "which beats base" in verdict
    assert verdict.endswith("only the names are on record.")


NAMES = ["=1+1", "a|b *c* <i>_d_ [e](f) `g` &amp; $h$", r"[\input{x}] 5% #1 ~^ --", "@猫\nnext"]


def tables():
    folders = []
    for number, name in enumerate(NAMES):
        values = [value + 10 * (number == 1) for value in BASE]
        folders += seeds(name, values, f"SOLVER: {{BASE_LR: {number}}}\nMODEL: {{NAME: '-n{number}'}}")
    outputs = [word for suffix in ("csv", "md", "tex") for word in ("--output", f"table.{suffix}")]
    for _ in range(2):  # the second time, it has to know its own files
        assert main(["report", *folders, *outputs]) == 0


def test_the_csv_has_the_unrounded_figures_and_no_formula():
    tables()
    with open("table.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert [row["setting"] for row in rows] == [f"'{NAMES[0]}", *NAMES[1:3], f"'{NAMES[3]}"]
    wanted = {"seeds": 3, "SOLVER.BASE_LR": 1, "MODEL.NAME": "'-n1", "top1 mean": 81, "top1 std": 1, "loss mean": 19}
    assert wanted.items() <= rows[1].items()
    assert (rows[1]["top1 baseline"], rows[1]["top1 change"]) == ("'=1+1", 10)
    assert 0 < rows[1]["top1 change low"] < 10 < rows[1]["top1 change high"]


def test_the_markdown_renders_every_name_as_plain_text():
    tables()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(Path("table.md").read_text(encoding="utf-8"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    cells = ["".join(child.content for child in children) for children in inline]
    assert cells[:-1:4] == ["Setting", *(name.replace("\n", " ") for name in NAMES)]
    assert cells[9:12] == ["3", "81.00 ± 1.00 †", "19.00 ± 1.00"]


def test_the_latex_escapes_every_special_character():
    tables()
    rows = Path("table.tex").read_text(encoding="utf-8").split("\\midrule\n")[1].splitlines()
    assert rows[1] == (
        r"a\textbar{}b {*}c{*} \textless{}i\textgreater{}\_d\_ {[}e](f) {`}g{`} \&amp; \$h\$"
        r" & 3 & 81.00 $\pm$ 1.00$^\dagger$ & 19.00 $\pm$ 1.00 \\"
    )
    assert rows[2].startswith(
        r"{[}\textbackslash{}input\{x\}] 5\% \#1 \textasciitilde{}\textasciicircum{} {-}{-} & 3 & 71.00 $\pm$ 1.00 &"
    )


@pytest.mark.parametrize("suffix", ["csv", "md", "tex"])
def test_a_file_with_the_users_own_text_is_not_replaced(suffix, capsys):
    command = ["report", *seeds("base", BASE), "--output", f"paper.{suffix}"]
    assert main(command) == 0
    file = Path(f"paper.{suffix}")
    own = b"name,value\n" if suffix == "csv" else file.read_bytes() + b"\nMy discussion of it.\n"
    file.write_bytes(own)
    assert main(command) == 2
    assert "would be replaced" in capsys.readouterr().err
    assert file.read_bytes() == own


def test_a_printed_table_has_a_few_of_each_kind_of_result_and_the_main_one():
    scores = {f"{kind}/{name}": 1 for kind in ("bbox", "segm") for name in ("AP", "AP50", "AP75", "APs", "APm", "APl")}
    run = written("run", scores, config="TEST: {BEST_METRIC: segm/APl}")
    assert main(["report", run, "--output", "table.md", "--output", "table.csv"]) == 0
    header = "| bbox/AP | bbox/AP50 | bbox/AP75 | segm/AP | segm/AP50 | segm/AP75 | segm/APl |\n"
    assert header in Path("table.md").read_text(encoding="utf-8")
    assert Path("table.csv").read_text().count(" mean") == 12


def test_an_unknown_metric_is_refused_with_a_suggestion(capsys):
    assert main(["report", *seeds("base", BASE), "--output", "table.csv", "--metric", "top-1"]) == 2
    assert "Did you mean top1" in capsys.readouterr().err


def test_a_curve_is_the_mean_of_the_seeds_that_got_there_in_a_band_of_one_deviation():
    folders = seeds("base", SIMILAR)
    file = Path(folders[2], "metrics.jsonl")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
    (setting,) = group_seeds(read_runs(folders))
    curve = setting.scalars.curves["val/top1"]
    assert (curve.steps.tolist(), curve.means.tolist()) == ([10, 20, 30], [52, 62, 71])
    assert curve.highs - curve.means == pytest.approx([2, 2, 2**0.5])
    assert curve.means - curve.lows == pytest.approx([2, 2, 2**0.5])


@pytest.mark.chromium
def test_in_a_browser_seeds_are_grouped_with_bands_and_only_a_real_difference_is_coloured():
    page = report(
        *seeds("base", BASE),
        *seeds("<b>better", [85.0, 90.0, 95.0], "SOLVER: {BASE_LR: 1}"),
        *seeds("similar", [value + 1 for value in BASE], "SOLVER: {BASE_LR: 2}"),
        *seeds("lucky", [99.0], "SOLVER: {BASE_LR: 3}", pattern="{name}"),
    )
    assert "SEED [0, 1, 2] [0, 1, 2] [0, 1, 2] 0 SOLVER.BASE_LR 0.001 1 2 3" in section(page, "config")
    with in_browser() as tab:
        assert tab.locator(".card h2").all_inner_texts() == ["base baseline", "<b>better", "similar", "lucky"]
        assert tab.locator(".headline").nth(1).inner_text().split() == ["90.00", "±", "5.00", "top1,", "3", "seeds"]
        verdicts = tab.locator(".verdict")
        assert verdicts.all_inner_texts() == ["beats base by 19.00", "+1.00 against base", "+28.00 against base"]
        assert [where(seen(each), "#116932").any() for each in verdicts.all()] == [True, False, False]
        assert tab.locator("#results .real").all_inner_texts() == ["+19.00"]
        assert "cannot tell" in tab.locator(".evidence").last.inner_text()
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")

        chart = tab.locator(".chart svg").first
        assert (chart.locator(".curve").count(), chart.locator(".band").count()) == (4, 3)
        # The second setting's mean rises by 20, and its band is twice its deviation of 5 in height.
        rise = chart.locator(".curve > path").nth(1).bounding_box()["height"]
        pixels = seen(chart)
        column = pixels[:, round(0.6 * pixels.shape[1])]
        tinted = np.abs(column - (0.8 * 255 + 0.2 * np.array([0x00, 0x72, 0xB2]))).max(1) < 12
        assert np.ptp(tinted.nonzero()[0]) == pytest.approx(rise / 2, rel=0.15)
