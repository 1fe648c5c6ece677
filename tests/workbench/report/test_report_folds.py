"""The report on cross-validated settings."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from framework.cli import main
from framework.workbench.report.runs import read_runs
from framework.workbench.report.seeds import group_seeds
from framework.workbench.report.significance import fold_interval
from tests.reports import report, section, written

BASE, BETTER = [60.0, 90.0, 70.0, 80.0, 50.0], [64.0, 95.0, 76.0, 83.0, 57.0]  # by 5 on average, with a variance of 2.5
OTHER = "SOLVER: {BASE_LR: 1}"


def folds(name, values, config="", seed=0, count=5, data="same", pattern="{name}/seed_{seed}_fold_{fold}"):
    """A folder for each value of top1 that is not None. Later folds have longer epochs, and another pixel range."""
    folders = []
    for fold, value in enumerate(values):
        if value is not None:
            lines = [{"iter": epoch * (10 + fold), "val/top1": value - 2 + epoch} for epoch in (1, 2)]
            own = f"DATASETS: {{FOLDS: {count}, FOLD: {fold}}}\nINPUT: {{PIXEL_RANGE: [0, {900 + fold}]}}"
            folder = pattern.format(name=name, seed=seed, fold=fold)
            folders.append(written(folder, {"top1": value}, lines, f"SEED: {seed}\n{own}\n{config}"))
            digests = {"content": f"{data} {fold}"}
            provenance = {"training": digests | {"folds": data}, "test_sets": {"": digests}}
            Path(folder, "provenance.json").write_text(json.dumps(provenance | {"lengths": [lines[-1]["iter"]]}))
            Path(folder, "directions.json").write_text(json.dumps({"format": 1, "directions": {"top1": "max"}}))
    return folders


def printed(capsys, *folders):
    assert main(["report", *folders, "--output", "table.md"]) == 0
    return capsys.readouterr().out.splitlines()[:-1]


def test_settings_are_paired_by_fold_whatever_the_order_of_their_folders(capsys):
    runs = (*folds("base", BASE), *reversed(folds("better", BETTER, OTHER)))
    # Tables have t = 2.776 for 4 degrees of freedom, and 2.776 × √((1/5 + 1/4) × 2.5) = 2.94.
    assert printed(capsys, *runs) == [
        "base: top1 70.00 ± 15.81 over 5 folds",
        "better: top1 75.00 ± 15.08 over 5 folds, which beats base by 5.00. "
        "The 95% confidence interval is +2.06 to +7.94.",
    ]
    assert stats.ttest_ind(BETTER, BASE, equal_var=False).pvalue > 0.5
    table = Path("table.md").read_text(encoding="utf-8")
    assert "| better | 1 | 5 | 75.00 ± 15.08 † |" in table
    assert "deviation over folds" in table
    assert "Nadeau and Bengio's corrected t-test" in table
    page = report(*runs)
    assert "top1, 5 folds" in section(page, "verdicts")
    assert "deviation over folds" in section(page, "results")
    assert "seed" not in section(page, "verdicts") + section(page, "results")


@pytest.mark.parametrize("count", [2, 3, 10])
def test_the_interval_is_the_paired_t_tests_with_its_variance_multiplied(count):
    own, others = np.random.default_rng(count).normal(size=(2, count))
    plain, mean = np.array(stats.ttest_rel(own, others).confidence_interval(0.9)), (own - others).mean()
    expected = mean + (plain - mean) * (1 + count / (count - 1)) ** 0.5
    assert fold_interval((own - others).tolist(), count, 0.9) == pytest.approx(expected)


def test_equal_learners_are_told_apart_in_about_one_report_in_twenty_and_more_often_by_a_plain_test():
    """Two nearest-neighbour classifiers, each on its own half of equally telling features."""
    random, labels, parts = np.random.default_rng(0), np.arange(100) % 2, np.arange(100) // 20
    claims = []
    for _ in range(600):
        points = random.normal(size=(2, 100, 1, 2)) + 0.6 * labels[:, None, None]
        distances = ((points - points.swapaxes(1, 2)) ** 2).sum(3) + 1e9 * (parts[:, None] == parts)
        own, others = (labels[distances.argmin(2)] == labels).reshape(2, 5, 20).mean(2)
        if interval := fold_interval((own - others).tolist(), 5, 0.95):
            claims.append((np.prod(interval) > 0, stats.ttest_rel(own, others).pvalue < 0.05))
    corrected, plain = np.mean(claims, 0)
    assert 0.01 < corrected < 0.06
    assert plain > 0.08


def test_a_folds_seeds_are_averaged_and_do_not_count_as_folds(capsys):
    low, high = ([value + step for value in BETTER] for step in (-1, 1))
    better = (*folds("better", [*low[:4], BETTER[4]], OTHER), *folds("better", high[:4], OTHER, seed=1))
    runs = (*folds("base", BASE), *better)
    assert printed(capsys, *runs)[1] == (
        "better: top1 75.00 ± 15.08 over 5 folds (9 runs), which beats base by 5.00. "
        "The 95% confidence interval is +2.06 to +7.94."
    )
    assert main(["report", *runs, "--output", "table.csv"]) == 0
    with open("table.csv", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["seeds"], row["folds"], float(row["top1 change"])) == ("2", "5", pytest.approx(5))
    assert "DATASETS.FOLD" not in row


def test_a_setting_that_lacks_the_hard_folds_is_compared_on_the_others(capsys):
    base = folds("base", BASE)
    # t = 4.303 for 2 degrees of freedom, and 4.303 × √((1/3 + 1/4) × 1) = 3.29.
    assert printed(capsys, *base, *folds("lucky", [None, 89, 70, 81, None], OTHER))[1] == (
        "lucky: top1 80.00 ± 9.54 over 3 of 5 folds, +0.00 against base on 3 shared folds. "
        "No clear difference: the 95% confidence interval is -3.29 to +3.29."
    )
    assert "With one fold, the report cannot" in printed(capsys, *base, *folds("one", [None, 91], OTHER))[1]
    steady = folds("steady", [value + 0.1 for value in BASE], OTHER)
    assert "The change is the same on every fold, so the report cannot" in printed(capsys, *base, *steady)[1]


def test_other_folds_are_not_compared(capsys):
    base, alone = folds("base", BASE), written("alone", {"top1": 70.0}, config="SEED: 0")
    for others in (folds("moved", BETTER, OTHER, data="other"), folds("fewer", BETTER[:4], count=4), [alone]):
        lines = "\n".join(printed(capsys, *base, *others))
        assert "Its test set is not that of base" in lines
        assert "against" not in lines


def test_folds_of_changed_data_are_not_averaged():
    runs = (*folds("base", BASE[:3]), *folds("base", [None] * 3 + BASE[3:], data="other"))
    first, second = group_seeds(read_runs(runs))
    assert (len(first.runs), len(second.runs)) == (3, 2)
    assert "their folds are of other images" in second.notes[-1]


@pytest.mark.parametrize("pattern", ["{name}_fold{fold}", "{name}/{fold}", "{name}-f{fold}"])
def test_folds_have_their_shared_name_and_curves_that_line_up_by_epoch(pattern):
    (setting,) = group_seeds(read_runs(folds("r18", BASE, pattern=pattern)))
    curve = setting.scalars.curves["val/top1"]
    assert (setting.name, curve.steps.tolist(), curve.means.tolist()) == ("r18", [14, 28], [69, 70])
