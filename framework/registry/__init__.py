"""The registries, one for each kind of component. docs/extending/ describes their options and supplied values."""

from framework.registry.registry import Entry as Entry
from framework.registry.registry import Registry as Registry
from framework.registry.registry import Secret as Secret
from framework.registry.registry import Supplied as Supplied


def maker_name(part: str) -> str:
    """Returns the name of the parameter by which a model gets the constructor of its MODEL.<part>."""
    return f"make_{part.lower()}"


TASKS = Registry("task", built_in=("classification.task", "detection.task", "multi_label.task"))
NECKS = Registry(
    "neck", built_in=("detection.models.parts.fpn",), supplied=("in_channels", "levels"), options={"check_arg": None}
)
HEADS = Registry(
    "head",
    built_in=("detection.models.parts.dense_heads", "detection.models.rcnn.roi_heads"),
    supplied=("in_channels", "num_outputs", "num_anchors", "pooled_size", "class_agnostic"),
    options={"part": "", "check_arg": None},
)


def _parts(
    kind: str, modules: tuple[str, ...], supplied: tuple[str, ...] = (), *called_with: str, per_call: str = ""
) -> Registry:
    built_in = tuple(f"detection.models.{module}" for module in modules)
    return Registry(kind, built_in, supplied, options={"check_arg": None}, called_with=called_with, per_call=per_call)


