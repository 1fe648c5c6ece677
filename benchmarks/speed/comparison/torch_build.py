"""Times a step of torchvision's own Faster R-CNN, to show what two interpreters' builds of torch differ by."""

import json
import time

import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn


def main() -> None:
    torch.manual_seed(0)
    model = fasterrcnn_resnet50_fpn(weights_backbone=None, min_size=320).train()
    target = {"boxes": torch.tensor([[40.0, 30, 300, 280]]), "labels": torch.tensor([1])}
    for _ in range(2):  # the first is to warm up
        started = time.perf_counter()
        torch.stack(list(model([torch.rand(3, 320, 427)], [target]).values())).sum().backward()
    print(json.dumps({"rate": round(1 / (time.perf_counter() - started), 3)}))


if __name__ == "__main__":
    main()
