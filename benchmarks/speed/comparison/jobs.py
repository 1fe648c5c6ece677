"""Each recipe's model, data and optimizer in plain PyTorch, as people write them. Nothing here is Visionrig's."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models, ops, transforms
from torchvision.models.detection import MaskRCNN, RetinaNet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchmarks.speed.comparison import plain_detector

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Job:
    """`model(images, targets)` gives named losses."""

    model: nn.Module
    batches: DataLoader[Any]
    images: int
    make_optimizer: Callable[..., torch.optim.Optimizer]

    def announce(self) -> None:
        """The line at which the clock starts."""
        print(f"{self.images:,} images of this job", flush=True)


def end_epoch(number: int) -> None:
    print(f"Epoch {number}: done", flush=True)


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.cross_entropy(self.network(images), labels)}


def first_label(annotations: list[dict[str, Any]]) -> int:
    return annotations[0]["category_id"] if annotations else 0


def coco_images(data: Path) -> Any:
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalize])
    annotations = data / "annotations" / "instances_train2017.json"
    return datasets.CocoDetection(data / "train2017", annotations, prepare, first_label)


class CocoInstances(datasets.CocoDetection):
    """COCO's images with their boxes, and with or without masks, mirrored half of the time."""

    def __init__(self, data: Path, with_masks: bool) -> None:
        super().__init__(data / "train2017", data / "annotations" / "instances_train2017.json")
        self.with_masks = with_masks

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        picture, objects = super().__getitem__(index)
        image = transforms.functional.to_tensor(picture)
        boxes = ops.box_convert(torch.tensor([each["bbox"] for each in objects]), "xywh", "xyxy")
        target = {"boxes": boxes, "labels": torch.tensor([each["category_id"] for each in objects])}
        if self.with_masks:
            target["masks"] = torch.stack([torch.from_numpy(self.coco.annToMask(each)) for each in objects])
        if torch.rand(1) < 0.5:
            image = image.flip(-1)
            boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
            if self.with_masks:
                target["masks"] = target["masks"].flip(-1)
        return image, target


def coco_r18(data: Path, workers: int) -> Job:
    images, network = coco_images(data), _resnet("resnet18", data)
    network.fc = nn.Linear(network.fc.in_features, 91)
    optimizer = functools.partial(torch.optim.Adam, lr=1e-5)
    return Job(Classifier(network), _loader(images, 256, workers), len(images), optimizer)


def mnist_cnn(data: Path, workers: int) -> Job:
    """`data` has the plain files in MNIST/raw."""
    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    images = datasets.MNIST(data, transform=prepare)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    optimizer = functools.partial(torch.optim.Adam, lr=1e-3)
    return Job(Classifier(network), _loader(images, 64, workers), len(images), optimizer)


def detector(family: str, data: Path, workers: int) -> Job:
    """With the recipe's own norms and frozen stages, so that it is the same work."""
    images = plain_detector.Voc(data, "train", first_label=int(family != "fcos"))
    norm = functools.partial(nn.GroupNorm, 32) if family == "fcos" else None
    model: Any = plain_detector.build(family, len(images.classes) + (family != "fcos"), norm)
    for name in ("conv1", "bn1", "layer1") if family == "fcos" else ("conv1", "bn1"):
        frozen = model.backbone.body[name].requires_grad_(False).eval()
        frozen.train = lambda mode=True, frozen=frozen: frozen
    optimizer = functools.partial(torch.optim.AdamW, lr=5e-4)
    return Job(model, _loader(images, 4, workers, collate_fn=_as_lists), len(images), optimizer)


def r50_detector(family: str, data: Path, workers: int) -> Job:
    """torchvision's Mask R-CNN or RetinaNet, with the 1x recipe's sizes, frozen stages and frozen norms."""
    images, body = (
        CocoInstances(data, family == "mask_rcnn"),
        _resnet("resnet50", data, norm_layer=ops.FrozenBatchNorm2d),
    )
    for name in ("conv1", "layer1"):
        body.get_submodule(name).requires_grad_(False)
    kind, stages, top = (
        (MaskRCNN, (1, 2, 3, 4), None) if family == "mask_rcnn" else (RetinaNet, (2, 3, 4), LastLevelP6P7(256, 256))
    )
    layers = {f"layer{stage}": str(number) for number, stage in enumerate(stages)}
    backbone = BackboneWithFPN(body, layers, [128 << stage for stage in stages], 256, top)
    model = kind(backbone, len(images.coco.cats) + 1, min_size=tuple(range(640, 801, 32)), max_size=1333)
    # The recipe's rate after ten steps of its warm-up.
    optimizer = functools.partial(torch.optim.SGD, lr=2e-4, momentum=0.9, weight_decay=1e-4)
    return Job(model, _loader(images, 16, workers, collate_fn=_as_lists), len(images), optimizer)


JOBS: dict[str, Callable[[Path, int], Job]] = {
    "coco_r18": coco_r18,
    "mnist_cnn": mnist_cnn,
    "fcos_r18_small": functools.partial(detector, "fcos"),
    "faster_rcnn_r18_small": functools.partial(detector, "faster_rcnn"),
    "mask_rcnn_r50_fpn_1x": functools.partial(r50_detector, "mask_rcnn"),
    "retinanet_r50_fpn_1x": functools.partial(r50_detector, "retinanet"),
}


def from_arguments() -> tuple[Job, argparse.Namespace]:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--output", type=Path)
    parser.add_argument("--batch-size", type=int, help="in place of the recipe's")
    parser.add_argument("--short-side", type=int, help="in place of a detector's own")
    parser.add_argument("--steps", type=int, help="for the plain loop: end after this many")
    parser.add_argument("--trace", type=Path, help="for the plain loop: a file for a trace of its last steps")
    parser.add_argument("--trace-after", type=int, help="the last step before that trace")
    parser.add_argument("--log-interval", type=int, default=50, help="for the plain loop")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--tuned", action="store_true", help="for the plain loop: what PyTorch's tuning guide advises")
    args = parser.parse_args()
    torch.manual_seed(0)
    job = JOBS[args.job](args.data, args.workers)
    if args.batch_size:
        batches = _loader(job.batches.dataset, args.batch_size, args.workers, collate_fn=job.batches.collate_fn)
        job = replace(job, batches=batches)
    if args.short_side:
        transform: Any = job.model.get_submodule("transform")
        transform.min_size = (args.short_side,)
    return job, args


def _resnet(name: str, data: Path, **options: Any) -> Any:
    """With ImageNet's weights, unless `data` has a file of others."""
    network, own = models.get_model(name, **options), data / f"{name}.safetensors"
    network.load_state_dict(load_file(own if own.exists() else hf_hub_download(f"timm/{name}.a1_in1k", _WEIGHTS)))
    return network


def _loader(images: Dataset[Any], size: int, workers: int, **options: Any) -> DataLoader[Any]:
    options |= {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": DEVICE == "cuda"}
    return DataLoader(images, size, shuffle=True, **options)


def _as_lists(samples: list[Any]) -> tuple[list[Any], list[Any]]:
    return [image for image, _ in samples], [target for _, target in samples]
