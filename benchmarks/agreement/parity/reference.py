"""Runs Detectron2, with its own configs, loader, checkpointer and solver, and saves what it gives."""

# mypy: disable-error-code="import-not-found"

import argparse
import json
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetMapper, build_detection_train_loader, get_detection_dataset_dicts
from detectron2.engine import SimpleTrainer, hooks
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import build_model
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.structures import Boxes, Instances, Keypoints, PolygonMasks
from detectron2.utils.events import EventStorage
from detectron2.utils.file_io import PathManager
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import boxes as box_ops
from torchvision.ops import nms

from benchmarks.agreement.parity import cases
from benchmarks.agreement.parity.cases import Case, Sample


def config_of(family: str, case: Case | None = None) -> Any:
    cfg = model_zoo.get_config(cases.FAMILIES[family])
    cfg.MODEL.DEVICE = "cpu"
    if case:
        cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = (case.short_side,), case.longest_side
        cfg.MODEL.RPN.BATCH_SIZE_PER_IMAGE = cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = case.sample_size
    if case and case.proposals:
        cfg.MODEL.RPN.POST_NMS_TOPK_TRAIN = cfg.MODEL.RPN.POST_NMS_TOPK_TEST = case.proposals
    if case and case.detections:
        cfg.TEST.DETECTIONS_PER_IMAGE = case.detections
    if case and case.detections and cfg.MODEL.KEYPOINT_ON:  # its seeded weights find no person in noise
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.0
    return cfg


def training_records(cfg: Any) -> list[dict[str, Any]]:
    least = cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE if cfg.MODEL.KEYPOINT_ON else 0
    return get_detection_dataset_dicts(cfg.DATASETS.TRAIN, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS, least)


def coco_batches(family: str, case: Case) -> list[list[Sample]]:
    """Returns the first pairs of training images, as Detectron2's mapper gives them with no flip."""
    cfg = config_of(family, case)
    cfg.INPUT.RANDOM_FLIP = "none"
    samples = [_as_sample(DatasetMapper(cfg)(record)) for record in training_records(cfg)[: 2 * case.batches]]
    return [samples[first : first + 2] for first in range(0, len(samples), 2)]


def _as_sample(mapped: dict[str, Any]) -> Sample:
    objects = mapped["instances"]
    sample = {"image": mapped["image"].flip(0), "original": (mapped["height"], mapped["width"])}
    sample |= {"file": Path(mapped["file_name"]).name, "boxes": objects.gt_boxes.tensor, "labels": objects.gt_classes}
    if objects.has("gt_masks"):
        numbered = [
            torch.tensor([[*point, number] for number, part in enumerate(own, 1) for point in part.reshape(-1, 2)])
            for own in objects.gt_masks.polygons
        ]
        sample["polygons"] = pad_sequence(numbered, batch_first=True).float()
    if objects.has("gt_keypoints"):
        sample["keypoints"] = objects.gt_keypoints.tensor
    return sample


def _as_input(sample: Sample) -> dict[str, Any]:
    objects = Instances(sample["image"].shape[1:], gt_boxes=Boxes(sample["boxes"]), gt_classes=sample["labels"])
    if "polygons" in sample:
        objects.gt_masks = PolygonMasks([list(map(np.array, cases.polygons_of(own))) for own in sample["polygons"]])
    if "keypoints" in sample:
        objects.gt_keypoints = Keypoints(sample["keypoints"])
    height, width = sample["original"]
    return {"image": sample["image"].flip(0), "instances": objects, "height": height, "width": width}


