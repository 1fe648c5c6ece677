"""torchvision's detectors in a hand-written loop on a Pascal VOC folder, scored by pycocotools.

This is what the small recipes are measured against: the same parts, with nothing of Visionrig's.
"""

import argparse
import contextlib
import io
import itertools
import json
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms import functional

Sample = tuple[Tensor, dict[str, Tensor]]
CHANNELS, SHORT_SIDE, LONG_SIDE = 64, 320, 533


class Voc(Dataset[Sample]):
    def __init__(self, root: Path, split: str, classes: list[str] | None = None, first_label: int = 1) -> None:
        self.root, self.flips, self.first_label = root, split == "train", first_label
        self.stems = (root / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
        self.objects = [self._objects(stem) for stem in self.stems]
        self.classes = classes or sorted({name for objects in self.objects for name, _ in objects})

    def _objects(self, stem: str) -> list[tuple[str, list[float]]]:
        objects = [
            (
                item.findtext("name", ""),
                [float(item.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax")],
            )
            for item in ElementTree.parse(self.root / "Annotations" / f"{stem}.xml").findall("object")
        ]
        return [(name, box) for name, box in objects if box[2] > box[0] and box[3] > box[1]]

    def __len__(self) -> int:
        return len(self.stems)

    def __getitem__(self, index: int) -> Sample:
        image = functional.to_tensor(Image.open(self.root / "JPEGImages" / f"{self.stems[index]}.jpg").convert("RGB"))
        boxes = torch.tensor([box for _, box in self.objects[index]]).reshape(-1, 4)
        labels = torch.tensor([self.classes.index(name) for name, _ in self.objects[index]], dtype=torch.int64)
        if self.flips and torch.rand(1) < 0.5:
            image = image.flip(-1)
            boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
        return image, {"boxes": boxes, "labels": labels + self.first_label}


def build(family: str, outputs: int, neck_norm: Any = None) -> nn.Module:
    resnet = models.resnet18()
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    sizes = {"min_size": SHORT_SIDE, "max_size": LONG_SIDE}
    if family == "fcos":
        layers = {f"layer{n}": str(n) for n in (2, 3, 4)}
        top = LastLevelP6P7(CHANNELS, CHANNELS)
        backbone = BackboneWithFPN(resnet, layers, [128, 256, 512], CHANNELS, top, neck_norm)
        return detection.FCOS(backbone, outputs, head=detection.fcos.FCOSHead(CHANNELS, 1, outputs, 2), **sizes)
    backbone = BackboneWithFPN(resnet, {f"layer{n + 1}": str(n) for n in range(4)}, [64, 128, 256, 512], CHANNELS)
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator((16, 32, 64, 128, 256), (0.5, 1.0, 2.0)),
        rpn_pre_nms_top_n_train=500,
        rpn_pre_nms_top_n_test=500,
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=300,
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(CHANNELS * 49, 256),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(256, outputs),
        box_batch_size_per_image=128,
        **sizes,
    )


def train(model: nn.Module, data: Voc, steps: int) -> None:
    loader = DataLoader(data, 4, shuffle=True, num_workers=1, collate_fn=list, persistent_workers=True)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, total_steps=steps)
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        losses = model([image for image, _ in batch], [target for _, target in batch])
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        schedule.step()


def _records(image_id: int, objects: dict[str, Tensor]) -> list[dict[str, Any]]:
    boxes = ops.box_convert(objects["boxes"], "xyxy", "xywh").tolist()
    scores = objects.get("scores", objects["labels"]).tolist()
    return [
        {"image_id": image_id, "category_id": label, "bbox": box, "area": box[2] * box[3], "score": score, "iscrowd": 0}
        for box, label, score in zip(boxes, objects["labels"].tolist(), scores, strict=True)
    ]


@torch.no_grad()
def score(model: nn.Module, data: Voc) -> dict[str, float]:
    model.eval()
    annotations, found = [], []
    for index in range(len(data)):
        image, target = data[index]
        annotations += _records(index, target)
        found += _records(index, model([image])[0])
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "images": [{"id": index} for index in range(len(data))],
            "categories": [{"id": label + 1} for label in range(len(data.classes))],
            "annotations": [record | {"id": number} for number, record in enumerate(annotations, 1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"bbox/AP": 100 * evaluation.stats[0], "bbox/AP50": 100 * evaluation.stats[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=("fcos", "faster_rcnn"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    data = Voc(args.data, "train")
    model = build(args.family, len(data.classes) + 1)
    started = time.perf_counter()
    train(model, data, args.steps)
    seconds = time.perf_counter() - started
    val, test = (score(model, Voc(args.data, split, data.classes)) for split in ("val", "test"))
    print(json.dumps(val | {f"test/{name}": value for name, value in test.items()} | {"training_seconds": seconds}))


if __name__ == "__main__":
    main()
