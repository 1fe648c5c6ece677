"""Visionrig's public API. Each name is imported on first use, so that importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from framework.version import __version__ as __version__

_EXPORTS = {
    "BACKBONES": "registry",
    "BATCH_TRANSFORMS": "registry",
    "DATASETS": "registry",
    "EVALUATORS": "registry",
    "HEADS": "detection.keys",
    "HOOKS": "registry",
    "ANCHOR_GENERATORS": "detection.keys",
    "MATCHERS": "detection.keys",
    "BOX_SAMPLERS": "detection.keys",
    "BOX_CODERS": "detection.keys",
    "BOX_LOSSES": "detection.keys",
    "ROI_POOLERS": "detection.keys",
    "ROI_STAGES": "detection.keys",
    "LR_SCHEDULERS": "registry",
    "MODELS": "registry",
    "NECKS": "detection.keys",
    "OPTIMIZERS": "registry",
    "READERS": "registry",
    "RUNTIMES": "registry",
    "SAMPLERS": "registry",
    "STEPS": "registry",
    "TASKS": "registry",
    "TRANSFORMS": "registry",
    "Key": "config.keys",
    "Part": "config.declared",
    "Registry": "registry",
    "declare_keys": "config.declared",
    "Secret": "registry",
    "Supplied": "registry",
    "Checkpointer": "checkpoint.checkpointer",
    "Hook": "engine.hook",
    "HoldOut": "data.datasets.holdout",
    "ImageBatch": "structures",
    "ImageFile": "data.images.image_file",
    "InverseTransform": "data.inverse_transform",
    "SampleInfo": "tasks.task",
    "Task": "tasks.task",
    "TrackedRun": "tracking.tracker",
    "Tracker": "tracking.tracker",
    "TransformContext": "data.transforms.context",
    "Predictor": "workbench.predict.predictor",
    "Prefetcher": "data.loader.prefetcher",
    "Runner": "engine.runner",
    "UserError": "errors",
    "Validator": "evaluation.validator",
    "atomic_write": "io.files",
    "build_hooks": "by_hand",
    "build_model": "by_hand",
    "get_cfg": "config.node",
    "make_data_loader": "by_hand",
    "make_lr_scheduler": "solver.build",
    "make_optimizer": "solver.build",
    "suggest": "errors",
    "train": "training",
    "train_step": "engine.train_step",
    "Dataset": "data.datasets.joined",
    "IndexedDataset": "data.datasets.indexed",
    "Index": "annotations.index",
    "Wanted": "annotations.builder",
    "recognise": "annotations.layouts",
    "NoLayout": "annotations.layouts",
    "read_coco_results": "annotations.readers.coco.results",
    "Spatial": "structures",
    "find_leaves": "structures",
    "crop_sample": "data.transforms.geometric",
    "pad_sample": "data.transforms.geometric",
    "resize_sample": "data.transforms.geometric",
    "pad_images": "tasks.collate",
    "Plan": "tasks.plan",
    "Survey": "workbench.plan.survey",
    "Tile": "tasks.commands",
    "ObjectField": "tasks.vocabulary",
    "Vocabulary": "tasks.vocabulary",
    "Weights": "weights.weight_file",
    "WEIGHT_CONVERTERS": "registry",
    "FILE_SCORERS": "registry",
    "some_of": "errors",
    "logger": "runtime.log",
    "write_text": "io.files",
    "read_pickled_dict": "io.safe_pickle",
    "is_out_of_resources": "errors",
    "pair_names": "modeling.class_names",
    "is_sharded": "distributed.dtensor",
    "host_copy": "structures",
    "map_tensors": "structures",
    "round_up": "structures",
}
_MODULES = ("comm", "rle")
__all__ = [*_EXPORTS, *_MODULES]

if TYPE_CHECKING:
    from framework.annotations.builder import Wanted as Wanted
    from framework.annotations.index import Index as Index
    from framework.annotations.layouts import NoLayout as NoLayout
    from framework.annotations.layouts import recognise as recognise
    from framework.annotations.readers.coco.results import read_coco_results as read_coco_results
    from framework.by_hand import build_hooks as build_hooks
    from framework.by_hand import build_model as build_model
    from framework.by_hand import make_data_loader as make_data_loader
    from framework.checkpoint.checkpointer import Checkpointer as Checkpointer
    from framework.config.declared import Part as Part
    from framework.config.declared import declare_keys as declare_keys
    from framework.config.keys import Key as Key
    from framework.config.node import get_cfg as get_cfg
    from framework.data.datasets.holdout import HoldOut as HoldOut
    from framework.data.datasets.indexed import IndexedDataset as IndexedDataset
    from framework.data.datasets.joined import Dataset as Dataset
    from framework.data.images.image_file import ImageFile as ImageFile
    from framework.data.inverse_transform import InverseTransform as InverseTransform
    from framework.data.loader.prefetcher import Prefetcher as Prefetcher
    from framework.data.transforms.context import TransformContext as TransformContext
    from framework.data.transforms.geometric import crop_sample as crop_sample
    from framework.data.transforms.geometric import pad_sample as pad_sample
    from framework.data.transforms.geometric import resize_sample as resize_sample
    from framework.detection.keys import ANCHOR_GENERATORS as ANCHOR_GENERATORS
    from framework.detection.keys import BOX_CODERS as BOX_CODERS
    from framework.detection.keys import BOX_LOSSES as BOX_LOSSES
    from framework.detection.keys import BOX_SAMPLERS as BOX_SAMPLERS
    from framework.detection.keys import HEADS as HEADS
    from framework.detection.keys import MATCHERS as MATCHERS
    from framework.detection.keys import NECKS as NECKS
    from framework.detection.keys import ROI_POOLERS as ROI_POOLERS
    from framework.detection.keys import ROI_STAGES as ROI_STAGES
    from framework.distributed.dtensor import is_sharded as is_sharded
    from framework.engine.hook import Hook as Hook
    from framework.engine.runner import Runner as Runner
    from framework.engine.train_step import train_step as train_step
    from framework.errors import UserError as UserError
    from framework.errors import is_out_of_resources as is_out_of_resources
    from framework.errors import some_of as some_of
    from framework.errors import suggest as suggest
    from framework.evaluation.validator import Validator as Validator
    from framework.io.files import atomic_write as atomic_write
    from framework.io.files import write_text as write_text
    from framework.io.safe_pickle import read_pickled_dict as read_pickled_dict
    from framework.modeling.class_names import pair_names as pair_names
    from framework.registry import BACKBONES as BACKBONES
    from framework.registry import BATCH_TRANSFORMS as BATCH_TRANSFORMS
    from framework.registry import DATASETS as DATASETS
    from framework.registry import EVALUATORS as EVALUATORS
    from framework.registry import FILE_SCORERS as FILE_SCORERS
    from framework.registry import HOOKS as HOOKS
    from framework.registry import LR_SCHEDULERS as LR_SCHEDULERS
    from framework.registry import MODELS as MODELS
    from framework.registry import OPTIMIZERS as OPTIMIZERS
    from framework.registry import READERS as READERS
    from framework.registry import RUNTIMES as RUNTIMES
    from framework.registry import SAMPLERS as SAMPLERS
    from framework.registry import STEPS as STEPS
    from framework.registry import TASKS as TASKS
    from framework.registry import TRANSFORMS as TRANSFORMS
    from framework.registry import WEIGHT_CONVERTERS as WEIGHT_CONVERTERS
    from framework.registry import Registry as Registry
    from framework.registry import Secret as Secret
    from framework.registry import Supplied as Supplied
    from framework.runtime.log import logger as logger
    from framework.solver.build import make_lr_scheduler as make_lr_scheduler
    from framework.solver.build import make_optimizer as make_optimizer
    from framework.structures import ImageBatch as ImageBatch
    from framework.structures import Spatial as Spatial
    from framework.structures import find_leaves as find_leaves
    from framework.structures import host_copy as host_copy
    from framework.structures import map_tensors as map_tensors
    from framework.structures import round_up as round_up
    from framework.tasks.collate import pad_images as pad_images
    from framework.tasks.commands import Tile as Tile
    from framework.tasks.plan import Plan as Plan
    from framework.tasks.task import SampleInfo as SampleInfo
    from framework.tasks.task import Task as Task
    from framework.tasks.vocabulary import ObjectField as ObjectField
    from framework.tasks.vocabulary import Vocabulary as Vocabulary
    from framework.tracking.tracker import TrackedRun as TrackedRun
    from framework.tracking.tracker import Tracker as Tracker
    from framework.training import train as train
    from framework.weights.weight_file import Weights as Weights
    from framework.workbench.plan.survey import Survey as Survey
    from framework.workbench.predict.predictor import Predictor as Predictor


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