def run(family: str, case: Case, batches: list[list[Sample]], weight_file: Path) -> dict[str, Any]:
    """Returns each step's losses and, from before the first update, the gradients and the detections."""
    cfg = config_of(family, case)
    model = build_model(cfg)
    DetectionCheckpointer(model).load(str(weight_file))
    if case.float64:  # Detectron2 keeps boxes in float32, and NMS takes one type
        model.double()
        box_ops.nms = lambda boxes, scores, threshold: nms(boxes, scores.float(), threshold)
    found: dict[str, Any] = {"batches": batches, "losses": []}
    if case.detects:
        with torch.no_grad():
            outputs = [model.eval()([_as_input(sample)])[0]["instances"] for sample in batches[0]]
        found["detections"] = [instances_to_coco_json(each, 0) for each in outputs]
    optimizer = build_optimizer(cfg, model.train())
    scheduler = build_lr_scheduler(cfg, optimizer)
    with EventStorage():
        for batch in batches:
            optimizer.zero_grad()
            losses = model(list(map(_as_input, batch)))
            torch.stack(list(losses.values())).sum().backward()
            found["losses"].append({name: loss.item() for name, loss in losses.items()})
            optimizer.step()
            scheduler.step()
    if case.batches == 1:
        found["gradients"] = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return found


def describe(family: str, folder: Path) -> dict[str, Any]:
    """Writes the weight files, and returns the settings and all else that takes no forward pass."""
    cfg = config_of(family)
    torch.manual_seed(1)
    model = build_model(cfg)
    initial = {name: values.clone() for name, values in model.state_dict().items()}
    shapes = {name: list(values.shape) for name, values in initial.items()}
    weights = cases.seeded_weights(shapes)
    cases.write_zoo_file(weights, folder / "zoo.pkl")
    cases.write_imagenet_file(weights, folder / "R-50.pkl")

    optimizer = build_optimizer(cfg, model)
    scheduler, rates = build_lr_scheduler(cfg, optimizer), []
    for scheduler.last_epoch in cases.SCHEDULE_STEPS:
        rates.append(scheduler.get_lr()[0])
    checkpointer = DetectionCheckpointer(model, str(folder), optimizer=optimizer, scheduler=scheduler)
    checkpointer.load(str(folder / "R-50.pkl"))
    checkpointer.save("own", iteration=0)  # where a run starts: its heads are as they were initialised
    return {
        "version": {"detectron2": detectron2.__version__, "torch": torch.__version__},
        "settings": json.loads(json.dumps(cfg)),
        "learning_rates": rates,
        "shapes": shapes,
        "initial": initial,
        "files": [Path(record["file_name"]).name for record in training_records(cfg)],
    }


def save_start(family: str, weights: str) -> None:
    """Saves start.pth beside an ImageNet file: the whole model as a run would start from it."""
    torch.manual_seed(0)
    checkpointer = DetectionCheckpointer(build_model(config_of(family)), str(Path(weights).parent))
    checkpointer.load(weights)
    checkpointer.save("start")


def train(family: str, weights: str, short_side: int, steps: int, workers: int) -> None:
    """Trains as Detectron2's default trainer does, and prints a line after each step for the benchmark to time."""
    cfg = config_of(family)
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = (short_side,), Case(short_side, 1).longest_side
    cfg.SOLVER.IMS_PER_BATCH, cfg.DATALOADER.NUM_WORKERS = 2, workers
    model = build_model(cfg)
    DetectionCheckpointer(model).load(weights)
    optimizer = build_optimizer(cfg, model)
    trainer = SimpleTrainer(model, build_detection_train_loader(cfg), optimizer)
    line = hooks.CallbackHook(after_step=lambda own: print(f"step {own.iter + 1}/{steps}", flush=True))
    trainer.register_hooks([hooks.LRScheduler(optimizer, build_lr_scheduler(cfg, optimizer)), line])
    trainer.train(0, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("compare", "start", "train"))
    parser.add_argument("family", choices=cases.FAMILIES)
    parser.add_argument("arguments", nargs="*")
    args = parser.parse_args()
    PathManager.set_logging(False)  # iopath's telemetry
    if args.action == "start":
        save_start(args.family, args.arguments[0])
        return
    if args.action == "train":
        train(args.family, args.arguments[0], *map(int, args.arguments[1:]))
        return
    folder = Path(args.arguments[0])
    found = describe(args.family, folder)
    for name, fields in json.loads(args.arguments[1]).items():
        case = Case(*fields)
        batches = [cases.generated_batch(args.family)] if name == "generated" else coco_batches(args.family, case)
        found[name] = run(args.family, case, batches, folder / case.weight_file)
    torch.save(found, folder / "reference.pth")


if __name__ == "__main__":
    main()
