"""A job in a hand-written loop."""

from contextlib import nullcontext
from typing import Any

import torch

from benchmarks.comparison.jobs import DEVICE, end_epoch, from_arguments


def on_device(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE)
    return {k: on_device(v) for k, v in value.items()} if isinstance(value, dict) else list(map(on_device, value))


def main() -> None:
    job, args = from_arguments()
    model: Any = job.model.to(DEVICE).train()
    if args.tuned:
        model.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True
    optimizer = job.make_optimizer(model.parameters(), **({"fused": True} if args.tuned else {}))
    job.announce()
    for epoch in range(1, args.epochs + 1):
        for images, targets in job.batches:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16) if args.precision == "bf16" else nullcontext():
                first, *others = model(on_device(images), on_device(targets)).values()
            loss = sum(others, first)
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        end_epoch(epoch)


if __name__ == "__main__":
    main()
