"""What coco_r18 does when it has no data: a short run on generated images."""

import os
from collections.abc import Sequence
from pathlib import Path

from framework.checkpoint.folder import claim_for_training
from framework.config.derived import output_dir
from framework.config.node import Config, get_cfg
from framework.config.plugins import import_plugins
from framework.config.sources import recipes
from framework.data.datasets.location import DATASETS_VARIABLE, datasets_folder, is_nowhere
from framework.distributed.environment import is_cluster_launch
from framework.registry import DATASETS
from framework.registry.component import Component
from framework.runtime import log
from framework.runtime.log import logger
from framework.training import train

_SETTINGS = {
    "INPUT.SIZE": "[64, 64]",
    "SOLVER.IMS_PER_BATCH": "32",
    "SOLVER.BASE_LR": "0.001",
    "SOLVER.LR_SCHEDULER.NAME": "one_cycle",
    "SOLVER.MAX_EPOCHS": "5",
    "MODEL.BACKBONE.WEIGHTS": '""',
}
_SHOWN = {'""': '"" (random weights)'}
_RULE = "=" * 78


def needs_sample(cfg: Config) -> bool:
    """Tells whether this is one plain process that wants COCO, with no location given and none found."""
    if is_cluster_launch() or os.environ.get(DATASETS_VARIABLE) or not cfg.DATASETS.TRAIN:
        return False
    import_plugins(cfg.PLUGINS)
    datasets = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    return all(each.NAME == "coco_first_label" and is_nowhere(cfg, Component(DATASETS, each)) for each in datasets)


def train_on_sample(cfg: Config, overrides: Sequence[str], name: str) -> None:
    """Trains the config `name` on generated images, and keeps what the user has set in it or in `overrides`."""
    # Never the real run's folder, which the real run would then refuse as holding other settings.
    chosen = output_dir(cfg)
    folder = chosen.with_name(f"{name}_sample") if chosen == Path("output", name) else chosen / "sample"
    recipe = get_cfg()
    recipe.merge_from_file(recipes()["coco_r18"])
    settings = {
        key: value for key, value in _SETTINGS.items() if cfg.at(key) == recipe.at(key) and key not in overrides[::2]
    }
    cfg = cfg.thawed()
    cfg.merge_from_list([text for pair in settings.items() for text in pair])
    cfg.OUTPUT_DIR, cfg.DATASETS.ROOT = folder, folder / "data"
    cfg.freeze()

    claim_for_training(cfg)
    with log.to_console(), log.to_file(folder, rank=0):
        notice = [
            _RULE,
            f"NO COCO DATA: there is no --data, and nothing in {datasets_folder() / 'coco'}",
            "This is a demonstration on a small GENERATED SAMPLE of coloured shapes.",
            "Its results say nothing about COCO. It changes these settings:",
            *(f"  {key} {_SHOWN.get(value, value)}" for key, value in settings.items()),
            f"  OUTPUT_DIR {folder}",
            _RULE,
        ]
        logger.info("\n".join(notice))
        from framework.data.datasets.generated import generate_sample

        generate_sample(folder / "data")
        train(cfg)
        advice = [
            _RULE,
            "That was the generated sample. To train on real COCO, fetch it (20 GB) with",
            "  visionrig download coco",
            "and run this command again. If you have it already, add --data path/to/coco",
            "(or: make demo DATA=path/to/coco).",
            _RULE,
        ]
        logger.info("\n".join(advice))
