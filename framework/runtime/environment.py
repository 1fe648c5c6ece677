"""What a run's log starts with: enough to set the same run up again."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from framework.version import __version__

_GIT_SECONDS = 5


def describe_environment(device: torch.device, world_size: int) -> str:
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
    """Empty outside a repository, or without git. It ends in `-dirty` if a tracked file has been changed."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_GIT_SECONDS).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
