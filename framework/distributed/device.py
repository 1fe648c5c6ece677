"""Chooses this process's device, and explains why a GPU cannot be used."""

import functools
import os
import shutil
import subprocess
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from framework.config.node import Config
from framework.distributed.environment import placement
from framework.errors import UserError
from framework.runtime.garbage_collector import protect_forked_children

_DEVICE_FILES = Path("/dev")
_CPU_ADVICE = "To run on the CPU instead, set MODEL.DEVICE cpu (for predict: --device cpu)."


def choose_device(cfg: Config) -> torch.device:
    """Returns the device that MODEL.DEVICE names, where `auto` is the best one present."""
    here, name, where = placement(), cfg.MODEL.DEVICE.lower(), cfg.MODEL.where("DEVICE")
    has_mps = torch.backends.mps.is_available() and here.world_size == 1
    if name == "auto":
        name = "cuda" if _can_use_cuda() else "mps" if has_mps else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu" or (name == "mps" and has_mps):
        return torch.device(name)
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise UserError(f"{where}: {name!r} cannot be used here. Give auto, cpu, cuda, cuda:N or, on a Mac, mps.")
    if not _can_use_cuda():
        raise UserError(f"{where} is {name}, but PyTorch finds no GPU. Check the driver, or set MODEL.DEVICE cpu.")
    if index and here.local_world_size > 1:
        raise UserError(f"{where} is {name} for every process. Give cuda, and choose GPUs by CUDA_VISIBLE_DEVICES.")
    own = here.local_rank % torch.cuda.device_count() if here.has_own_gpus else here.local_rank
    device = torch.device("cuda", int(index) if index else own)
    if device.index >= torch.cuda.device_count():
        raise UserError(f"{device} is needed, but there are {torch.cuda.device_count()} GPUs. Run one process a GPU.")
    _require_kernels_for(device)
    protect_forked_children()
    return device


def set_current_device(cfg: Config) -> torch.device:
    """Chooses the device and, if it is a GPU, makes it this thread's current one, which NCCL and "cuda" refer to."""
    device = choose_device(cfg)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Returns a context in which `device`, if it is a GPU, is the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    """Waits for the work queued on the device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _can_use_cuda() -> bool:
    """Tells whether there is an NVIDIA GPU. One that PyTorch cannot use is an error, and never a run on the CPU."""
    # Under a driver that is too old, PyTorch only warns.
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is Slurm's
    if is_hidden or not _has_nvidia_gpu():
        return False
    if torch.version.cuda is None:
        cause = f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build, as pytorch.org shows."
    else:
        cause = (
            f"PyTorch {torch.__version__} needs a driver for CUDA {torch.version.cuda}. Update the driver, or install "
            "the build for the CUDA version that `nvidia-smi` shows, from pytorch.org. Check CUDA_VISIBLE_DEVICES too."
        )
    said = "".join(f" PyTorch says: {each.message}" for each in caught)
    raise UserError(f"This machine has an NVIDIA GPU that cannot be used. {cause} {_CPU_ADVICE}{said}")


@functools.cache
def _has_nvidia_gpu() -> bool:
    """Asks the system, since PyTorch reports no GPU where it cannot use one. Windows and WSL have no device files."""
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    program = shutil.which("nvidia-smi")
    return program is not None and subprocess.run([program, "-L"], capture_output=True).stdout.startswith(b"GPU")


def _require_kernels_for(device: torch.device) -> None:
    """Refuses a GPU that is older than all those that PyTorch is built for. Its first kernel would fail."""
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"The {torch.cuda.get_device_name(device)} is sm_{major}{minor}, but PyTorch {torch.__version__} is built "
            f"for sm_{min(built_for)} and later. Install its build for an older CUDA, from pytorch.org. {_CPU_ADVICE}"
        )
