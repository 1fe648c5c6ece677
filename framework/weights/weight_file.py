"""Reading weight files of any common shape, and writing ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from framework.errors import UserError, some_of
from framework.structures import host_copy
from framework.task import Vocabulary
from framework.weights.sources import locate
from framework.weights.torch_file import check_format, load_plain, save_plain

FORMAT = 1

_STATE_KEYS = ("model", "state_dict", "model_state_dict")


@dataclass(frozen=True)
class Weights:
    """`vocabulary` and `config` are known only for the files that Visionrig writes."""

    source: str
    state: Mapping[str, Any]
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    config: dict[str, Any] | None = None


def read_weights(source: str) -> Weights:
    path = locate(source)
    content: Any = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else load_plain(path)
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}, not a state dict.")
    state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), Mapping)), content)
    if not any(isinstance(value, Tensor) for value in state.values()):
        raise UserError(
            f"{source} has no tensors at its top or under {', '.join(_STATE_KEYS)}. Its keys: {some_of(content)}."
        )
    if not (isinstance(content.get("format"), int) and {"model", "config", "classes"} <= content.keys()):
        return Weights(source, state)
    check_format(content, FORMAT, path)
    return Weights(source, state, stored_vocabulary(content), content["config"])


def stored_vocabulary(content: Mapping[str, Any]) -> Vocabulary:
    return Vocabulary(list(content["classes"]), list(content.get("keypoints", ())))


def weight_file_content(model: nn.Module, config: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """With a copy of the weights on the CPU, so the file opens on a machine with no GPU."""
    state = host_copy(model.state_dict())
    keypoints = {"keypoints": vocabulary.keypoints} if vocabulary.keypoints else {}
    return {"format": FORMAT, "model": state, "config": config, "classes": vocabulary.classes, **keypoints}


def write_weights(path: Path, model: nn.Module, config: dict[str, Any], vocabulary: Vocabulary) -> None:
    save_plain(weight_file_content(model, config, vocabulary), path)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
