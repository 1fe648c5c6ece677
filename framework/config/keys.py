"""The core's config keys, with their types and defaults. docs/config.md describes them."""

from dataclasses import dataclass
from typing import Any, Literal

# The format of config files. A file without VERSION is read as version 1.
CONFIG_VERSION = 1

CpuKernel = Literal["winograd", "roi_align"]


@dataclass(frozen=True)
class Key:
    """A key that holds one value.

    Attributes:
        kind: the type annotation to which values are converted.
        minimum: the lowest allowed number, or lowest allowed item of a list.
        free: the key may change on resume, because it sets the run's length or does not affect what is learnt.
        earlier: the value for configs stored before the key existed, if that is not the default.
        as_trained: `--eval-only` takes a plugin's key from the weights. Under MODEL, it takes all that are not `free`.
        secret: whether a plugin's key holds a secret, if its name does not tell.
        is_open: where a plugin's key is None, its task's `settle_keys` gives the value, which a resumed run keeps.
    """

    kind: Any
    default: Any
    minimum: float | None = None
    free: bool = False
    earlier: Any = None
    as_trained: bool = False
    secret: bool | None = None
    is_open: bool = False


@dataclass(frozen=True)
class Args:
    """A mapping that accepts any key. It is checked later, against the component's signature."""


@dataclass(frozen=True)
class Choices:
    """A list of components, each a name or a mapping with `keys`."""

    keys: dict[str, Any]
    default: tuple[str, ...] = ()


