"""The core's registries. docs/extending/ describes their options and supplied values."""

from framework.registry import built_in
from framework.registry.registry import Entry as Entry
from framework.registry.registry import Registry as Registry
from framework.registry.registry import Secret as Secret
from framework.registry.registry import Supplied as Supplied

TASKS = Registry("task", built_in.TASKS)
MODELS = Registry(
    "model",
    built_in.MODELS,
    supplied=("num_classes", "classes", "num_keypoints", "object_fields", "backbone"),
    from_keys={"detections_per_image": "TEST.DETECTIONS_PER_IMAGE"},
    parts_in="MODEL",
    options={
        "task": "classification",
        "channels_last": False,
        "masks": False,
        "keypoints": False,
        "check_arg": None,
        "reads_processor": False,
        "pixel_statistics": None,
        "recognises": None,
    },
)
BACKBONES = Registry(
    "backbone",
    built_in.BACKBONES,
    options={"loads_weights": None, "pixel_statistics": None},
)
DATASETS = Registry(
    "dataset",
    built_in.DATASETS,
    supplied=("root", "training_classes"),
    options={"folder": "", "replaces_root": "", "recognises": None, "alternative_to": "", "validation_split": "val"},
)
READERS = Registry(
    "reader",
    built_in.READERS,
    supplied=("data",),
    options={
        "task": "classification",
        "version": 1,
        "tracks_files": False,
        "fallback": False,
        "keeps_duplicates": False,
    },
)
TRANSFORMS = Registry(
    "transform",
    built_in.TRANSFORMS,
    supplied=("mirrored_labels",),
    from_keys={
        "input_size": "INPUT.SIZE",
        "short_sides": "INPUT.MIN_SIZE_TRAIN",
        "longest_side": "INPUT.MAX_SIZE_TRAIN",
    },
    options={
        "output_size": "",
        "deterministic": False,
        "sets_scale": False,
        "spare_resolution": None,
        "moves_outlines": False,
        "mirrors": False,
        "batched": "",
    },
    called_with=("sample",),
    per_call="context",
)
BATCH_TRANSFORMS = Registry(
    "batch transform",
    built_in.BATCH_TRANSFORMS,
    from_keys={"input_size": "INPUT.SIZE"},
    options={"mirrors": False},
    called_with=("images", "draws"),
)
SAMPLERS = Registry(
    "sampler",
    built_in.SAMPLERS,
    supplied=("length", "indices", "labels", "repeats", "epoch_length", "batch_size"),
    options={"may_regroup": False},
    called_with=("epoch", "random"),
)
OPTIMIZERS = Registry(
    "optimizer",
    built_in.OPTIMIZERS,
    supplied=("params", "lr", "weight_decay"),
    options={"closure": False},
)
LR_SCHEDULERS = Registry(
    "schedule",
    built_in.LR_SCHEDULERS,
    supplied=("optimizer", "max_iters"),
    called_with=("step", "length"),
)
STEPS = Registry(
    "step function",
    built_in.STEPS,
    supplied=("num_classes", "classes", "device"),
    from_keys={"pixel_mean": "MODEL.PIXEL_MEAN", "pixel_std": "MODEL.PIXEL_STD"},
    called_with=("model", "batch"),
)
HOOKS = Registry(
    "hook",
    built_in.HOOKS,
    supplied=("output_dir", "classes"),
    options={"affects_training": True, "needs_test_set": False},
)
# The keys that list hooks. A plugin never replaces a default hook just by having its name.
HOOK_LISTS = {"DEFAULT_HOOKS": HOOKS.prefer_built_in(), "HOOKS": HOOKS}
EVALUATORS = Registry(
    "evaluator",
    built_in.EVALUATORS,
    supplied=("num_classes", "classes"),
)
WEIGHT_CONVERTERS = Registry(
    "weight converter", built_in.WEIGHT_CONVERTERS, called_with=("weights", "file_name", "content")
)
RUNTIMES = Registry("runtime", built_in.RUNTIMES, supplied=("content", "threads"))
FILE_SCORERS = Registry("file scorer", built_in.FILE_SCORERS, called_with=("annotations", "results"))
