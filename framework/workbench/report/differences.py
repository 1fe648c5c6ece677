"""Tells why two runs are not seeds or folds of one setting."""

import re
from collections.abc import Iterable

import numpy as np

from framework.checkpoint.provenance_file import differing_digests, hidden_keys, training_values
from framework.config.node import Config
from framework.config.open_keys import can_be_open
from framework.credentials.masking import is_masked, mask_paths
from framework.errors import some_of
from framework.workbench.report.comparability import has_same_test_set
from framework.workbench.report.runs import Run
from framework.workbench.report.settings import agree_on

LENGTH = ("SOLVER.MAX_EPOCHS", "SOLVER.MAX_ITER")

# These say where and how verbosely a run was trained, and not what it learnt.
_INCIDENTAL = re.compile(
    r"SEED|OUTPUT_DIR|LOG_INTERVAL|MODEL\.(DEVICE|CPU_KERNELS)|DATALOADER\.NUM_WORKERS"
    r"|CHECKPOINT\..*|SOLVER\.CHECKPOINT_PERIOD"
)


def has_same_config(run: Run, other: Run) -> bool:
    """Tells whether their configs differ only in seed and fold. A sweep's runs may also differ as a resume allows."""
    if not (run.settings and other.settings):
        return bool(run.in_sweep)
    if not run.in_sweep:
        keys = [key for key in run.settings | other.settings if not _INCIDENTAL.fullmatch(key)]
        return agree_on(_shared_by_folds(keys, run, other), run.unmasked, other.unmasked)
    own, others = map(_fixed_in_a_sweep, (run, other))
    return all(own[key] == others[key] for key in _shared_by_folds(own.keys() & others.keys(), run, other))


def _shared_by_folds(keys: Iterable[str], run: Run, other: Run) -> Iterable[str]:
    """Leaves out, for runs of two folds, the fold itself and what a run derives from its training images."""
    if run.fold == other.fold:
        return keys
    return [key for key in keys if key != "DATASETS.FOLD" and not can_be_open(re.sub(r"(\.\d+)+$", "", key))]


def hidden_difference(run: Run, other: Run) -> str:
    """Returns what sets two runs of one config apart, as a clause, or nothing."""
    own, others = run.provenance, other.provenance
    if difference := _data_difference(run, other):
        return difference
    if run.plugin_code and other.plugin_code and run.plugin_code != other.plugin_code:
        return "the source of their plugins differs"
    if keys := differing_digests(own.inputs, others.inputs):
        return f"what {some_of(keys)} stands for differs"
    if not run.in_sweep and (keys := sorted({*_unknown_values(run), *_unknown_values(other)})):
        return f"config.yaml has *** for {some_of(keys)}, which may have differed"
    if run.is_finished and other.is_finished and _overshoot(run) != _overshoot(other):
        return "one was trained for longer than its config says"
    if _earlier_lengths(run) != _earlier_lengths(other) and _learning_rates_differ(run, other):
        return "one was extended, and so had other learning rates"
    return ""


def _data_difference(run: Run, other: Run) -> str:
    own, others = run.provenance, other.provenance
    differing = set(differing_digests(own.training, others.training))
    if run.fold != other.fold:
        return "their folds are of other images" if "folds" in differing else ""
    # A sweep has checked that its data is the same but for the seed.
    drawn = {*own.seeded, *others.seeded} if run.in_sweep else set()
    if not all(has_same_test_set(run, other, prefix) for prefix in run.prefixes if prefix not in drawn):
        return "their test sets differ"
    if differing - ({"fingerprint", "labels"} if run.in_sweep else set()):
        return "the pixels or labels of their training data differ"
    return ""


def other_length(run: Run, cfg: Config) -> str:
    """Returns how the run's length is not the config's, as a clause, or nothing."""
    for key in LENGTH:
        if (own := run.settings.get(key, cfg.at(key))) != cfg.at(key):
            return f"its {key} is {own}, and not {cfg.at(key)}"
    return "it was trained for longer than its config says" if _overshoot(run) else ""


def _fixed_in_a_sweep(run: Run) -> dict[str, object]:
    """Returns the length, and the values that bear on training, but for paths and the lists that may gain a hook."""
    values = training_values(run.unmasked, ())
    kept = (key for key in values if key != "SEED" and not key.startswith(("HOOKS", "DEFAULT_HOOKS")))
    return {key: run.settings[key] for key in LENGTH} | {
        key: values[key] for key in kept if values[key] is not None and not is_masked(mask_paths(values[key]))
    }


def _unknown_values(run: Run) -> list[str]:
    provenance = run.provenance
    return [key for key in hidden_keys(run.unmasked, provenance.optional_hooks) if key not in provenance.inputs]


def _overshoot(run: Run) -> int:
    return max(0, run.scalars.step - (run.length or run.scalars.step))


def _earlier_lengths(run: Run) -> set[int]:
    kept = (re.fullmatch(r"model_step_(\d{8})", file.stem) for file in run.folder.glob("model_step_*.pth"))
    return {*run.provenance.lengths[:-1]} or {int(match[1]) for match in kept if match}


def _learning_rates_differ(run: Run, other: Run) -> bool:
    own, others = (each.scalars.curves.get("lr") for each in (run, other))
    if not (own and others):
        return True
    # Where one has a line that the other lacks, as at its earlier end, the points of a long run shift a little.
    within = (own.steps >= others.steps[0]) & (own.steps <= others.steps[-1])
    between = np.interp(own.steps[within], others.steps, others.means)
    return not np.allclose(own.means[within], between, rtol=0, atol=1e-3 * own.highest[1])
