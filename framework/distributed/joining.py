"""Joining the process group, and leaving it."""

import importlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from framework.config.node import Config
from framework.distributed import group
from framework.distributed.environment import RENDEZVOUS, cores_per_process, placement
from framework.distributed.placement import Placement
from framework.distributed.platforms import sagemaker
from framework.errors import UserError
from framework.log import logger

_SMDDP = "smdistributed.dataparallel.torch.torch_smddp"
_SETTLING_SECONDS = 0.2


@contextmanager
def process_group(cfg: Config, device: torch.device) -> Iterator[None]:
    """Joins the launcher's group, unless there is none or the caller has joined it already."""
    here = placement()
    if here.world_size == 1 or group.is_joined():
        yield
        return
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_process(here))
    if interface := sagemaker.network_interface():
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    backend, limit = _backend(cfg, device), timeout(cfg)
    dist.init_process_group(backend, store=_store(here, limit), rank=here.rank, world_size=here.world_size, **limit)
    yield
    # Not on failure: the others would report a lost connection before this process has printed the cause.
    group.barrier()
    dist.destroy_process_group()
    if cfg.DISTRIBUTED.STRATEGY == "fsdp":
        # Sharded tensors keep gloo's threads alive. One that frees its last tensor while Python exits aborts it.
        time.sleep(_SETTLING_SECONDS)


def timeout(cfg: Config) -> dict[str, Any]:
    """As a keyword argument, which is absent where PyTorch's default is to apply."""
    return {"timeout": timedelta(seconds=cfg.DISTRIBUTED.TIMEOUT)} if cfg.DISTRIBUTED.TIMEOUT else {}


def _backend(cfg: Config, device: torch.device) -> str:
    name, where = cfg.DISTRIBUTED.BACKEND, cfg.DISTRIBUTED.where("BACKEND")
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
    # Flags and figures go over gloo on GPUs too, so that sharing one does not wait for the device.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and name != "gloo" else "gloo"


def _store(here: Placement, limit: dict[str, Any]) -> dist.Store:
    address, port = os.environ.get("MASTER_ADDR") or here.address, os.environ.get("MASTER_PORT") or here.port
    if not (address or RENDEZVOUS in os.environ):
        raise UserError(
            f"Rank {here.rank} of {here.world_size} does not know where rank 0 is. Set MASTER_ADDR to that host's name "
            "for every process; with Open MPI, by -x MASTER_ADDR=NAME."
        )
    host = f"[{address}]" if ":" in address and not address.startswith("[") else address
    url = os.environ.get(RENDEZVOUS, f"tcp://{host}:{port}")
    store, _, _ = next(dist.rendezvous(url, here.rank, here.world_size, **limit))
    if limit:
        store.set_timeout(limit["timeout"])
    # torchrun's own store outlives a restart, with the addresses of the dead in it. Each node counts its restarts
    # by itself, so the count tells the attempts apart only where there is one node.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if here.local_world_size == here.world_size else ""
    return dist.PrefixStore(f"visionrig{attempt}", store)
