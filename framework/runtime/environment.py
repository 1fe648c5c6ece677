"""Describes the software and hardware of a run, for the first line of its log."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from framework.version import __version__

_GIT_SECONDS = 5


def describe_environment(device: torch.device, world_size: int) -> str:
    """Returns one line with the library versions, the device, the number of processes and the git commit."""
    versions = {
        "Visionrig": __version__,
        "PyTorch": torch.__version__,
        "torchvision": metadata.version("torchvision"),
        "Python": platform.python_version(),
    }
    detail = f"threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        detail = torch.cuda.get_device_name(device)
    here, own = _commit(Path()), _commit(Path(__file__).parent)
    commits = (here or "none") + (f" (Visionrig: {own})" if own and own != here else "")
    return (
        f"{', '.join(f'{name} {version}' for name, version in versions.items())}. "
        f"Device: {device} ({detail}). Processes: {world_size}. Git commit: {commits}."
    )


def _commit(folder: Path) -> str:
    """Returns the folder's git commit, with `-dirty` if a tracked file has changed, or "" if there is none."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_GIT_SECONDS).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
