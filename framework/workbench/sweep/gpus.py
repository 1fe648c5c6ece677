"""Lists this process's GPUs, and tells which of them other programs are using."""

import csv
import os
import shutil
import subprocess
from contextlib import suppress

_BUSY_SHARE = 0.2  # of its memory or its time. A desktop takes less
_QUERY = ("--query-gpu=index,uuid,memory.used,memory.total,utilization.gpu", "--format=csv,noheader,nounits")


def visible_gpus() -> list[str]:
    """Returns each GPU as CUDA_VISIBLE_DEVICES would name it."""
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def variables_for(gpus: list[str]) -> dict[str, str]:
    """Returns the environment in which a process sees only these GPUs."""
    # CUDA would number them by their speed, and nvidia-smi does by their place. A list of the user's keeps its meaning.
    order = {} if os.environ.get("CUDA_VISIBLE_DEVICES") else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), **order}


def busy_gpus(gpus: list[str]) -> set[str]:
    """Returns those that nvidia-smi shows to be in use. PyTorch could only tell by taking memory on each."""
    busy = set()
    with suppress(OSError, subprocess.TimeoutExpired):
        program = shutil.which("nvidia-smi")
        listing = (
            subprocess.run([program, *_QUERY], capture_output=True, text=True, timeout=30).stdout if program else ""
        )
        for row in csv.reader(listing.splitlines(), skipinitialspace=True):
            if len(row) == 5 and (_share(row[2], row[3]) > _BUSY_SHARE or _share(row[4], "100") > _BUSY_SHARE):
                busy |= {name for name in gpus if name == row[0] or row[1].startswith(name)}
    return busy


def _share(part: str, whole: str) -> float:
    """Returns 0 for `[N/A]`, which some GPUs report."""
    return int(part) / int(whole) if part.isdecimal() and whole.isdecimal() and int(whole) else 0.0
