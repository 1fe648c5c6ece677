"""Counts how often the report claims a difference, on simulated results with a known one or none."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.runs import write_record
from framework.workbench.report.comparison import Comparison
from framework.workbench.report.runs import Run
from framework.workbench.report.seeds import group_seeds
from framework.workbench.report.settings import default_settings

RESULTS = ("top1", "top5", "loss")
# Settings, seeds, the last setting's lead in deviations, and its deviation as a multiple of the others'.
CASES = ((2, 2, 0, 1), (2, 3, 0, 1), (2, 5, 0, 1), (2, 5, 0, 3), (6, 5, 0, 1), (2, 3, 3, 1), (2, 5, 3, 1), (6, 5, 3, 1))


def share_of_claims(settings: int, seeds: int, effect: float, trials: int, spread: float = 1) -> float:
    """Returns the share of reports that call any difference real or, with an `effect`, the one that is."""
    random, defaults, claims = np.random.default_rng(0), default_settings(), 0
    for _ in range(trials):
        values = random.normal(size=(settings, seeds, len(RESULTS)))
        values[-1] = spread * values[-1] + effect
        runs = [
            Run(
                f"setting{number}/{seed}",
                Path(),
                is_trained=True,
                is_finished=True,
                settings=defaults | {"SOLVER.BASE_LR": number, "SEED": seed},
                results=dict(zip(RESULTS, (70 + values[number, seed]).tolist(), strict=True)),
            )
            for number, seed in np.ndindex(settings, seeds)
        ]
        comparison = Comparison(group_seeds(runs))
        if effect:
            claims += "beats" in comparison.verdicts[-1].sentence
        else:
            claims += any(
                cell.is_real for each in comparison.result_tables() for row in each.rows.values() for cell in row
            )
    return claims / trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("output/significance_benchmark.json"))
    args = parser.parse_args()
    rows = [
        {"settings": settings, "seeds": seeds, "effect": effect, "spread": spread}
        | {"claimed": share_of_claims(settings, seeds, effect, args.trials, spread)}
        for settings, seeds, effect, spread in CASES
    ]
    write_record(args.output, {"trials": args.trials, "cases": rows})
    most_false = 0.05 + 2 * (0.05 * 0.95 / args.trials) ** 0.5  # and two standard errors
    is_sound = all(row["claimed"] <= most_false for row in rows if not row["effect"])
    is_sharp = all(row["claimed"] >= 0.9 for row in rows if row["effect"] and (row["settings"], row["seeds"]) == (2, 5))
    return 0 if is_sound and is_sharp else 1
