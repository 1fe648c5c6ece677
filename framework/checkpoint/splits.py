"""Finding the hold-out that a run, or the weights that it uses, have had before."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from framework.annotations.trained_split import Split
from framework.checkpoint.store import CheckpointStore
from framework.config.node import Config, stored_cfg
from framework.data.datasets.build import build_training_set
from framework.errors import UserError
from framework.weights.starting import StartingWeights
from framework.weights.weight_file import Weights


def split_of_weights(weights: Weights | None, cfg: Config) -> Split:
    """Returns the split that the weights were trained on. One by file name holds only for the same data."""
    return weights.split if weights and (not weights.split.by_name or _is_their_data(weights, cfg)) else Split()


def split_of_starting_weights(starting: StartingWeights, cfg: Config) -> Split:
    """Returns the split of MODEL.WEIGHTS, or else of the file that the backbone starts from."""
    weights = starting.model
    if weights is None and os.path.isfile(os.path.expanduser(starting.backbone_source)):
        with suppress(UserError):  # building the model reports it
            weights = starting.backbone
    split = split_of_weights(weights, cfg)
    if cfg.DATASETS.FOLDS and weights and not len(split.trained) and _is_their_data(weights, _without_folds(cfg)):
        raise UserError(
            f"{weights.source} seems to have been trained on this data's whole training split, so no fold of it would "
            "be unseen. Start from other weights or, if that was other data, give this folder another name."
        )
    # Such weights have no record of training on all of a `val` that repeats `train`, so none of it may be held out.
    keeps_rules = weights and split.is_before_format_7 and not len(split.trained) and _is_their_data(weights, cfg)
    return replace(split, is_before_format_7=bool(keeps_rules))


def _without_folds(cfg: Config) -> Config:
    cfg = cfg.thawed()
    cfg.DATASETS.FOLDS = 0
    return cfg


def _is_their_data(weights: Weights, cfg: Config) -> bool:
    """Tells whether weights with no hashes were trained on this data, by its folder's name or their checkpoint."""
    trained = stored_cfg(weights.config or {}).DATASETS
    if not (trained.TRAIN and trained.HOLDOUT):
        return False
    theirs, ours = ({Path(each).name, Path(each).resolve().name} for each in (trained.ROOT, cfg.DATASETS.ROOT))
    if theirs & ours:
        return True
    folder = Path(weights.source).parent
    with suppress(UserError):
        for store in map(CheckpointStore, (folder / "checkpoints", folder)):
            if header := store.load_newest(only_header=True):
                data = build_training_set(cfg, weights.split)
                own = data.fingerprint_of_format_1 if header["format"] < 3 else data.fingerprint
                return own in header["training"]["data"].split(" ")
    return False
