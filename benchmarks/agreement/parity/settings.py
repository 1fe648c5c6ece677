"""Reads a detectron2/ recipe back as Detectron2's config, from the model and the optimizer that it builds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

from framework import make_optimizer
from framework.config.node import Config
from framework.detection.models.rcnn import rpn
from framework.tasks.build import build_task, has_steady_shapes

# Detectron2's keys that cannot bear on a run of these recipes.
_BOOKKEEPING = (
    r"VERSION|OUTPUT_DIR|SEED|VIS_PERIOD|GLOBAL\..*|MODEL\.DEVICE|DATALOADER\.NUM_WORKERS|TEST\.EXPECTED_RESULTS"
)
_OF_OTHER_MODELS = r"MODEL\.(SEM_SEG_HEAD|PANOPTIC_FPN)\..*|MODEL\.ANCHOR_GENERATOR\.ANGLES|DATASETS\.P\w+"
_OF_WHAT_IS_OFF = (
    r"(INPUT\.CROP|TEST\.AUG|TEST\.PRECISE_BN|SOLVER\.CLIP_GRADIENTS)\.(?!ENABLED).*"
    r"|MODEL\.RESNETS\.DEFORM_(MODULATED|NUM_GROUPS)|MODEL\.ROI_BOX_HEAD\.CONV_DIM"
)
# Where Visionrig has no such feature or choice, Detectron2's value has to be the one that it implements.
_FIXED = {
    "MODEL.LOAD_PROPOSALS": False,
    "MODEL.FPN.FUSE_TYPE": "sum",
    "MODEL.ANCHOR_GENERATOR": {"NAME": "DefaultAnchorGenerator", "OFFSET": 0.0},
    "MODEL.PROPOSAL_GENERATOR": {"NAME": "RPN", "MIN_SIZE": 0},
    "MODEL.RPN": {"HEAD_NAME": "StandardRPNHead", "BOUNDARY_THRESH": -1, "IOU_LABELS": [0, -1, 1], "LOSS_WEIGHT": 1.0},
    "MODEL.ROI_HEADS": {"IOU_LABELS": [0, 1], "PROPOSAL_APPEND_GT": True},
    "MODEL.ROI_BOX_HEAD": {"NAME": "FastRCNNConvFCHead", "TRAIN_ON_PRED_BOXES": False},
    "MODEL.ROI_MASK_HEAD": {"NAME": "MaskRCNNConvUpsampleHead", "CLS_AGNOSTIC_MASK": False},
    "MODEL.ROI_KEYPOINT_HEAD": {
        "NAME": "KRCNNConvDeconvUpsampleHead",
        "NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS": True,
        "LOSS_WEIGHT": 1.0,
    },
    "MODEL.RETINANET": {"IOU_LABELS": [0, -1, 1], "FOCAL_LOSS_GAMMA": 2.0, "FOCAL_LOSS_ALPHA": 0.25},
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4,
    "DATALOADER.SAMPLER_TRAIN": "TrainingSampler",
    "SOLVER.WARMUP_METHOD": "linear",
    "TEST": {"AUG.ENABLED": False, "PRECISE_BN.ENABLED": False},
}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def compare_settings(cfg: Config, model: nn.Module, theirs: Mapping[str, Any]) -> tuple[int, list[str]]:
    """Returns how many of Detectron2's flat keys bear on the run, and a line for each that differs here."""
    ours = flatten(_FIXED) | flatten(_of_training(cfg, model)) | flatten(dict(_of_model(cfg, model)), "MODEL.")
    is_rcnn = theirs["MODEL.META_ARCHITECTURE"] == "GeneralizedRCNN"
    used = {
        "RETINANET": not is_rcnn,
        "RPN|PROPOSAL_GENERATOR|ROI_HEADS|ROI_BOX_HEAD": is_rcnn,
        "ROI_BOX_CASCADE_HEAD": theirs["MODEL.ROI_HEADS.NAME"] == "CascadeROIHeads",
        "ROI_MASK_HEAD": theirs["MODEL.MASK_ON"],
        "ROI_KEYPOINT_HEAD": theirs["MODEL.KEYPOINT_ON"],
    }
    unused = [rf"MODEL\.({sections})\..*" for sections, is_used in used.items() if not is_used]
    unused += [] if theirs["MODEL.MASK_ON"] else [r"INPUT\.MASK_FORMAT"]
    skipped = re.compile("|".join([_BOOKKEEPING, _OF_OTHER_MODELS, _OF_WHAT_IS_OFF, *unused]))
    keys = [key for key in theirs if not skipped.fullmatch(key)]
    unlike = [key for key in keys if key not in ours or not _is_same(ours[key], theirs[key])]
    return len(keys), [f"{key} is {theirs[key]!r} there, and {ours.get(key, 'missing')!r} here" for key in unlike]