class Sections(dict[str, Any]):
    """A mapping from names of the user's choice to sections, each with `keys`."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self.section_keys = keys

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str)

    def __missing__(self, name: str) -> dict[str, Any]:
        return self.section_keys


def choice_keys(name: str = "") -> dict[str, Any]:
    return {"NAME": Key(str, name), "ARGS": Args()}


_HOOK_KEYS = {**choice_keys(), "PRIORITY": Key(int | str | None, None)}
_TRAIN_TRANSFORMS = Choices({**choice_keys(), "UNTIL": Key(float | None, None, minimum=0)})

KEYS: dict[str, Any] = {
    "VERSION": Key(int, CONFIG_VERSION, minimum=1, free=True),
    "PLUGINS": Key(list[str], [], free=True),
    "SEED": Key(int, 0, minimum=0),
    "DETERMINISTIC": Key(bool, False, free=True),
    "CUDNN_ENABLED": Key(bool, True, free=True),
    "CUDNN_BENCHMARK": Key(bool | None, None, free=True),
    "TF32": Key(bool, True, free=True),
    "OPT_LEVEL": Key(Literal["O0", "O1", "O2", "O3", "O4"] | None, None),
    "OUTPUT_DIR": Key(str, "", free=True),
    "LOG_INTERVAL": Key(int, 20, minimum=1, free=True),
    "MODEL": {
        **choice_keys("classifier"),
        "BACKBONE": {
            **choice_keys("resnet18"),
            "WEIGHTS": Key(str, ""),
            "FREEZE_AT": Key(int, 0, minimum=0),
            "FROZEN_BN": Key(bool, False),
        },
        "WEIGHTS": Key(str, ""),
        "NUM_CLASSES": Key(int, 0, minimum=0),
        "DEVICE": Key(str, "auto", free=True),
        "CHANNELS_LAST": Key(bool | None, None),
        "CPU_KERNELS": Key(bool | list[CpuKernel] | None, None, free=True, earlier=True),
        "SYNC_BN": Key(bool, False),
        "ACTIVATION_CHECKPOINTING": Key(bool, False, free=True),
        "BLOCKS": Key(list[str], [], free=True),
        "COMPILE": Key(bool | Literal["reduce-overhead", "max-autotune"], False, free=True),
        "PIXEL_MEAN": Key(list[float], [123.675, 116.28, 103.53]),
        "PIXEL_STD": Key(list[float], [58.395, 57.12, 57.375], minimum=1e-6),
    },
    "DATASETS": {
        "ROOT": Key(str, "", free=True),
        "FORMAT": Key(str, "", free=True),
        "HOLDOUT": Key(float, 0.2, minimum=0),
        "HOLDOUT_SEED": Key(int, 0, minimum=0),
        "FOLDS": Key(int, 0, minimum=0),
        "FOLD": Key(int, 0, minimum=0),
        "TRAIN": Choices(choice_keys()),
        "TEST": Choices(choice_keys()),
        "STREAMS": Sections(
            {
                "DATASETS": Choices(choice_keys()),
                "TRANSFORMS": _TRAIN_TRANSFORMS,
                "IMS_PER_BATCH": Key(int, 0, minimum=0),
            }
        ),
    },
    "INPUT": {
        "SIZE": Key(list[int], [224, 224], minimum=1),
        "SCALE": Key(float, 1.0, minimum=1e-3),
        "MIN_SIZE_TRAIN": Key(list[int], [800], minimum=1),
        "MAX_SIZE_TRAIN": Key(int, 1333, minimum=1),
        "MIN_SIZE_TEST": Key(int, 800, minimum=1),
        "MAX_SIZE_TEST": Key(int, 1333, minimum=1),
        "CLASS_FLIP_PAIRS": Key(list[list[str]] | None, None),
        "PIXEL_RANGE": Key(list[float] | None, None, earlier=[]),
        "BAND_RANGES": Key(list[list[float]] | None, None, earlier=[]),
        "TRANSPARENCY": Key(Literal["grey", "drop", "band"] | None, None, earlier="drop"),
        "TRAIN_TRANSFORMS": _TRAIN_TRANSFORMS,
        "TEST_TRANSFORMS": Choices(choice_keys()),
        "BATCH_TRANSFORMS": Choices(choice_keys()),
        "REDUCED_DECODING": Key(bool, True),
        "PAD_MULTIPLE": Key(int, 32, minimum=1),
    },
    "DATALOADER": {
        "NUM_WORKERS": Key(int | None, None, minimum=0, free=True),
        "CACHE": Key(bool | None, None, free=True),
        "SAMPLER": choice_keys("shuffle"),
        "ASPECT_RATIO_GROUPING": Key(bool, True),
        "FILTER_EMPTY_ANNOTATIONS": Key(bool, False),
        "REPEAT_THRESHOLD": Key(float, 0.0, minimum=0),
    },
    "SOLVER": {
        "IMS_PER_BATCH": Key(int, 32, minimum=1),
        "MICRO_BATCH": Key(int, 0, minimum=0, free=True),
        "SCALE_WITH_WORLD_SIZE": Key(Literal["none", "batch", "batch_and_lr"], "none"),
        "MAX_EPOCHS": Key(int, 10, minimum=1, free=True),
        "MAX_ITER": Key(int, 0, minimum=0, free=True),
        "STEP": choice_keys("train_step"),
        "OPTIMIZER": choice_keys("sgd"),
        "BASE_LR": Key(float, 0.001, minimum=0),
        "BACKBONE_MULTIPLIER": Key(float, 1.0, minimum=0),
        "LAYER_DECAY": Key(float, 1.0, minimum=1e-6),
        "PARAM_GROUPS": Choices(
            {
                "MATCH": Key(list[str], []),
                "LR_FACTOR": Key(float | None, None, minimum=0),
                "WEIGHT_DECAY": Key(float | None, None, minimum=0),
                "OPTIMIZER": choice_keys(),
            }
        ),
        "WEIGHT_DECAY": Key(float | None, None, minimum=0),
        "WEIGHT_DECAY_NORM": Key(float | None, None, minimum=0),
        "WEIGHT_DECAY_BIAS": Key(float | None, None, minimum=0),
        "LR_SCHEDULER": choice_keys("constant"),
        "WARMUP_ITERS": Key(int, 0, minimum=0),
        "WARMUP_FACTOR": Key(float, 0.001, minimum=0),
        "CLIP_GRADIENTS": {
            "ENABLED": Key(bool, False),
            "CLIP_TYPE": Key(Literal["full_model", "norm", "value"], "full_model"),
            "CLIP_VALUE": Key(float, 1.0, minimum=1e-12),
            "NORM_TYPE": Key(float, 2.0, minimum=1),
        },
        "PRECISION": Key(Literal["auto", "fp32", "bf16", "fp16"], "auto"),
        "LOSS_SCALE": Key(float | Literal["dynamic"], "dynamic", minimum=2**-24, free=True),
        "CHECKPOINT_PERIOD": Key(int, 0, minimum=0, free=True),
    },
    "CHECKPOINT": {
        "KEEP": Key(int, 3, minimum=1, free=True),
        "MINUTES": Key(float, 15.0, minimum=0, free=True),
        "DIR": Key(str, "", free=True),
        "MODEL_FILE": Key(str, "", free=True),
        "REMOTE": Key(str, "", free=True),
        "REMOTE_TIMEOUT": Key(float, 600.0, minimum=0, free=True),
    },
    "TEST": {
        "EVALUATORS": Choices(choice_keys()),
        "EVAL_PERIOD": Key(int, 0, minimum=0, free=True),
        "BEST_METRIC": Key(str, ""),
        "BEST_MODE": Key(Literal["min", "max"] | None, None, free=True),
        "IMS_PER_BATCH": Key(int, 32, minimum=1, free=True),
        "AUG": {
            "ENABLED": Key(bool, False),
            "MIN_SIZES": Key(list[int], [], minimum=8),
            "FLIP": Key(bool, True),
        },
    },
    "DISTRIBUTED": {
        "STRATEGY": Key(Literal["ddp", "fsdp"], "ddp", free=True),
        "BACKEND": Key(Literal["auto", "gloo", "nccl", "smddp"], "auto", free=True),
        "TIMEOUT": Key(float | None, None, minimum=1, free=True),
        "FIND_UNUSED_PARAMETERS": Key(bool, False, free=True),
    },
    "DEFAULT_HOOKS": Choices(
        _HOOK_KEYS,
        ("finite_guard", "checkpoint", "evaluation", "throughput", "timing", "logger", "jsonl", "tensorboard"),
    ),
    "HOOKS": Choices(_HOOK_KEYS),
}


def flat_keys(keys: dict[str, Any], prefix: str = "") -> dict[str, Key | Args | Choices | Sections]:
    """Returns a section's keys by their dotted names."""
    flat: dict[str, Key | Args | Choices | Sections] = {}
    for name, key in keys.items():
        flat |= flat_keys(key, f"{prefix}{name}.") if type(key) is dict else {prefix + name: key}
    return flat
