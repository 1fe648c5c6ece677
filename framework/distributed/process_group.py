"""Creates and destroys torch.distributed's default process group."""

import importlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from framework.config.node import Config
from framework.distributed import comm
from framework.distributed.environment import RENDEZVOUS, cores_per_process, placement
from framework.distributed.network_interface import choose_gloo_interface
from framework.distributed.placement import Placement
from framework.distributed.platforms import sagemaker
from framework.errors import UserError
from framework.runtime.log import logger

_SMDDP = "smdistributed.dataparallel.torch.torch_smddp"
_SETTLING_SECONDS = 0.2
_GPU_TIMEOUT_SECONDS, _CPU_TIMEOUT_SECONDS = 600, 1800


@contextmanager
def process_group(cfg: Config, device: torch.device) -> Iterator[None]:
    """Joins the launcher's group, unless there is none or the caller has joined it already."""
    here = placement()
    if here.world_size == 1 or comm.is_joined():
        yield
        return
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_process(here))
    if interface := sagemaker.network_interface():
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    section = cfg.DISTRIBUTED
    backend, limit = _backend(section.BACKEND, section.where("BACKEND"), device), timeout(section.TIMEOUT, device)
    master = os.environ.get("MASTER_ADDR") or here.address
    store = _store(here, master, limit)
    if here.local_world_size < here.world_size:
        choose_gloo_interface(store, here, master)
    dist.init_process_group(backend, store=store, rank=here.rank, world_size=here.world_size, timeout=limit)
    yield
    # Skipped on failure: the others would report a lost connection before this process has printed the cause.
    comm.barrier()
    dist.destroy_process_group()
    if cfg.DISTRIBUTED.STRATEGY == "fsdp":
        # Sharded tensors keep gloo's threads alive. One that frees its last tensor while Python exits aborts it.
        time.sleep(_SETTLING_SECONDS)


def timeout(seconds: float, device: torch.device) -> timedelta:
    """Returns how long a process waits for the others. PyTorch's own default would depend on the backend's name."""
    default = _GPU_TIMEOUT_SECONDS if device.type == "cuda" else _CPU_TIMEOUT_SECONDS
    return timedelta(seconds=seconds or default)


def _backend(name: str, where: str, device: torch.device) -> str:
    if name == "smddp" or (name == "auto" and sagemaker.asks_for_smddp()):
        try:
            importlib.import_module(_SMDDP)
            return "smddp"
        except ImportError as error:
            problem = f"smddp cannot be imported ({error}). It comes with some of SageMaker's PyTorch images."
            if name == "smddp":
                raise UserError(f"{where}: {problem} Set it to auto.") from None
            logger.warning(f"{problem} The run goes on without it.")
    if name == "nccl" and device.type != "cuda":
        raise UserError(f"{where} is nccl, which needs NVIDIA GPUs, but the device is {device}. Give gloo or auto.")
    if name != "auto":
        return name
    # Flags and metrics go over gloo on GPUs too, so that reducing them does not synchronise the device.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _store(here: Placement, address: str, limit: timedelta) -> dist.Store:
    port = os.environ.get("MASTER_PORT") or here.port
    if not (address or RENDEZVOUS in os.environ):
        raise UserError(
            f"Rank {here.rank} of {here.world_size} does not know where rank 0 is. Set MASTER_ADDR to that host's name "
            "for every process; with Open MPI, by -x MASTER_ADDR=NAME."
        )
    host = f"[{address}]" if ":" in address and not address.startswith("[") else address
    url = os.environ.get(RENDEZVOUS, f"tcp://{host}:{port}")
    store, _, _ = next(dist.rendezvous(url, here.rank, here.world_size, timeout=limit))
    store.set_timeout(limit)
    # torchrun's own store outlives a restart, with the old ranks' addresses in it. Each node counts its
    # own restarts, so the count tells the attempts apart only where there is one node.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if here.local_world_size == here.world_size else ""
    return dist.PrefixStore(f"visionrig{attempt}", store)