ANCHOR_GENERATORS = _parts("anchor generator", ("parts.anchors",), ("strides", "sizes", "aspect_ratios"))
MATCHERS = _parts(
    "matcher",
    ("parts.matchers",),
    ("foreground_iou", "background_iou", "keeps_best", "center_radius"),
    *("boxes", "objects", "level_sizes"),
    per_call="context",
)
BOX_SAMPLERS = _parts("box sampler", ("parts.samplers",), ("count", "foreground_fraction"), "matches")
BOX_CODERS = _parts("box coder", ("parts.box_coders",), ("weights",))
BOX_LOSSES = _parts("box loss", ("parts.box_losses",), (), "predicted", "target")
CLASS_LOSSES = Registry(
    "classification loss",
    built_in=("detection.models.parts.class_losses",),
    supplied=("num_classes",),
    options={"part": "", "check_arg": None},
    called_with=("logits", "targets"),
    per_call="class_counts",
)
SUPPRESSORS = _parts(
    "kind of NMS", ("parts.suppressors",), ("iou_threshold", "score_threshold"), "boxes", "scores", "labels"
)
ROI_POOLERS = _parts("RoI pooler", ("parts.poolers",), ("strides", "pooled_size"), "maps", "boxes", "images")
ROI_STAGES = _parts("RoI stage", ("rcnn.roi_stage", "rcnn.cascade"), ("parts",))
ROI_BRANCHES = _parts(
    "RoI branch",
    ("rcnn.mask_branch", "rcnn.keypoint_branch"),
    (
        *("in_channels", "num_classes"),
        *("make_mask_head", "mask_pooled_size", "mask_targets", "make_keypoint_head", "keypoint_pooled_size"),
    ),
)
# The keys under MODEL that choose a part of a detector.
PARTS = {
    "NECK": NECKS,
    "ANCHORS": ANCHOR_GENERATORS,
    **{f"{name}_HEAD": HEADS for name in ("RPN", "ROI_BOX", "ROI_MASK", "ROI_KEYPOINT", "RETINANET", "FCOS")},
    **{
        f"{stage}_{name}": registry
        for stage in ("RPN", "ROI", "RETINANET", "FCOS")
        for name, registry in (("MATCHER", MATCHERS), ("BOX_CODER", BOX_CODERS), ("BOX_LOSS", BOX_LOSSES))
    },
    **{f"{stage}_CLASS_LOSS": CLASS_LOSSES for stage in ("ROI", "RETINANET", "FCOS")},
    "NMS": SUPPRESSORS,
    "RPN_SAMPLER": BOX_SAMPLERS,
    "ROI_SAMPLER": BOX_SAMPLERS,
    "ROI_POOLER": ROI_POOLERS,
    "ROI_STAGE": ROI_STAGES,
}
ALL_PARTS = PARTS | {"ROI_BRANCHES": ROI_BRANCHES}  # with the key that lists several
MODELS = Registry(
    "model",
    built_in=(
        "classification.classifier",
        "detection.models.one_stage.retinanet",
        "detection.models.one_stage.fcos",
        "detection.models.rcnn.rcnn",
        "detection.models.transformers.hf_detector",
        "classification.small_cnns",
        "multi_label.model",
    ),
    supplied=(
        "num_classes",
        "classes",
        "num_keypoints",
        "detections_per_image",
        "backbone",
        *map(maker_name, ALL_PARTS),
    ),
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
    built_in=("modeling.backbones.resnet", "modeling.backbones.timm_backbone"),
    options={"loads_weights": None, "pixel_statistics": None},
)
DATASETS = Registry(
    "dataset",
    built_in=(
        "classification.dataset",
        "classification.coco_first_label",
        "detection.data.dataset",
        "classification.cifar10",
        "classification.mnist",
        "multi_label.dataset",
        "data.datasets.shapes",
        "data.datasets.unlabelled",
        "data.datasets.build",
    ),
    supplied=("root", "training_classes"),
    options={"folder": "", "replaces_root": "", "recognises": None, "alternative_to": "", "validation_split": "val"},
)
READERS = Registry(
    "reader",
    built_in=tuple(
        f"annotations.readers.{name}"
        for name in (
            *(
                "coco.reader",
                "voc",
                "yolo",
                "class_folders",
                "table",
                "labelme",
                "cvat",
                "label_studio",
                "via",
                "createml",
            ),
            *("box_table", "dota", "metadata_jsonl", "parquet", "webdataset"),
        )
    ),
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
    built_in=(
        "data.transforms.geometric",
        "data.transforms.photo",
        "data.transforms.views",
        "detection.data.transforms",
    ),
    supplied=("mirrored_labels",),
    from_keys={
        "input_size": "INPUT.SIZE",
        "short_sides": "INPUT.MIN_SIZE_TRAIN",
        "longest_side": "INPUT.MAX_SIZE_TRAIN",
    },
    options={
        "output_size": "",
        "deterministic": False,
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
    built_in=("data.transforms.batched",),
    from_keys={"input_size": "INPUT.SIZE"},
    options={"mirrors": False},
    called_with=("images", "draws"),
)
OPTIMIZERS = Registry(
    "optimizer",
    built_in=("solver.optimizers", "solver.lamb", "solver.novograd", "solver.muon", "solver.apex"),
    supplied=("params", "lr", "weight_decay"),
    options={"closure": False},
)
LR_SCHEDULERS = Registry(
    "schedule",
    built_in=("solver.lr_schedules",),
    supplied=("optimizer", "max_iters"),
    called_with=("step", "length"),
)
STEPS = Registry(
    "step function",
    built_in=("engine.train_step", "engine.mixup"),
    supplied=("num_classes", "classes", "device"),
    from_keys={"pixel_mean": "MODEL.PIXEL_MEAN", "pixel_std": "MODEL.PIXEL_STD"},
    called_with=("model", "batch"),
)
HOOKS = Registry(
    "hook",
    built_in=tuple(
        f"hooks.{name}"
        for name in (
            *("checkpoint", "console", "evaluation", "finite_guard", "jsonl", "tensorboard", "throughput", "timing"),
            *("early_stopping", "ema", "freeze", "native_call", "profiler", "validation_loss"),
            *("mlflow", "wandb"),
        )
    ),
    supplied=("output_dir", "classes"),
    options={"affects_training": True, "needs_test_set": False},
)
# The keys that list hooks. A plugin never replaces a default hook just by having its name.
HOOK_LISTS = {"DEFAULT_HOOKS": HOOKS.prefer_built_in(), "HOOKS": HOOKS}
EVALUATORS = Registry(
    "evaluator",
    built_in=("classification.accuracy", "detection.evaluation.coco_evaluator", "multi_label.evaluator"),
    supplied=("num_classes", "classes"),
)
WEIGHT_CONVERTERS = Registry(
    "weight converter", built_in=("detection.weights.converters",), called_with=("weights", "file_name", "content")
)
FILE_SCORERS = Registry(
    "file scorer", built_in=("detection.evaluation.results_file",), called_with=("annotations", "results")
)

REGISTRIES = {
    "TASKS": TASKS,
    "MODELS": MODELS,
    "BACKBONES": BACKBONES,
    "NECKS": NECKS,
    "HEADS": HEADS,
    "ANCHOR_GENERATORS": ANCHOR_GENERATORS,
    "MATCHERS": MATCHERS,
    "BOX_SAMPLERS": BOX_SAMPLERS,
    "BOX_CODERS": BOX_CODERS,
    "BOX_LOSSES": BOX_LOSSES,
    "ROI_POOLERS": ROI_POOLERS,
    "ROI_STAGES": ROI_STAGES,
    "ROI_BRANCHES": ROI_BRANCHES,
    "CLASS_LOSSES": CLASS_LOSSES,
    "SUPPRESSORS": SUPPRESSORS,
    "DATASETS": DATASETS,
    "READERS": READERS,
    "TRANSFORMS": TRANSFORMS,
    "BATCH_TRANSFORMS": BATCH_TRANSFORMS,
    "OPTIMIZERS": OPTIMIZERS,
    "LR_SCHEDULERS": LR_SCHEDULERS,
    "STEPS": STEPS,
    "HOOKS": HOOKS,
    "EVALUATORS": EVALUATORS,
    "WEIGHT_CONVERTERS": WEIGHT_CONVERTERS,
    "FILE_SCORERS": FILE_SCORERS,
}