def _is_same(own: Any, other: Any) -> bool:
    if isinstance(own, list | tuple) and isinstance(other, list):
        return len(own) == len(other) and all(map(_is_same, own, other))
    return bool(np.isclose(own, other, rtol=1e-5, atol=0)) if isinstance(own, float) else own == other


def _of_training(cfg: Config, model: Any) -> dict[str, Any]:
    solver, groups = cfg.SOLVER, make_optimizer(cfg, model).param_groups
    transforms = [each.NAME for each in cfg.INPUT.TRAIN_TRANSFORMS]
    prefix = "keypoints_" if "keypoints" in build_task(cfg).fields else ""
    sizes = ("MIN_SIZE_TRAIN", "MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST")
    same = (
        "MAX_ITER",
        "BASE_LR",
        "WEIGHT_DECAY",
        "WEIGHT_DECAY_NORM",
        "WEIGHT_DECAY_BIAS",
        "WARMUP_FACTOR",
        "WARMUP_ITERS",
    )
    return {
        "INPUT": {
            **{key: cfg.INPUT[key] for key in sizes},
            "MIN_SIZE_TRAIN_SAMPLING": "choice" if transforms[0] == "resize_shortest_edge" else None,
            "RANDOM_FLIP": "horizontal" if transforms[1:] == ["flip"] else None,
            "CROP.ENABLED": "crop" in transforms,
            "FORMAT": cfg.MODEL.BACKBONE.ARGS.input_format,
            "MASK_FORMAT": "polygon" if cfg.MODEL.ROI_STAGE.ARGS.get("mask_targets") == "polygons" else "bitmask",
        },
        "DATASETS": {
            key: [f"{prefix}coco_2017_{each.ARGS.split}" for each in cfg.DATASETS[key]] for key in ("TRAIN", "TEST")
        },
        "DATALOADER": dict(cfg.DATALOADER),
        "SOLVER": {
            **{key: solver[key] for key in (*same, "CHECKPOINT_PERIOD", "IMS_PER_BATCH")},
            "LR_SCHEDULER_NAME": {"multistep": "WarmupMultiStepLR"}.get(solver.LR_SCHEDULER.NAME),
            "STEPS": solver.LR_SCHEDULER.ARGS.milestones,
            "GAMMA": solver.LR_SCHEDULER.ARGS.gamma,
            "MOMENTUM": groups[0]["momentum"],
            "NESTEROV": groups[0]["nesterov"],
            "BIAS_LR_FACTOR": max(group["lr"] for group in groups) / min(group["lr"] for group in groups),
            "REFERENCE_WORLD_SIZE": 0 if solver.SCALE_WITH_WORLD_SIZE == "none" else None,
            "CLIP_GRADIENTS.ENABLED": solver.CLIP_GRADIENTS.ENABLED,
            "AMP.ENABLED": solver.PRECISION != "fp32",
        },
        "TEST": {
            "EVAL_PERIOD": cfg.TEST.EVAL_PERIOD % solver.MAX_ITER,  # 0 is only at the end
            "KEYPOINT_OKS_SIGMAS": cfg.TEST.KEYPOINT_OKS_SIGMAS,
            "DETECTIONS_PER_IMAGE": getattr(model, "roi_heads", model).filter.limit,
        },
        "CUDNN_BENCHMARK": has_steady_shapes(cfg) if cfg.CUDNN_BENCHMARK is None else cfg.CUDNN_BENCHMARK,
    }


