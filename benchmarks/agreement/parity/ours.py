"""Runs the detectron2/ recipes on Detectron2's batches, and measures how far the results are from its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.agreement.parity import cases
from benchmarks.agreement.parity.cases import Case, Sample
from framework import ImageBatch, InverseTransform, get_cfg, make_lr_scheduler, make_optimizer, rle
from framework.config.node import Config
from framework.data.build import pixel_format
from framework.detection.data.ground_truth import TestTarget
from framework.modeling.build import build_trained_model
from framework.tasks.build import build_task
from framework.tasks.collate import pad_images
from framework.tasks.vocabulary import Vocabulary
from framework.weights.weight_file import read_weights

_OUR_LOSSES = {
    "loss_classifier": "loss_cls",
    "loss_objectness": "loss_rpn_cls",
    "loss_rpn_box_reg": "loss_rpn_loc",
    "classification": "loss_cls",
    "bbox_regression": "loss_box_reg",
}


def config_of(family: str, case: Case | None = None, *overrides: object) -> Config:
    cfg = get_cfg()
    cfg.merge_from_file(f"detectron2/{family}_r50_fpn_1x")
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", *overrides])
    if case:
        cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = [case.short_side], case.longest_side
        cfg.TEST.DETECTIONS_PER_IMAGE = case.detections
    if case and case.detections and "keypoint" in family:
        cfg.MODEL.ARGS.score_threshold = 0.0
    if case and "rcnn" in family:
        cfg.MODEL.RPN_SAMPLER.ARGS.count = cfg.MODEL.ARGS.regions_per_image = case.sample_size
    if case and case.proposals and "rcnn" in family:
        cfg.MODEL.ARGS.proposals = [case.proposals] * 2
    return cfg


def vocabulary_of(family: str) -> Vocabulary:
    classes, keypoints = (1, 17) if "keypoint" in family else (80, 0)
    return Vocabulary(list(map(str, range(classes))), list(map(str, range(keypoints))))


def run(
    family: str, case: Case, batches: Sequence[Sequence[Sample]], folder: Path, *overrides: object
) -> dict[str, Any]:
    """Returns what `reference.run` does, with the losses under Detectron2's names."""
    cfg, weights = config_of(family, case, *overrides), read_weights(str(folder / case.weight_file))
    model, found = build_trained_model(cfg, vocabulary_of(family), weights).to(case.dtype), {}
    # The anchors take the images' type, and stay in float32 as Detectron2's do. In another, other overlaps would tie.
    feature_maps: Any = model.backbone.feature_maps  # type: ignore[union-attr]
    vars(model.backbone)["feature_maps"] = lambda images: feature_maps(images.to(case.dtype))
    if case.detects:
        found["detections"] = [_detect(cfg, model.eval(), weights.vocabulary, sample) for sample in batches[0]]
    optimizer, steps = make_optimizer(cfg, model.train()), []
    scheduler = make_lr_scheduler(cfg, optimizer, 1)
    for batch in batches:
        optimizer.zero_grad()
        losses = model(_images(cfg, batch), list(map(_target, batch)))
        torch.stack(list(losses.values())).sum().backward()
        steps.append({_their_name(name): loss.item() for name, loss in losses.items()})
        optimizer.step()
        scheduler.step()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {**found, "losses": steps, "gradients": gradients}


def _their_name(loss: str) -> str:
    name, *stage = loss.partition("_stage")
    return _OUR_LOSSES.get(name, name) + "".join(stage)


def _images(cfg: Config, batch: Sequence[Sample]) -> ImageBatch:
    images = [sample["image"] for sample in batch]
    padded = ImageBatch(pad_images(images, cfg.INPUT.PAD_MULTIPLE), [tuple(each.shape[1:]) for each in images])
    return pixel_format(cfg, "the batch").apply(padded)


def _target(sample: Sample) -> dict[str, Tensor]:
    target = {key: sample[key] for key in sample.keys() & {"boxes", "labels", "polygons", "keypoints"}}
    if "polygons" in target:
        size = tuple(sample["image"].shape[1:])
        bitmaps = [rle.decode(rle.from_polygons(cases.polygons_of(own), size)) for own in target["polygons"]]
        target["masks"] = torch.from_numpy(np.stack(bitmaps))
    return target


@torch.no_grad()
def _detect(cfg: Config, model: nn.Module, vocabulary: Vocabulary, sample: Sample) -> dict[str, Any]:
    task, images, (height, width) = build_task(cfg, vocabulary), _images(cfg, [sample]), sample["original"]
    scale = sample["image"].shape[2] / width, sample["image"].shape[1] / height
    target = TestTarget(InverseTransform((height, width), scale, (0, 0)), {})
    return task.postprocess(task.forward(model, images), images, [target])[0][0]


