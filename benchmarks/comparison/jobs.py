"""Each recipe's model, data and optimizer in plain PyTorch, as people write them. Nothing here is Visionrig's."""

import argparse
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models, transforms

from benchmarks import plain_detector

TRIVIAL_STEPS = 10_000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Job:
    """`model(images, targets)` gives named losses."""

    model: nn.Module
    batches: Iterable[Any]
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


def coco_r18(data: Path, workers: int) -> Job:
    images, network = coco_images(data), models.resnet18()
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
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


def trivial(data: Path, workers: int) -> Job:
    """Its batch is in memory, and counts as one image, so that images a second are steps a second."""
    batch = torch.ones(2, 4, device=DEVICE), torch.zeros(2, dtype=torch.int64, device=DEVICE)
    optimizer = functools.partial(torch.optim.SGD, lr=1e-3)
    return Job(Classifier(nn.Linear(4, 2)), [batch] * TRIVIAL_STEPS, TRIVIAL_STEPS, optimizer)


JOBS: dict[str, Callable[[Path, int], Job]] = {
    "coco_r18": coco_r18,
    "mnist_cnn": mnist_cnn,
    "fcos_r18_small": functools.partial(detector, "fcos"),
    "faster_rcnn_r18_small": functools.partial(detector, "faster_rcnn"),
    "trivial": trivial,
}


def from_arguments() -> tuple[Job, argparse.Namespace]:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--tuned", action="store_true", help="for the plain loop: channels-last and a fused optimizer")
    args = parser.parse_args()
    torch.manual_seed(0)
    return JOBS[args.job](args.data, args.workers), args


def _loader(images: Dataset[Any], size: int, workers: int, **options: Any) -> DataLoader[Any]:
    options |= {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": DEVICE == "cuda"}
    return DataLoader(images, size, shuffle=True, **options)


def _as_lists(samples: list[Any]) -> tuple[list[Any], list[Any]]:
    return [image for image, _ in samples], [target for _, target in samples]
