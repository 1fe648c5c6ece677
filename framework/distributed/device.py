"""Choosing this process's device."""

import torch

from framework.config.node import Config
from framework.distributed.environment import placement
from framework.errors import UserError


def choose_device(cfg: Config) -> torch.device:
    """MODEL.DEVICE, where `auto` is the best one present. A GPU also becomes the current one."""
    here, name, where = placement(), cfg.MODEL.DEVICE.lower(), cfg.MODEL.where("DEVICE")
    has_mps = torch.backends.mps.is_available() and here.world_size == 1
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu" or (name == "mps" and has_mps):
        return torch.device(name)
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise UserError(f"{where}: {name!r} cannot be used here. Give auto, cpu, cuda, cuda:N or, on a Mac, mps.")
    if not torch.cuda.is_available():
        raise UserError(f"{where} is {name}, but PyTorch finds no GPU. Check the driver, or set MODEL.DEVICE cpu.")
    if index and here.local_world_size > 1:
        raise UserError(f"{where} is {name} for every process. Give cuda, and choose GPUs by CUDA_VISIBLE_DEVICES.")
    own = here.local_rank % torch.cuda.device_count() if here.has_own_gpus else here.local_rank
    device = torch.device("cuda", int(index) if index else own)
    if device.index >= torch.cuda.device_count():
        raise UserError(f"{device} is needed, but there are {torch.cuda.device_count()} GPUs. Run one process a GPU.")
    torch.cuda.set_device(device)
    return device


def synchronize(device: torch.device) -> None:
    """Waits for the work queued on the device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
