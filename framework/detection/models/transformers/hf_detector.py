"""The model `hf_detector`: DETR, D-FINE and RF-DETR from Hugging Face transformers."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from framework import MODELS, ImageBatch, Supplied, UserError, comm, logger, pair_names, some_of

from ..parts.detection_filter import DetectionFilter
from ..parts.ground_truth import Objects
from ..parts.suppressors import Nms
from .checkpoint import (
    Checkpoint,
    import_transformers,
    plain_config,
    trained_classes,
)
from .class_regression import Example, fit_rows, make_example
from .d_fine import DFine
from .detr import Detr
from .family import Counts, Family
from .losses import loss_in_fp32, share_over_processes
from .rf_detr import RfDetr

_FAMILIES: dict[str, type[Family]] = {"detr": Detr, "d_fine": DFine, "rf_detr": RfDetr}
_DEFAULT = "facebook/detr-resnet-50"
_NMS_THRESHOLD = 0.7
_NEARLY_ALL = 0.8  # of the queries. A model that finds that many objects has probably missed some


def _pixel_statistics(args: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    return Checkpoint(args.get("pretrained", _DEFAULT)).read_pixel_statistics()


def _recognise(source: str) -> tuple[dict[str, Any], list[str]] | None:
    """Returns the config and the classes with which a checkpoint of transformers predicts, if `source` is one."""
    if not (re.fullmatch(r"hf://[^/]+/[^/]+/?", source) or Path(os.path.expanduser(source), "config.json").is_file()):
        return None
    checkpoint = Checkpoint(source)
    config = checkpoint.read_config()
    family, size = _family_of(config, source), checkpoint.read_processor().size
    if size.height and size.width:
        inputs = {"SIZE": [size.height, size.width], "TEST_TRANSFORMS": [family.resize]}
    elif size.shortest_edge:
        sides = {"MIN_SIZE_TEST": size.shortest_edge, "MAX_SIZE_TEST": size.longest_edge or 100 * size.shortest_edge}
        inputs = {**sides, "TEST_TRANSFORMS": ["resize_short_side"]}
    else:
        raise UserError(f"{source}: its processor's `size` has neither `height` and `width` nor `shortest_edge`.")
    settings = {"MODEL": {"ARGS": {"pretrained": source}}, "INPUT": inputs, "TEST": {"IMS_PER_BATCH": 2}}
    return settings, list(dict.fromkeys(filter(None, trained_classes(config))))


def _family_of(config: Mapping[str, Any], source: str) -> type[Family]:
    if config["model_type"] not in _FAMILIES:
        raise UserError(
            f"{source} is a {config['model_type']!r} model. Of transformers' detectors, 'hf_detector' has "
            f"{', '.join(_FAMILIES)}. docs/extending/models.md shows how to add another."
        )
    if others := [name for name in config.get("architectures") or () if not name.endswith("ForObjectDetection")]:
        raise UserError(f"{source} is a {others[0]}. Give a checkpoint for object detection.")
    return _FAMILIES[config["model_type"]]


@MODELS.register(
    "hf_detector", task="detection", channels_last=True, pixel_statistics=_pixel_statistics, recognises=_recognise
)
class HfDetector(nn.Module):
    """A trained DETR, D-FINE or RF-DETR of transformers, from the Hub or a folder, with a head for the data's classes.

    Args:
        pretrained: a repository on the Hub, as `owner/repo[@revision]`, or a folder that `save_pretrained` wrote.
        fit_images: the most training images on which new classes are fitted before step 0. With 0 they are not.
        score_threshold: the score above which a detection is returned.
        architecture: what `describe_architecture` gave, if weights that a run saved are about to be loaded.
        make_nms: the constructor of MODEL.NMS. These models need none, so it runs only where that key is changed.
    """

    boxes_only = True
    starting_args = ("pretrained",)

    def __init__(
        self,
        classes: Sequence[str],
        pretrained: str = _DEFAULT,
        fit_images: int = 200,
        score_threshold: float = 0.0,
        detections_per_image: int = 100,
        architecture: Annotated[Mapping[str, Any] | None, Supplied()] = None,
        make_nms: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        if fit_images < 0:
            raise UserError(f"MODEL.ARGS.fit_images is a number of images, or 0 for no fitting, not {fit_images}.")
        self.fit_images, self._has_warned = fit_images, False
        self.filter = DetectionFilter(score_threshold, _NMS_THRESHOLD, detections_per_image, make_nms)
        nms = self.filter.nms
        self._suppresses = type(nms) is not Nms or nms.across_classes or nms.iou_threshold != _NMS_THRESHOLD
        self.pretrained_classes: list[str] = []
        if architecture:
            self._build(architecture, len(classes), "The weight file")
            return
        checkpoint = Checkpoint(pretrained)
        config = checkpoint.read_config()
        _family_of(config, pretrained)
        known = self.pretrained_classes = trained_classes(config)
        rows = pair_names(classes, known)
        kept = sum(row is not None for row in rows)
        self._build({"transformers": config, "background_rows": len(known) - kept + 1}, len(classes), pretrained)
        self.network.load_state_dict(self._family.adapt_state(checkpoint.read_state(), rows))
        taken = {name: known[row] for name, row in zip(classes, rows, strict=True) if row is not None}
        renamed = [f"{name!r} as {theirs!r}" for name, theirs in taken.items() if theirs != name]
        new = [repr(name) for name, row in zip(classes, rows, strict=True) if row is None]
        logger.info(
            f"{pretrained} knows {kept} of the {len(classes)} classes."
            + (f" It takes {some_of(renamed)}." if renamed else "")
            + (f" These are new: {some_of(new)}." if new else "")
        )

    def _build(self, architecture: Mapping[str, Any], num_classes: int, source: str) -> None:
        """Builds the network with random weights. A new run and a resumed one thus get the very same modules."""
        transformers, self._architecture = import_transformers(), dict(architecture)
        family = _family_of(architecture["transformers"], source)
        labels = {"id2label": {row: str(row) for row in range(num_classes)}, "label2id": None, "dtype": "float32"}
        settings = plain_config({**architecture["transformers"], **labels, **family.config_changes})
        config = transformers.AutoConfig.for_model(**settings)
        self.network = transformers.AutoModelForObjectDetection.from_config(config, trust_remote_code=False)
        self._family = family(self.network, architecture["background_rows"])
        self.traces_one_size = family.traces_one_size
        self.network.loss_function = functools.partial(loss_in_fp32, self.network.loss_function, self._family)
        for name, weight in self.network.named_parameters():
            weight.requires_grad = not any(fnmatchcase(name, pattern) for pattern in self._family.frozen)

    def describe_architecture(self) -> dict[str, Any]:
        """Returns what a weight file needs to build this model with no network."""
        return self._architecture

    def labels_of_rows(self, rows: int, num_classes: int) -> list[int]:
        return [*range(num_classes), *[-1] * (rows - num_classes)]

    def forward(self, images: ImageBatch, targets: list[Objects] | None = None) -> Objects | list[Objects]:
        inputs, scales = self._prepare(images)
        if not self.training or targets is None:
            return self._detect(self.network(*inputs), scales)
        if (most := max(len(target["boxes"]) for target in targets)) > self.network.config.num_queries:
            self._warn_of_queries(f"A training image has {most} objects", "Train")
        labels = [_to_labels(target, scale) for target, scale in zip(targets, scales, strict=True)]
        if comm.is_dummy_batch():  # whose boxes RF-DETR would add to every process's count
            labels = [{key: values[:0] for key, values in each.items()} for each in labels]
        losses = self._family.weigh_losses(self.network(*inputs, labels=labels))
        counts = Counts(len(labels), sum(len(each["boxes"]) for each in labels))
        return share_over_processes(losses, self._family, counts)

    def fit_head(self, batches: Iterable[tuple[ImageBatch, list[Objects]]], labels: Sequence[int]) -> None:
        """Fits the rows of `labels` in every class layer, to batches of one image."""
        for stage in self._family.stages(labels):
            examples: dict[nn.Linear, list[Example]] = defaultdict(list)
            for images, (target,) in batches:
                inputs, (scale,) = self._prepare(images)
                objects = _to_labels(target, scale)
                for layer, queries in stage(functools.partial(self.network, *inputs)).items():
                    examples[layer].append(make_example(queries, objects["boxes"], objects["class_labels"]))
            for layer, of_layer in examples.items():
                fit_rows(layer, of_layer, labels, self._family.is_softmax)

    def _prepare(self, images: ImageBatch) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the network's inputs and, for each image, the (4,) size in pixels that its boxes are fractions of."""
        height, width = (max(sides) for sides in zip(*images.sizes, strict=True))
        pixels, sizes = images.tensors[..., :height, :width], images.sizes
        if not self._family.has_pixel_mask:
            canvas = self._family.canvas(int(height), int(width))
            pixels = functional.pad(pixels, (0, canvas[1] - int(width), 0, canvas[0] - int(height)))
            sizes = [canvas] * len(sizes)
        mask, one = torch.zeros_like(pixels[:, 0], dtype=torch.int64), pixels.new_ones((), dtype=torch.float32)
        for row, (height, width) in enumerate(sizes):
            mask[row, :height, :width] = 1
        return [pixels, mask], [torch.stack([one * side for side in size[::-1] * 2]) for size in sizes]

    def _detect(self, outputs: Any, scales: list[Tensor]) -> list[Objects]:
        """Decodes as transformers' processors do: each query's best class, or the best pairs of query and class."""
        logits, boxes = outputs.logits.float(), box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")
        queries, classes = self.network.config.num_queries, self.network.config.num_labels
        if self._family.is_softmax:
            scores, labels = logits.softmax(-1)[..., :-1].max(-1)
            scores, best = scores.topk(min(self._count_wanted(scores), queries))
            labels = labels.gather(1, best)
        else:
            scores = logits.sigmoid().flatten(1)
            scores, pairs = scores.topk(min(self._count_wanted(scores), queries * classes))
            best, labels = pairs // classes, pairs % classes
        found = []
        for row, scale in enumerate(scales):
            own = (boxes[row] * scale)[best[row]], scores[row], labels[row]
            kept = ~(scores[row] <= self.filter.score_thresh)  # NaN stays, so that evaluation reports it
            own_boxes, own_scores, own_labels = (each[kept] for each in own)
            if self._suppresses:
                found.append(self.filter(own_boxes, own_scores, own_labels))
            else:
                count = self.filter.raise_limit(self.filter.limit, own_scores)
                found.append({"boxes": own_boxes[:count], "labels": own_labels[:count], "scores": own_scores[:count]})
            if (lowest := self.filter.unlimited_from) and (
                used := len(best[row][scores[row] >= lowest].unique())
            ) >= _NEARLY_ALL * queries:
                self._warn_of_queries(f"An image has {used} objects or more", "Predict with --tile, or train")
        return found

    def _count_wanted(self, scores: Tensor) -> int:
        """Returns the most detections that an image may keep, from a batch's (N, D) scores."""
        if self.filter.unlimited_from is None:
            return self.filter.limit
        return max(self.filter.raise_limit(self.filter.limit, own) for own in scores)

    def _warn_of_queries(self, finding: str, advice: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{finding}, and this model cannot find over {self.network.config.num_queries} in one, since it has "
                f"that many queries. TEST.DETECTIONS_PER_IMAGE does not change that. {advice} a model with no such "
                "limit, such as the recipe fcos_r18_small."
            )


def _to_labels(target: Objects, scale: Tensor) -> Objects:
    return {"class_labels": target["labels"], "boxes": box_convert(target["boxes"] / scale, "xyxy", "cxcywh")}
