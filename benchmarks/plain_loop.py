"""The script that coco_r18 replaces, as people write it. It uses nothing of Visionrig."""

import argparse
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms


def first_label(annotations: list[dict[str, Any]]) -> int:
    return annotations[0]["category_id"] if annotations else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transform = transforms.Compose(
        [
            transforms.Resize((224, 224)),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    annotations = args.data / "annotations" / "instances_train2017.json"
    dataset = datasets.CocoDetection(args.data / "train2017", annotations, transform, first_label)
    loader = DataLoader(dataset, 256, shuffle=True, num_workers=args.workers, pin_memory=device.type == "cuda")

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(model.fc.in_features, 91)
    model.to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    criterion = nn.CrossEntropyLoss()

    print(f"{len(dataset):,} images of 91 classes", flush=True)
    for epoch in range(args.epochs):
        running_loss = 0.0
        for images, labels in loader:
            images, labels = images.to(device), labels.to(device)
            optimizer.zero_grad()
            loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            running_loss += loss.item()
        print(f"Epoch {epoch + 1}: loss {running_loss / len(loader):.4f}", flush=True)


if __name__ == "__main__":
    main()
