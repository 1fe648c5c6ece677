"""Running the command on several GPUs, be they simulated, real, or one real GPU that the processes share."""

import torch

from tests.processes import free_port
from tests.runs import train_net, train_on_hosts

ON_GPU = ("MODEL.DEVICE", "cuda", "DATALOADER.NUM_WORKERS", 1)
EXACT = ("TF32", False)  # for comparing with the CPU


def train_on_gpus(count, *arguments, status=0):
    """Runs `train` on `count` processes, and returns what rank 0 printed."""
    if count <= torch.cuda.device_count():
        return train_net(*ON_GPU, *arguments, "--num-procs", count, status=status)
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then talks over sockets.
    common = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    arguments = (*ON_GPU, *arguments, "DISTRIBUTED.TIMEOUT", 60)
    hosts = [(arguments, common | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"}) for rank in range(count)]
    return train_on_hosts(*hosts, status=status)[0]
