"""Detection's registries and config keys. docs/config.md describes the keys. Importing this does not import torch."""

from framework import Key, Part, Registry, declare_keys

# `check_arg` is a function that vets each of a component's ARGS. `part` is the key under MODEL that it is meant for.
_CHECKED = {"check_arg": None}
_FOR_ONE_PART = {"part": "", **_CHECKED}

NECKS = Registry("neck", {".models.parts.fpn": ["fpn"]}, supplied=("in_channels", "levels"), options=_CHECKED)
HEADS = Registry(
    "head",
    {
        ".models.parts.dense_heads": ["rpn", "retinanet_towers", "fcos_towers"],
        ".models.rcnn.roi_heads": ["two_fc", "conv_fc", "conv_mask", "conv_keypoint"],
    },
    supplied=("in_channels", "num_outputs", "num_anchors", "pooled_size", "class_agnostic"),
    options=_FOR_ONE_PART,
)
ANCHOR_GENERATORS = Registry(
    "anchor generator",
    {".models.parts.anchors": ["grid"]},
    supplied=("strides", "sizes", "aspect_ratios"),
    options=_CHECKED,
)
MATCHERS = Registry(
    "matcher",
    {".models.parts.matchers": ["iou", "center"]},
    supplied=("foreground_iou", "background_iou", "keeps_best", "center_radius"),
    options=_CHECKED,
    called_with=("boxes", "objects", "level_sizes"),
    per_call="context",
)
BOX_SAMPLERS = Registry(
    "box sampler",
    {".models.parts.samplers": ["random"]},
    supplied=("count", "foreground_fraction"),
    options=_CHECKED,
    called_with=("matches",),
)
BOX_CODERS = Registry(
    "box coder", {".models.parts.box_coders": ["deltas", "distances"]}, supplied=("weights",), options=_CHECKED
)
BOX_LOSSES = Registry(
    "box loss",
    {".models.parts.box_losses": ["l1", "smooth_l1", "giou"]},
    options=_CHECKED,
    called_with=("predicted", "target"),
)
CLASS_LOSSES = Registry(
    "classification loss",
    {".models.parts.class_losses": ["cross_entropy", "focal"]},
    supplied=("num_classes",),
    options=_FOR_ONE_PART,
    called_with=("logits", "targets"),
    per_call="class_counts",
)
SUPPRESSORS = Registry(
    "kind of NMS",
    {".models.parts.suppressors": ["nms", "soft_nms"]},
    supplied=("iou_threshold", "score_threshold"),
    options=_CHECKED,
    called_with=("boxes", "scores", "labels"),
)
ROI_POOLERS = Registry(
    "RoI pooler",
    {".models.parts.poolers": ["roi_align"]},
    supplied=("strides", "pooled_size"),
    options=_CHECKED,
    called_with=("maps", "boxes", "images"),
)
ROI_STAGES = Registry(
    "RoI stage",
    {".models.rcnn.roi_stage": ["standard"], ".models.rcnn.cascade": ["cascade"]},
    supplied=("parts",),
    options=_CHECKED,
)
ROI_BRANCHES = Registry(
    "RoI branch",
    {".models.rcnn.mask_branch": ["mask"], ".models.rcnn.keypoint_branch": ["keypoint"]},
    supplied=(
        *("in_channels", "num_classes", "object_fields"),
        *("make_mask_head", "mask_pooled_size", "mask_targets", "make_keypoint_head", "keypoint_pooled_size"),
    ),
    options=_CHECKED,
)

declare_keys(
    {
        "MODEL.MASK_ON": Key(bool | None, None),
        "MODEL.KEYPOINT_ON": Key(bool | None, None),
        "MODEL.STATIC_SHAPES": Key(bool | None, None, earlier=False, is_open=True),
        "MODEL.NECK": Part(NECKS, "fpn"),
        "MODEL.ANCHORS": Part(ANCHOR_GENERATORS, "grid"),
        "MODEL.NMS": Part(SUPPRESSORS, "nms"),
        "MODEL.RPN_HEAD": Part(HEADS, "rpn"),
        "MODEL.RPN_MATCHER": Part(MATCHERS, "iou"),
        "MODEL.RPN_SAMPLER": Part(BOX_SAMPLERS, "random"),
        "MODEL.RPN_BOX_CODER": Part(BOX_CODERS, "deltas"),
        "MODEL.RPN_BOX_LOSS": Part(BOX_LOSSES, "smooth_l1"),
        "MODEL.ROI_STAGE": Part(ROI_STAGES, "standard"),
        "MODEL.ROI_POOLER": Part(ROI_POOLERS, "roi_align"),
        "MODEL.ROI_MATCHER": Part(MATCHERS, "iou"),
        "MODEL.ROI_SAMPLER": Part(BOX_SAMPLERS, "random"),
        "MODEL.ROI_BOX_CODER": Part(BOX_CODERS, "deltas"),
        "MODEL.ROI_CLASS_LOSS": Part(CLASS_LOSSES, "cross_entropy"),
        "MODEL.ROI_BOX_LOSS": Part(BOX_LOSSES, "smooth_l1"),
        "MODEL.ROI_BOX_HEAD": Part(HEADS, "two_fc"),
        "MODEL.ROI_MASK_HEAD": Part(HEADS, "conv_mask", for_field="masks"),
        "MODEL.ROI_KEYPOINT_HEAD": Part(HEADS, "conv_keypoint", for_field="keypoints"),
        "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE": Key(int, 0, minimum=0),
        "MODEL.ROI_BRANCHES": Part(ROI_BRANCHES, []),
        "MODEL.RETINANET_HEAD": Part(HEADS, "retinanet_towers"),
        "MODEL.RETINANET_MATCHER": Part(MATCHERS, "iou"),
        "MODEL.RETINANET_BOX_CODER": Part(BOX_CODERS, "deltas"),
        "MODEL.RETINANET_CLASS_LOSS": Part(CLASS_LOSSES, "focal"),
        "MODEL.RETINANET_BOX_LOSS": Part(BOX_LOSSES, "l1"),
        "MODEL.FCOS_HEAD": Part(HEADS, "fcos_towers"),
        "MODEL.FCOS_MATCHER": Part(MATCHERS, "center"),
        "MODEL.FCOS_BOX_CODER": Part(BOX_CODERS, "distances"),
        "MODEL.FCOS_CLASS_LOSS": Part(CLASS_LOSSES, "focal"),
        "MODEL.FCOS_BOX_LOSS": Part(BOX_LOSSES, "giou"),
        "DATASETS.OBJECT_FIELDS": Key(list[str], []),
        "INPUT.FIELD_FLIP_PAIRS": Key(list[list[str]] | None, None),
        "INPUT.KEYPOINT_FLIP_PAIRS": Key(list[list[str]] | None, None),
        "INPUT.KEYPOINT_OFFSET": Key(float, 0.0, as_trained=True),
        "TEST.DETECTIONS_PER_IMAGE": Key(int | None, None, minimum=1),
        "TEST.TILE_SIZE": Key(list[int] | None, None, minimum=32, earlier=[], as_trained=True, is_open=True),
        "TEST.KEYPOINT_OKS_SIGMAS": Key(list[float], [], minimum=1e-6),
    }
)