def loss_differences(ours: Sequence[Mapping[str, float]], theirs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the largest difference of any loss at any step, and the largest as a share of that loss."""
    pairs = [(own[name], other[name]) for own, other in zip(ours, theirs, strict=True) for name in {*own, *other}]
    differences = torch.tensor([[abs(own - other), abs(own - other) / max(other, 1e-12)] for own, other in pairs])
    return dict(zip(("absolute", "relative"), differences.amax(0).tolist(), strict=True))


def detection_differences(ours: Sequence[dict[str, Any]], theirs: Sequence[list[dict[str, Any]]]) -> dict[str, float]:
    """Pairs each of Detectron2's records, in COCO's format, with our nearest detection of its class.

    It returns the largest differences in the original image's pixels, and of masks as a share of their box.
    """
    worst = {"count": 0.0, "unpaired": 0.0, "box_px": 0.0, "score": 0.0}

    def note(name: str, value: Any) -> None:
        worst[name] = max(worst.get(name, 0.0), float(value))

    for found, records in zip(ours, theirs, strict=True):
        paired = set()
        for record in records:
            x, y, width, height = record["bbox"]
            apart = (found["boxes"] - torch.tensor([x, y, x + width, y + height])).abs().amax(1)
            gaps = (found["scores"] - record["score"]).abs()
            row = int((apart + gaps + 1e6 * (found["labels"] != record["category_id"])).argmin())
            if found["labels"][row] == record["category_id"]:
                paired.add(row)
            note("box_px", apart[row])
            note("score", gaps[row])
            if "segmentation" in record:
                differing = rle.decode(found["masks"][row]) != rle.decode(record["segmentation"])
                note("mask_share", differing.sum() / max(width * height, 1))
            if "keypoints" in record:
                points = torch.tensor(record["keypoints"]).view(-1, 3)
                note("keypoint_px", (found["keypoints"][row] - points)[:, :2].abs().max())
        worst["count"] += len(records)
        worst["unpaired"] += len(records) + len(found["boxes"]) - 2 * len(paired)
    return worst


def gradient_differences(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, float]:
    """Returns the norm of the difference as a share of the gradient's norm: for all tensors, and for the worst one."""
    pairs = [[(ours[name] - theirs[name]).norm(), theirs[name].norm()] for name in {*ours, *theirs}]
    differences, norms = torch.tensor(pairs).T
    # A softmax ignores a shift, so the gradient of the heat maps' bias is rounding alone.
    worst = (differences / norms.clamp(min=1e-5 * norms.norm())).max()
    return {"whole": float(differences.norm() / norms.norm()), "worst_tensor": float(worst)}


def gradient_digests(gradients: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """Returns, for each part of the model, its gradient's norm and its product with a fixed pattern."""
    parts: dict[str, list[Tensor]] = {}
    for name in sorted(gradients):
        part = ".".join(name.split(".")[: 2 if name.startswith("backbone") else -1])
        parts.setdefault(part, []).append(gradients[name].flatten())
    joined = {part: torch.cat(values) for part, values in parts.items()}
    pattern = torch.rand(max(map(len, joined.values())), generator=torch.Generator().manual_seed(0)) - 0.5
    return {
        part: [float(values.double().norm()), float(values.double() @ pattern[: len(values)].double())]
        for part, values in joined.items()
    }


def weight_statistics(state: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """Returns each tensor's count, mean, deviation and kurtosis. Zeros are left out, as of an added background row."""
    statistics = {}
    for name, values in state.items():
        if not name.endswith(("num_batches_tracked", "loss_normaliser")):
            kept = values[values != 0] if values.any() else values.flatten()
            mean, deviation = kept.mean(), kept.std(correction=0)
            kurtosis = ((kept - mean) / deviation).square().square().mean() if deviation > 1e-6 else 0
            statistics[name] = [len(kept), float(mean), float(deviation), float(kurtosis)]
    return statistics


def unlike_initial_weights(ours: Mapping[str, Sequence[float]], theirs: Mapping[str, Sequence[float]]) -> list[str]:
    """Returns the tensors whose statistics differ by more than chance would make them: five standard errors."""

    def is_alike(name: str) -> bool:
        count, _, deviation, _ = theirs[name]
        errors = (2**0.5 * deviation, deviation, 48**0.5)  # of a difference in each statistic, times the count's root
        pairs = zip(ours[name][1:], theirs[name][1:], errors, strict=True)
        return all(abs(own - other) <= 5 * error / count**0.5 + 2e-5 for own, other, error in pairs)

    return sorted(name for name in {*ours, *theirs} if not (name in ours and name in theirs and is_alike(name)))
