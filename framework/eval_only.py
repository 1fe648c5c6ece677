"""`--eval-only`: choosing the weights to score, and scoring them as they were trained."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from framework.checkpoint.folder import CONFIG, claim_for_evaluation, holds_run
from framework.checkpoint.newest import newest_weights
from framework.checkpoint.provenance import describe_data
from framework.checkpoint.provenance_file import write_provenance
from framework.checkpoint.resume import saved_config
from framework.checkpoint.splits import split_of_weights
from framework.config.declared import find_key, find_part
from framework.config.derived import checkpoint_dir, output_dir
from framework.config.keys import Choices, Key
from framework.config.node import Config, stored_cfg
from framework.config.values import plain
from framework.credentials.masking import mask_noted, mask_secrets, note_secrets, restore_masked
from framework.data.datasets.build import build_training_set
from framework.distributed import comm
from framework.errors import UserError
from framework.evaluation.build import build_evaluation
from framework.evaluation.summary import Results, describe_results, write_results
from framework.exported.model import ExportedModel, refuse_changes_to_graph, sparing_cores
from framework.exported.onnx_file import OnnxFile, is_onnx, read_onnx
from framework.metric_directions import write_directions
from framework.modeling.build import build_starting_model, build_trained_model
from framework.modeling.class_names import pair_names
from framework.registry.recorded_config import declared_secrets, recorded_config
from framework.resolve import resolve_config
from framework.runtime import log
from framework.runtime.log import logger
from framework.tasks.build import build_task
from framework.tasks.vocabulary import Vocabulary
from framework.training import log_setting, start_process
from framework.weights.pixel_statistics import adopt_pixel_statistics
from framework.weights.starting import StartingWeights
from framework.weights.weight_file import Weights, read_weights

_COMPONENTS = ("MODEL", "MODEL.BACKBONE")
# The core's other keys that change what the same weights predict.
_AS_TRAINED = (
    *(f"MODEL.{name}" for name in ("PIXEL_MEAN", "PIXEL_STD", "NUM_CLASSES")),
    *(f"INPUT.{name}" for name in ("SIZE", "SCALE", "MIN_SIZE_TEST", "MAX_SIZE_TEST", "TEST_TRANSFORMS")),
    *(f"INPUT.{name}" for name in ("PIXEL_RANGE", "BAND_RANGES", "TRANSPARENCY")),
)


def evaluate(given: Config, config_file: Path | None = None, runtime: str | None = None) -> Results:
    """Scores the weights that are asked for, else the run's newest, else the model as it builds itself.

    The run is the one in OUTPUT_DIR or, if `config_file` is a run's own, the one beside that. `runtime` is for
    MODEL.WEIGHTS that are a .onnx file.
    """
    if runtime and not is_onnx(given.MODEL.WEIGHTS):
        raise UserError("--runtime is for a .onnx file as MODEL.WEIGHTS. `visionrig export` writes one.")
    home = config_file.parent if config_file and config_file.name == CONFIG else None
    home = home if home and holds_run(home) else None
    if home and not given.is_typed("OUTPUT_DIR"):  # the run may have been moved
        given = given.thawed()
        given.OUTPUT_DIR = home
    with start_process(given) as (cfg, device):
        if not cfg.DATASETS.TEST:
            raise UserError("There is nothing to evaluate on: DATASETS.TEST is empty.")
        folder = output_dir(cfg)
        has_run = comm.run_on_rank0(lambda: holds_run(folder))
        run, folder = (folder, folder / "eval") if has_run else (home, folder)
        comm.run_on_rank0(lambda: claim_for_evaluation(cfg, folder))
        with log.to_file(folder, comm.rank()):
            log_setting(cfg, device)
            file = _read_exported(given, cfg.MODEL.WEIGHTS) if is_onnx(cfg.MODEL.WEIGHTS) else None
            is_asked_for = given.MODEL.is_typed("WEIGHTS")
            weights = file.weights if file else comm.run_on_rank0(lambda: _choose_weights(cfg, run, is_asked_for))
            starting = StartingWeights(cfg, weights)
            if weights and weights.config:
                cfg = resolve_config(_adopt_trained_settings(given, cfg, weights))
            else:
                adopt_pixel_statistics(cfg, starting)
            return _score(cfg, starting, folder, file, runtime)


def _read_exported(given: Config, source: str) -> OnnxFile:
    logger.info(f"Evaluating MODEL.WEIGHTS: {source}")
    file = read_onnx(source)
    refuse_changes_to_graph(given, file)
    if file.metadata["format"] == 1:
        logger.warning(
            f"{source} does not record its run's hold-out. Data with no validation split is scored whole, with any "
            "images that it was trained on. Export it again to avoid that."
        )
    return file


def _choose_weights(cfg: Config, run: Path | None, is_asked_for: bool) -> Weights | None:
    named = cfg.MODEL.WEIGHTS
    if run and not (named and (is_asked_for or not _is_start_of(run, named))):
        weights = newest_weights(run, checkpoint_dir(cfg) if cfg.CHECKPOINT.DIR else run / "checkpoints")
        step = "" if weights.step is None else f", of step {weights.step}"
        logger.info(f"Evaluating the run's newest weights{step}: {weights.source}")
        return weights
    if named:
        logger.info(f"Evaluating MODEL.WEIGHTS: {named}")
        return read_weights(named, "MODEL.WEIGHTS")
    if cfg.CHECKPOINT.REMOTE:
        raise UserError(f"{output_dir(cfg)} holds no run. The training command fetches it from CHECKPOINT.REMOTE.")
    return None


def _is_start_of(run: Path, weights: str) -> bool:
    """Tells whether the run was fine-tuned from these weights, moved or not. With no config.yaml, it may have been."""
    own = saved_config(run)
    return own is None or len({Path(mask_secrets(each)).parts[-2:] for each in (weights, own.MODEL.WEIGHTS)}) == 1


def _score(cfg: Config, starting: StartingWeights, folder: Path, file: OnnxFile | None, runtime: str | None) -> Results:
    weights = starting.model
    vocabulary = weights.vocabulary if weights and weights.vocabulary.classes else _training_vocabulary(cfg)
    split = replace(split_of_weights(weights, cfg), is_evaluated=True)
    evaluation, vocabulary = build_evaluation(cfg, vocabulary, folder, split)
    model: nn.Module
    if file:
        model = ExportedModel(file, cfg, build_task(cfg, vocabulary), runtime)
    elif weights:
        model = build_trained_model(cfg, vocabulary, weights)
    else:
        model = build_starting_model(cfg, vocabulary, starting)
        known = getattr(model, "pretrained_classes", ())
        if not known or None in pair_names(vocabulary.classes, known):
            logger.warning(
                "There is no MODEL.WEIGHTS and no run in OUTPUT_DIR, so the model is evaluated as it is built. "
                "Any part that it does not load by itself is untrained."
            )
    with closing(evaluation), sparing_cores(model):
        provenance = describe_data(None, {each.prefix: each.dataset for each in evaluation.sets})
        results = evaluation(model)
    if results and comm.rank() == 0:
        write_directions(folder, evaluation.directions())
        write_provenance(folder, provenance)
        logger.info(f"Evaluation: {describe_results(results, with_classes=True)}")
        logger.info(f"The results are in {write_results(folder, results)}")
    elif comm.rank() == 0:
        (folder / "results.json").unlink(missing_ok=True)  # it is not of the detections now beside it
    return results


def _adopt_trained_settings(given: Config, cfg: Config, weights: Weights) -> Config:
    """Returns `cfg`, which is `given` resolved, with the weights' own settings wherever the user overrides none."""
    trained, before = stored_cfg(weights.config or {}), stored_cfg(recorded_config(cfg))
    note_secrets(trained.to_dict(), declared_secrets(trained))  # an earlier format may hold some
    # A file that names the weights was written for them. Any other is a recipe.
    file = given.MODEL.file_of("WEIGHTS") if weights.source == cfg.MODEL.WEIGHTS else None
    cfg = cfg.thawed()
    if not given.DATASETS.is_typed("HOLDOUT", file):
        cfg.DATASETS.HOLDOUT = trained.DATASETS.HOLDOUT
    cfg.DATASETS.HOLDOUT_SEED = trained.DATASETS.HOLDOUT_SEED
    if not given.DATASETS.is_typed("FOLDS", file):
        fold = (0, 0) if given.DATASETS.is_typed("HOLDOUT", file) else (trained.DATASETS.FOLDS, trained.DATASETS.FOLD)
        cfg.DATASETS.FOLDS, cfg.DATASETS.FOLD = fold
    parts, values = _plugin_keys_of_weights([*trained.plugin_keys(), *cfg.plugin_keys()])
    settings: list[tuple[Any, ...]] = [(*key.rsplit(".", 1), plain(trained.at(key))) for key in (*_AS_TRAINED, *values)]
    for section in (*_COMPONENTS, *parts):
        theirs, ours, choice = trained.at(section), given.at(section), cfg.at(section)
        is_same = ours.NAME == theirs.NAME
        if is_same or not ours.is_typed("NAME", file):
            kept = [name for name in ours.ARGS if ours.ARGS.is_typed(name, file) or (is_same and name in theirs.ARGS)]
            choice.ARGS = {name: plain(choice.ARGS[name]) for name in kept}
            settings += [(section, "NAME", theirs.NAME)]
            settings += [(f"{section}.ARGS", name, plain(value)) for name, value in theirs.ARGS.items()]
    for section, name, value in settings:
        key, own = f"{section}.{name}", plain(before.at(section).get(name))
        # What neither the weights nor the config has stays masked, and is refused if it is needed.
        value, warnings = restore_masked(value, given_value := plain(cfg.at(section).get(name)), key)
        for warning in warnings:
            logger.warning(warning)
        differs = not (_is_stored_as(own, value) or (name in cfg.at(section) and _is_stored_as(given_value, value)))
        if given.at(section).is_typed(name, file):
            if differs:
                logger.info(f"{key} is {own}, as given. The weights were trained with {mask_noted(value)}.")
        elif differs or name not in cfg.at(section):
            cfg.at(section)[name] = value
            if differs and not (own is None and not value and getattr(find_key(key), "is_open", False)):
                shown = mask_noted(value)
                logger.info(f"{key} is {shown}, as the weights were trained. The command line can override it.")
    return cfg