def _of_model(cfg: Config, model: Any) -> Iterator[tuple[str, Any]]:
    fields, choice, backbone, is_rcnn = (
        build_task(cfg).fields,
        cfg.MODEL.BACKBONE,
        model.backbone,
        hasattr(model, "rpn"),
    )
    anchors = getattr(model, "rpn", model).anchors
    cells = np.array(anchors._cells)[..., 2:] * 2  # (levels, anchors, width and height)
    sizes, ratios = np.sqrt(cells.prod(2)), cells[0, :, 1] / cells[0, :, 0]
    stages = [f"res{stride.bit_length() - 1}" for stride in model._selection.strides]
    levels = [f"p{stride.bit_length() - 1}" for stride in anchors._strides]
    has_p6_of_c5 = getattr(model.neck.extra_blocks.p6, "in_channels", 0) == backbone.out_channels
    yield from {"MASK_ON": "masks" in fields, "KEYPOINT_ON": "keypoints" in fields, "WEIGHTS": choice.WEIGHTS}.items()
    yield from ((key, cfg.MODEL[key][::-1]) for key in ("PIXEL_MEAN", "PIXEL_STD"))
    yield "META_ARCHITECTURE", "GeneralizedRCNN" if is_rcnn else "RetinaNet"
    yield "BACKBONE.NAME", f"build_{'retinanet_' if has_p6_of_c5 else ''}resnet_fpn_backbone"
    yield "BACKBONE.FREEZE_AT", choice.FREEZE_AT
    yield "FPN", {"IN_FEATURES": stages, "OUT_CHANNELS": model.neck.out_channels, "NORM": _norm(model.neck)}
    yield "ANCHOR_GENERATOR", {"SIZES": sizes[:, ::3].tolist(), "ASPECT_RATIOS": [ratios[:3].tolist()]}
    block = backbone.layer1[0]
    yield (
        "RESNETS",
        {
            "DEPTH": int(choice.NAME.removeprefix("resnet")),
            "OUT_FEATURES": stages,
            "NORM": "FrozenBN" if choice.FROZEN_BN else "BN",
            "NUM_GROUPS": block.conv2.groups,
            "WIDTH_PER_GROUP": block.conv2.out_channels,
            "STRIDE_IN_1X1": backbone.layer2[0].conv1.stride == (2, 2),
            "RES5_DILATION": backbone.layer4[1].conv2.dilation[0],
            "RES2_OUT_CHANNELS": block.conv3.out_channels,
            "STEM_OUT_CHANNELS": backbone.conv1.out_channels,
        },
    )
    yield from _of_rcnn(cfg, model, levels) if is_rcnn else _of_retinanet(model, levels)


def _of_retinanet(model: Any, levels: list[str]) -> Iterator[tuple[str, Any]]:
    tower, loss = model.head.classification_head, _of_box_loss(model.box_loss, model.coder)
    yield (
        "RETINANET",
        loss
        | {
            "SMOOTH_L1_LOSS_BETA": loss["SMOOTH_L1_BETA"],
            "NUM_CLASSES": tower.num_classes,
            "IN_FEATURES": levels,
            "NUM_CONVS": len(tower.conv),
            "NORM": _norm(model.head),
            "IOU_THRESHOLDS": _thresholds(model.matcher),
            "PRIOR_PROB": tower.cls_logits.bias.sigmoid().mean().item(),
            "SCORE_THRESH_TEST": model.filter.score_thresh,
            "TOPK_CANDIDATES_TEST": model.candidates,
            "NMS_THRESH_TEST": model.filter.nms.iou_threshold,
        },
    )


