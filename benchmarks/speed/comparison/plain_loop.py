"""A job in a hand-written loop."""

from contextlib import nullcontext
from typing import Any

import torch

from benchmarks.speed.comparison.jobs import DEVICE, Classifier, end_epoch, from_arguments


def on_device(value: Any, **options: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE, **options)
    if isinstance(value, dict):
        return {key: on_device(each, **options) for key, each in value.items()}
    return [on_device(each, **options) for each in value]


def main() -> None:
    job, args = from_arguments()
    model: Any = job.model.to(DEVICE).train()
    if args.tuned:
        model.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = isinstance(model, Classifier)  # a detector's shapes keep changing
    optimizer = job.make_optimizer(model.parameters(), **({"fused": True} if args.tuned else {}))
    job.announce()
    step = 0
    for epoch in range(1, args.epochs + 1):
        for batch in job.batches:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16) if args.precision == "bf16" else nullcontext():
                first, *others = model(*on_device(batch, non_blocking=args.tuned)).values()
            loss = sum(others, first)
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.log_interval == 0:
                print(f"step {step}/{args.steps}  total_loss {loss.item():.4g}", flush=True)
            if step == args.trace_after:
                profile = torch.profiler.profile()
                profile.start()
            if step == args.steps:
                if args.trace:
                    loss.item()  # waits for the device
                    profile.stop()
                    profile.export_chrome_trace(str(args.trace))
                return
        loss.item()  # waits for the device
        end_epoch(epoch)


if __name__ == "__main__":
    main()