def _plugin_keys_of_weights(names: list[str]) -> tuple[list[str], list[str]]:
    """Returns those of the plugins' keys that change what weights predict: the single parts, and the other values."""
    parts: list[str] = []
    values: list[str] = []
    for name in dict.fromkeys(names):
        key, is_of_model = find_key(name), name.startswith("MODEL.")
        if isinstance(key, Key) and not (name.endswith(".NAME") and find_part(name.removesuffix(".NAME"))):
            if key.as_trained or (is_of_model and not (key.free or key.is_open)):
                values.append(name)
        elif is_of_model and find_part(name):
            (values if isinstance(key, Choices) else parts).append(name)
    return parts, values


def _is_stored_as(own: Any, stored: Any) -> bool:
    """Tells whether two values are equal, but for paths that the weight file has made relative."""
    if isinstance(own, dict) and isinstance(stored, dict):
        return own.keys() == stored.keys() and all(_is_stored_as(own[key], stored[key]) for key in own)
    if isinstance(own, list) and isinstance(stored, list):
        return len(own) == len(stored) and all(map(_is_stored_as, own, stored))
    return own == stored or (isinstance(own, str) and Path(own).is_absolute() and own.endswith(f"/{stored}"))


def _training_vocabulary(cfg: Config) -> Vocabulary:
    """Returns what the outputs of a model mean, where its weight file does not say."""
    try:
        return build_training_set(cfg).vocabulary if cfg.DATASETS.TRAIN else Vocabulary()
    except UserError as error:
        logger.warning(f"The classes are taken from the test set, as the training set cannot be read. {error}")
        return Vocabulary()
