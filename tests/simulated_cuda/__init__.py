"""A CUDA device for a machine that has none: real values on the CPU, in tensors that report `cuda:N`, to C++ as well.

So the product's CUDA branches, CUDA's autocast rules, and the Python halves of DDP and FSDP all run. As CUDA does, it
raises on mixed devices and on `.numpy()`, obeys `torch.cuda.set_sync_debug_mode`, and ends a forked child that frees
a tensor. It also records stream hazards, which a real GPU would turn into wrong values now and then.

Triton's kernels run by its interpreter. It has no CUDA kernels, asynchrony, NCCL (gloo stands in), C++ DDP reducer,
CUDA generator or torch.compile, and it says nothing of speed.
`SIMULATED_GPUS=3 pytest -m cuda` runs the tests on it.
"""

import os
import sys
from pathlib import Path

COUNT_VARIABLE = "SIMULATED_GPUS"
HAZARDS_VARIABLE = "SIMULATED_GPUS_HAZARDS"  # a file to which every process adds its hazards, a line each
QUICK_POOLING_VARIABLE = "SIMULATED_GPUS_QUICK_POOLING"  # if set, torchvision stands in for RoIAlign's kernel
SITE = Path(__file__).with_name("site")  # on PYTHONPATH, it installs the device in every new interpreter

_TORCH_VERSION = "2.14."


def misfit():
    """Returns why the device cannot be installed here, or None. It patches private parts of one release of torch."""
    import torch

    if sys.platform == "linux" and torch.version.cuda and torch.__version__.startswith(_TORCH_VERSION):
        return None
    return f"the simulated GPU needs Linux and a CUDA build of torch {_TORCH_VERSION}x, not {torch.__version__}"


def is_active():
    return bool(os.environ.get(COUNT_VARIABLE)) and not misfit()


def environment(count):
    """Returns the variables that give a new interpreter `count` simulated GPUs."""
    path = dict.fromkeys(filter(None, [str(SITE), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]))
    return {COUNT_VARIABLE: str(count), "PYTHONPATH": os.pathsep.join(path)}


def install_if_asked():
    if is_active():
        from tests.simulated_cuda.patches import install

        install(int(os.environ[COUNT_VARIABLE]))
