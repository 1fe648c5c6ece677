"""Prints the best rate of fp32 matrix products on this CPU, and the work in one training image of coco_r18."""

import functools
import json
import timeit

import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models


def main() -> None:
    rates = []
    for side in (1024, 2048, 4096):
        matrix = torch.randn(side, side)
        # Both of PyTorch's libraries, since MKL is not the faster one on every CPU.
        for operand in (matrix, matrix.to_mkldnn()) if torch.backends.mkldnn.is_available() else (matrix,):
            product = functools.partial(torch.nn.functional.linear, operand, operand)
            rates.append(2 * side**3 / min(timeit.repeat(product, number=1, repeat=5)))
    with FlopCounterMode(display=False) as counter:
        models.resnet18(num_classes=91)(torch.zeros(2, 3, 224, 224)).sum().backward()
    print(json.dumps({"gflops": round(max(rates) / 1e9, 1), "gflop_an_image": counter.get_total_flops() / 2e9}))


if __name__ == "__main__":
    main()
