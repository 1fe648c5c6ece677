"""Building a run's hooks from a config."""

from typing import Any

from framework.annotations.holdout import Split, describe_overlap
from framework.annotations.label_counts import require_annotations
from framework.annotations.splits import role_of
from framework.checkpoint.config_diff import continued_config, refuse_changed_data
from framework.checkpoint.plugin_source import digests, read_plugins
from framework.checkpoint.record import RunRecord
from framework.checkpoint.resume import saved_record
from framework.checkpoint.splits import earlier_split
from framework.config.derived import output_dir
from framework.config.node import Config
from framework.data.datasets.build import build_training_set
from framework.data.datasets.joined import Dataset
from framework.distributed import comm
from framework.distributed.device import set_current_device
from framework.distributed.keep_alive import wait_for_slow_hosts
from framework.engine.hook import Hook, priority_value
from framework.errors import UserError
from framework.evaluation.build import build_evaluation
from framework.evaluation.directions import Criteria
from framework.evaluation.evaluate import Evaluation
from framework.hooks.evaluation import Evaluate
from framework.hooks.validation_loss import TOTAL
from framework.registry import HOOKS
from framework.registry.component import Component
from framework.registry.recorded_config import recorded_config
from framework.resolve import resolve_config
from framework.runtime.log import logger
from framework.tasks.vocabulary import Vocabulary

_DEFAULTS = ("finite_guard", "checkpoint", "evaluation", "throughput", "logger")


def build_hooks(cfg: Config, dataset: Dataset | None = None) -> list[Hook]:
    """The default hooks and those of HOOKS, in the order in which they run, each with its `priority`.

    `dataset` is the training loader's, and saves reading DATASETS.TRAIN again. A config that may not
    continue the run in its OUTPUT_DIR is refused here.
    """
    cfg, folder = resolve_config(cfg), output_dir(cfg)
    set_current_device(cfg)
    saved = saved_record(cfg)
    if saved and cfg.SOLVER.SCALE_WITH_WORLD_SIZE != "none" and saved.first_world_size != comm.world_size():
        # The loader and the optimizer have been made for the present number already.
        raise UserError(
            f"The run in {folder} was scaled for {saved.first_world_size} processes. "
            f"To resume it on {comm.world_size()}, use {folder / 'config.yaml'} as the config."
        )
    first_world_size = saved.first_world_size if saved else comm.world_size()
    return hooks_of_run(continued_config(cfg, saved, first_world_size), dataset, saved, first_world_size)


def hooks_of_run(
    cfg: Config, dataset: Dataset | None, saved: RunRecord | None, first_world_size: int, started: float | None = None
) -> list[Hook]:
    """`cfg` is resolved, and scaled for `first_world_size` processes. `started` is by `time.perf_counter`."""
    earlier = dataset.earlier if dataset else earlier_split(cfg, saved)
    if dataset is None and cfg.DATASETS.TRAIN:
        dataset = build_training_set(cfg, earlier)
    vocabulary, evaluation, criteria = dataset.vocabulary if dataset else Vocabulary(), None, None
    if cfg.DATASETS.TEST:
        evaluation, vocabulary = build_evaluation(cfg, vocabulary, output_dir(cfg), earlier)
        for choice, test_set in zip(cfg.DATASETS.TEST, evaluation.sets, strict=True):
            is_validation = role_of(str(choice.ARGS.get("split"))) == "val" and not choice.ARGS.get("annotations")
            for index in test_set.dataset.indexes if is_validation else ():
                require_annotations(index)
        criteria = _criteria(cfg, evaluation, saved)
    tests = [test_set.dataset for test_set in evaluation.sets] if evaluation else []
    record = RunRecord(
        config=recorded_config(cfg),
        first_world_size=first_world_size,
        vocabulary=vocabulary,
        data=_checked_fingerprint(cfg, dataset, tests, saved),
        split=dataset.split if dataset else Split(),
        earlier=earlier,
        plugins=digests(read_plugins(cfg.PLUGINS)),
        directions=saved.directions if saved else {},
    )
    if criteria:
        record.config["TEST"]["BEST_MODE"] = criteria.best_mode
    supplied = {
        "output_dir": output_dir(cfg),
        "classes": vocabulary.classes,
        "record": record,
        "log_interval": cfg.LOG_INTERVAL,
        "evaluation": evaluation,
        "eval_period": cfg.TEST.EVAL_PERIOD,
        "criteria": criteria,
        "started": started,
    }
    # Listing a default hook sets its priority. A plugin's hook of that name comes beside it, and never in its place.
    listed = {choice.NAME for choice in cfg.HOOKS if not HOOKS.is_from_plugin(choice.NAME)}
    defaults = cfg.choices("HOOKS", [name for name in _DEFAULTS if name not in listed])
    components = [
        *(Component(HOOKS, each, built_in=True) for each in defaults),
        *(Component(HOOKS, c) for c in cfg.HOOKS),
    ]
    hooks = [_build(each, supplied) for each in components if evaluation or each.entry.target is not Evaluate]
    return sorted(hooks, key=lambda hook: hook.priority)


def _checked_fingerprint(cfg: Config, training: Dataset | None, tests: list[Dataset], saved: RunRecord | None) -> str:
    """Returns the datasets' fingerprints, once they are known to be those of the run that is continued."""
    with wait_for_slow_hosts():  # the first start on a host reads every image
        fingerprint = " ".join(each.fingerprint if each else "" for each in (training, *tests))
    if saved:
        of_format_1 = (each.fingerprint_of_format_1 if each else "" for each in (training, *tests))
        reread = [text for each in (training, *tests) if each for index in each.indexes for text in index.rereadings]
        refuse_changed_data(saved, " ".join(of_format_1) if saved.format < 3 else fingerprint, cfg, reread)
    for index, hashes in (pair for each in tests for pair in zip(each.indexes, each.hashes, strict=True)):
        if training and (overlap := describe_overlap(training.hashes, index, hashes)):
            logger.warning(overlap)
    return fingerprint


def _criteria(cfg: Config, evaluation: Evaluation, saved: RunRecord | None) -> Criteria:
    names, directions = evaluation.metric_names(), evaluation.directions()
    if any(choice.NAME == "validation_loss" for choice in cfg.HOOKS):
        totals = [test_set.prefix + TOTAL for test_set in evaluation.sets]
        names, directions = names and names + totals, directions | dict.fromkeys(totals, "min")
    metric, mode = cfg.TEST.BEST_METRIC or evaluation.first_metric(), cfg.TEST.BEST_MODE
    if saved and not mode and metric not in directions:
        # As the run has had it, by that key or, before format 3, by the metric's name.
        mode = saved.config["TEST"].get("BEST_MODE") or next(iter(saved.directions.values()), None)
    return Criteria(names, (saved.directions if saved else {}) | directions, metric, mode)


def _build(component: Component, supplied: dict[str, Any]) -> Hook:
    hook, priority = component.build(**supplied), component.choice.PRIORITY
    hook.priority = priority_value(getattr(hook, "priority", "NORMAL") if priority is None else priority)
    return hook