def _of_rcnn(cfg: Config, model: Any, levels: list[str]) -> Iterator[tuple[str, Any]]:
    first, stage = model.rpn, model.roi_heads
    is_cascade = hasattr(stage, "coders")
    box = stage.box[-1] if is_cascade else stage.box
    limits = {"PRE_NMS_TOPK": first.candidates, "POST_NMS_TOPK": first.proposals}
    yield (
        "RPN",
        _of_box_loss(first.box_loss, first.coder)
        | _of_sampler(first.sampler)
        | {
            **{
                f"{key}_{mode}": pair[place]
                for key, pair in limits.items()
                for place, mode in enumerate(("TRAIN", "TEST"))
            },
            "IN_FEATURES": levels,
            "IOU_THRESHOLDS": _thresholds(first.matcher),
            "NMS_THRESH": rpn.NMS_THRESHOLD,
            "CONV_DIMS": [-1] * len(first.head.conv),
        },
    )
    yield (
        "ROI_HEADS",
        _of_sampler(stage.sampler)
        | {
            "NAME": "CascadeROIHeads" if is_cascade else "StandardROIHeads",
            "NUM_CLASSES": box.head.predictor.cls_score.out_features - 1,
            "IN_FEATURES": levels[: len(box.pool.strides)],
            "IOU_THRESHOLDS": _thresholds(stage.matcher),
            "SCORE_THRESH_TEST": stage.filter.score_thresh,
            "NMS_THRESH_TEST": stage.filter.nms.iou_threshold,
        },
    )
    yield (
        "ROI_BOX_HEAD",
        _of_box_loss(stage.box_loss, stage.coder)
        | _of_branch(box)
        | {
            "NUM_FC": len(_widths(box, nn.Linear)),
            "FC_DIM": _widths(box, nn.Linear)[0],
            "CLS_AGNOSTIC_BBOX_REG": box.head.predictor.bbox_pred.out_features == 4,
        },
    )
    if is_cascade:
        ious = [_thresholds(each)[0] for each in (stage.matcher, *stage.later_matchers)]
        yield "ROI_BOX_CASCADE_HEAD", {"BBOX_REG_WEIGHTS": [each.weights for each in stage.coders], "IOUS": ious}
    if stage.mask:
        yield "ROI_MASK_HEAD", _of_branch(stage.mask) | {"CONV_DIM": _widths(stage.mask, nn.Conv2d)[0]}
    if stage.keypoint:
        yield (
            "ROI_KEYPOINT_HEAD",
            _of_branch(stage.keypoint)
            | {
                "CONV_DIMS": _widths(stage.keypoint, nn.Conv2d),
                "NUM_KEYPOINTS": stage.keypoint.head.predictor.out_channels,
                "MIN_KEYPOINTS_PER_IMAGE": cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE,
            },
        )


def _of_branch(branch: Any) -> dict[str, Any]:
    return {
        "POOLER_RESOLUTION": branch.pool.side,
        "POOLER_SAMPLING_RATIO": branch.pool.samples,
        "POOLER_TYPE": "ROIAlignV2" if branch.pool.aligned else "ROIAlign",
        "NUM_CONV": len(_widths(branch, nn.Conv2d)),
        "NORM": _norm(branch),
    }


def _of_box_loss(loss: Any, coder: Any) -> dict[str, Any]:
    name = loss.func.__name__
    return {
        "BBOX_REG_LOSS_TYPE": "smooth_l1" if name == "l1" else name,
        "SMOOTH_L1_BETA": loss.keywords.get("beta", 0.0 if name == "l1" else None),
        "BBOX_REG_LOSS_WEIGHT": loss.keywords.get("weight", 1.0),
        "BBOX_REG_WEIGHTS": coder.weights,
    }


def _of_sampler(sampler: Any) -> dict[str, Any]:
    return {"BATCH_SIZE_PER_IMAGE": sampler.count, "POSITIVE_FRACTION": sampler.foreground_fraction}


def _thresholds(matcher: Any) -> list[float]:
    return sorted({matcher.keywords["background_iou"], matcher.keywords["foreground_iou"]})


def _widths(branch: Any, kind: type[nn.Conv2d | nn.Linear]) -> list[int]:
    return [len(layer.weight) for layer in branch.head.features.modules() if isinstance(layer, kind)]


def _norm(module: nn.Module) -> str:
    return next(
        (type(layer).__name__ for layer in module.modules() if "Norm" in type(layer).__name__ and not layer._modules),
        "",
    )
