"""The facts about a run that its parts share, each worked out once."""

import math
import time
from functools import cached_property, partial

from framework.annotations.kept_layouts import KeptLayouts
from framework.annotations.label_counts import require_annotations
from framework.annotations.splits import role_of
from framework.annotations.trained_split import Split
from framework.checkpoint.config_diff import refuse_changed_data
from framework.checkpoint.plugin_source import digests, read_plugins
from framework.checkpoint.provenance import describe_data
from framework.checkpoint.record import RunRecord
from framework.checkpoint.splits import split_of_starting_weights
from framework.config.derived import output_dir
from framework.config.node import Config
from framework.data.build import make_evaluation_loader
from framework.data.datasets.build import build_training_set, require_fold
from framework.data.datasets.joined import Dataset
from framework.distributed.keep_alive import wait_for_slow_hosts
from framework.evaluation.build import build_evaluation
from framework.evaluation.evaluate import Evaluation
from framework.evaluation.validator import Validator
from framework.registry import HOOK_LISTS
from framework.registry.recorded_config import recorded_config
from framework.runtime.log import logger
from framework.tasks.vocabulary import Vocabulary
from framework.weights.starting import StartingWeights

_MOST_COMPARED = 5000  # images of each dataset, in the search for near copies at a first start


class Run:
    """Reads a run's starting weights and datasets when they are first needed, and keeps them.

    `train` makes one, and passes it to whatever builds a part of the run.

    Attributes:
        saved: the record in the newest checkpoint, or None if the run is new.
        first_world_size: the number of processes at the run's first start.
        starting: the weights that a new run starts from. A resumed run does not read them.
    """

    def __init__(
        self, cfg: Config, saved: RunRecord | None, first_world_size: int, starting: StartingWeights | None = None
    ) -> None:
        self.cfg, self.saved, self.first_world_size = cfg, saved, first_world_size
        self.start_time = time.perf_counter()
        self.starting = starting or StartingWeights(cfg)
        self._layouts = KeptLayouts()

    @cached_property
    def earlier_split(self) -> Split:
        """Returns the split that the run's own has to respect: that of the weights from which it first started."""
        return self.saved.earlier if self.saved else split_of_starting_weights(self.starting, self.cfg)

    @cached_property
    def dataset(self) -> Dataset:
        """Returns the training set."""
        build = partial(build_training_set, self.cfg, self.earlier_split)
        return self._layouts.build(build, lambda built: self._is_as_saved([built], 0)) if self.saved else build()

    def prepare_hooks(self, dataset: Dataset | None) -> tuple[RunRecord, Validator | None]:
        """Reads the test sets, checks the data against the saved run's, and returns the record and the validator."""
        cfg, saved = self.cfg, self.saved
        if dataset is None and cfg.DATASETS.TRAIN:
            dataset = self.dataset
        earlier = dataset.earlier if dataset else self.earlier_split
        vocabulary, validator, tests = dataset.vocabulary if dataset else Vocabulary(), None, {}
        if cfg.DATASETS.TEST:
            evaluation, vocabulary = self._build_evaluation(vocabulary, earlier)
            validator, tests = self._make_validator(evaluation), {each.prefix: each.dataset for each in evaluation.sets}
        if cfg.DATASETS.FOLDS:
            require_fold(dataset, list(tests.values()))
        hooks = [registry.entry(choice.NAME) for key, registry in HOOK_LISTS.items() for choice in cfg[key]]
        optional = {hook.name for hook in hooks if not hook.options["affects_training"]}
        record = RunRecord(
            config=recorded_config(cfg),
            first_world_size=self.first_world_size,
            vocabulary=vocabulary,
            data=self._check_data(dataset, list(tests.values())),
            split=dataset.split if dataset else Split(),
            earlier=earlier,
            plugins=digests(read_plugins(cfg.PLUGINS)),
            directions=saved.directions if saved else {},
            optional_hooks=sorted(optional.union(saved.optional_hooks if saved else ())),
            image_size=_large_size(dataset) if dataset and dataset.task.implements("merge_tiles") else None,
            provenance=describe_data(dataset, tests),
        )
        return record, validator

    def settle_best_mode(self, record: RunRecord, validator: Validator) -> None:
        """Lets a resumed run keep the directions that nothing declares, and refuses a best metric that has none."""
        if saved := self.saved:
            if not validator.best_mode and validator.best_metric not in validator.directions:
                # Before format 3, the run guessed it from the metric's name.
                guessed = next(iter(saved.directions.values()), None)
                validator.best_mode = saved.config["TEST"].get("BEST_MODE") or guessed
            validator.directions = saved.directions | validator.directions
        record.config["TEST"]["BEST_MODE"] = validator.best_mode
        validator.choose_metric()

    def _build_evaluation(self, vocabulary: Vocabulary, earlier: Split) -> tuple[Evaluation, Vocabulary]:
        build = partial(build_evaluation, self.cfg, vocabulary, output_dir(self.cfg), earlier)
        if not self.saved:
            return build()
        return self._layouts.build(build, lambda built: self._is_as_saved([each.dataset for each in built[0].sets], 1))

    def _is_as_saved(self, datasets: list[Dataset], start: int) -> bool:
        """Returns whether the datasets have the saved run's fingerprints, from the position `start` on."""
        assert self.saved
        own = [each.fingerprint_of_format_1 if self.saved.format < 3 else each.fingerprint for each in datasets]
        return own == self.saved.data.split(" ")[start : start + len(own)]

    def _make_validator(self, evaluation: Evaluation) -> Validator:
        cfg = self.cfg
        for choice, test_set in zip(cfg.DATASETS.TEST, evaluation.sets, strict=True):
            is_validation = role_of(str(choice.ARGS.get("split"))) == "val" and not choice.ARGS.get("annotations")
            for index in test_set.dataset.indexes if is_validation else ():
                require_annotations(index)
        make_loss_loader = partial(make_evaluation_loader, cfg, for_losses=True)
        return Validator(evaluation, make_loss_loader, output_dir(cfg), cfg.TEST.BEST_METRIC, cfg.TEST.BEST_MODE)

    def _check_data(self, training: Dataset | None, tests: list[Dataset]) -> str:
        """Refuses data that is not the saved run's, warns of test images in training, and returns the fingerprints."""
        datasets = (training, *tests)
        with wait_for_slow_hosts():  # the first start on a host reads every image
            fingerprint = " ".join(each.fingerprint if each else "" for each in datasets)
        if saved := self.saved:
            of_format_1 = (each.fingerprint_of_format_1 if each else "" for each in datasets)
            reread = [text for each in datasets if each for index in each.indexes for text in index.rereadings]
            refuse_changed_data(saved, " ".join(of_format_1) if saved.format < 3 else fingerprint, self.cfg, reread)
        trained = [hashes for each in training.with_streams for hashes in each.hashes] if training else []
        for index, hashes in (pair for each in tests for pair in zip(each.indexes, each.hashes, strict=True)):
            from framework.annotations.overlap import describe_overlap

            if overlap := describe_overlap(trained, index, hashes):
                logger.warning(overlap)
        if training and not self.saved:
            _warn_of_near_copies(training, tests)
        return fingerprint


def _warn_of_near_copies(training: Dataset, tests: list[Dataset]) -> None:
    """Warns of test images that are near copies of training images."""
    trained = [pair for each in training.with_streams for pair in zip(each.indexes, each.hashes, strict=True)]
    with wait_for_slow_hosts():
        for part in (part for test in tests for part in test.parts):
            # A hold-out has been drawn to avoid those in its own data, but not those in another dataset.
            is_held_out = any(len(holdout.drawn.held_out) for holdout in part.holdouts)
            for each in part.indexed:
                from framework.annotations.overlap import describe_near_overlap

                others = [pair for pair in trained if not (is_held_out and pair[0].source == each.index.source)]
                if overlap := describe_near_overlap(others, (each.index, each.hashes), most=_MOST_COMPARED):
                    logger.warning(overlap)


def _large_size(dataset: Dataset) -> tuple[int, ...] | None:
    """Returns the image size that nine in ten do not exceed in area, or None if the dataset gives no sizes."""
    sizes = sorted(filter(None, dataset.sizes()), key=math.prod)
    return sizes[(len(sizes) - 1) * 9 // 10] if sizes else None
