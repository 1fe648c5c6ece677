"""Reads the variables that Slurm's srun sets."""

import os
import re

from framework.distributed.placement import Placement, number, port_for


def placement() -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process until it calls srun.
    if not {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"} <= os.environ.keys():
        return None
    tasks, nodes = number("SLURM_STEP_NUM_TASKS"), os.environ.get("SLURM_STEP_NODELIST", "")
    gpu_options = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU")
    return Placement(
        number("SLURM_PROCID"),
        tasks,
        number("SLURM_LOCALID", 0),
        _tasks_here(tasks, nodes),
        address=first_node(nodes),
        port=port_for(f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"),
        cores=number("SLURM_CPUS_PER_TASK", 0),
        has_own_gpus=any(map(os.environ.get, gpu_options)) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""),
    )


def first_node(nodes: str) -> str:
    """Returns the first name of a Slurm node list: `rack[2-3]n[08,10],spare` gives `rack2n08`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _tasks_here(tasks: int, nodes: str) -> int:
    """Returns this node's number of tasks. Slurm's `4(x2),1` means four on each of two nodes, and one on a third."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(count) for count, times in runs for _ in range(int(times or 1))]
    node = number("SLURM_NODEID", 0)
    if node < len(by_node):
        return by_node[node]
    return tasks if first_node(nodes) == nodes else number("SLURM_LOCALID", 0) + 1
