"""Reads weight files of any common layout, and writes Visionrig's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from framework.annotations.trained_split import Split
from framework.config.node import stored_cfg
from framework.credentials.masking import mask_paths
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded, unshard
from framework.errors import UserError, some_of
from framework.registry import WEIGHT_CONVERTERS
from framework.registry.component import require_unmasked
from framework.structures import Place, host_copy, map_leaves, map_placed_tensors
from framework.tasks.build import needed_to_predict
from framework.tasks.vocabulary import ObjectField, Vocabulary
from framework.weights.checksum import add_checksum, has_checksum, is_intact
from framework.weights.sharded_folder import STATE, read_folder
from framework.weights.sources import locate
from framework.weights.torch_file import check_format, load_plain, save_plain

FORMAT = 7

_STATE_KEYS = ("model", "state_dict", "model_state_dict", "blobs")


@dataclass(frozen=True)
class Weights:
    """Holds a loaded weight file. Only files that Visionrig wrote have a `config`.

    Attributes:
        from_plugins: the kind and name of each plugin component in the model or its test transforms.
        split: how the run divided its data into training and hold-out images.
        library: "detectron2" or "torchvision", for a file that has that library's names.
        settings: the config keys with which such a file's tensors are evaluated, whatever the recipe has.
        architecture: what the model's `describe_architecture` gave.
        operating_point: the score `threshold` that evaluation found best, with its `precision` and `recall`.
        image_size: the (height, width) of the run's larger training images, before the transforms.
    """

    source: str
    state: Mapping[str, Any]
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    config: dict[str, Any] | None = None
    from_plugins: Sequence[list[str]] = ()
    step: int | None = None
    split: Split = field(default_factory=Split)
    library: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    architecture: Any = None
    operating_point: Mapping[str, float] = field(default_factory=dict)
    image_size: tuple[int, int] | None = None


def read_weights(source: str, key: str = "") -> Weights:
    """Reads the weights at a path or URL. `key` is the config key that names them, for messages."""
    if key:
        require_unmasked(source, key)
    path = locate(source)
    is_checked = path.is_dir() or has_checksum(path)
    if is_checked:
        _require_intact(path)
    content = _read_content(path)
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}, not a state dict.")
    state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), Mapping)), content)
    if not any(isinstance(value, Tensor) for value in state.values()):
        raise UserError(
            f"{source} has no tensors at its top or under {', '.join(_STATE_KEYS)}. Its keys: {some_of(content)}."
        )
    if not (isinstance(content.get("format"), int) and {"model", "config", "classes"} <= content.keys()):
        return _convert(Weights(source, state), path.name, content)
    check_format(content, FORMAT, path)
    if not is_checked:
        _require_intact(path)
    return weights_in(content, source)


def _convert(weights: Weights, file_name: str, content: Mapping[str, Any]) -> Weights:
    """Returns another library's weights as the first converter that knows them gives them, or else as they are."""
    for converter in WEIGHT_CONVERTERS.entries().values():
        if converted := converter.target(weights, file_name, content):
            return converted
    return weights


def weights_in(content: Mapping[str, Any], source: str) -> Weights:
    """Returns the weights of a weight file's or a checkpoint's content."""
    details = content.get("from_plugins", ()), content.get("iter"), stored_split(content)
    optional = {key: content[key] for key in ("architecture", "operating_point", "image_size") if key in content}
    return Weights(source, content["model"], stored_vocabulary(content), content["config"], *details, **optional)


def stored_split(content: Mapping[str, Any]) -> Split:
    config = content["config"]
    if content["format"] < 3:
        return Split(by_name=(config["DATASETS"]["HOLDOUT"], config["SEED"]), is_before_format_7=True)
    split = Split.from_stored(content.get("split", {}))
    return replace(split, is_before_format_7=True) if content["format"] < 7 else split


def stored_vocabulary(content: Mapping[str, Any]) -> Vocabulary:
    fields = {name: ObjectField(**each) for name, each in content.get("object_fields", {}).items()}
    return Vocabulary(list(content["classes"]), list(content.get("keypoints", ())), fields)


def weight_file_content(
    state: dict[str, Any], config: dict[str, Any], vocabulary: Vocabulary, step: int, split: Split, **details: Any
) -> dict[str, Any]:
    """Returns the dict that a weight file holds. `details` are further fields of `Weights`."""
    needed = needed_to_predict(stored_cfg(config))
    optional = {
        "keypoints": vocabulary.keypoints,
        "object_fields": vocabulary.stored_fields(),
        "from_plugins": [[registry.kind, name] for registry, name in needed if registry.is_from_plugin(name)],
        "split": split.stored(),
        **details,
    }
    content = {"format": FORMAT, "model": state, "config": config, "classes": vocabulary.classes, "iter": step}
    return content | {key: value for key, value in optional.items() if value}


def architecture_of(model: Any) -> Any:
    """Returns what a model needs besides its config to be built with no download, or None."""
    return model.describe_architecture() if hasattr(model, "describe_architecture") else None


def gather_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns the unsharded state dict on rank 0, copied to the CPU so that it loads anywhere. It is collective."""
    if not is_sharded(model):
        return host_copy(model.state_dict()) if comm.rank() == 0 else {}

    def gather(place: Place, tensor: Tensor) -> Any:
        tensor = unshard(tensor)
        return tensor.to("cpu", copy=True) if comm.rank() == 0 else None

    return map_placed_tensors(gather, model.state_dict())


def write_weights(
    path: Path,
    model: nn.Module,
    config: dict[str, Any],
    vocabulary: Vocabulary,
    step: int,
    split: Split,
    **details: Any,
) -> None:
    """Writes a weight file, with local paths masked so that it can be shared. It is collective."""
    state = gather_state_dict(model)
    if comm.rank() == 0:
        shared = mask_paths(config, keeps_relative=True)
        content = weight_file_content(
            state, shared, vocabulary, step, split, architecture=architecture_of(model), **details
        )
        save_plain(content, path, add_checksum)


def _require_intact(path: Path) -> None:
    if not is_intact(path):
        raise UserError(f"{path} is damaged: it does not match its checksum. Copy it again, or use another.")


def _read_content(path: Path) -> Any:
    from framework.weights.hub import INDEX_SUFFIX, shard_names

    if path.is_dir():
        return read_folder(path, parts=("model",))
    if path.name.endswith(INDEX_SUFFIX):
        return {key: value for name in shard_names(path) for key, value in _read_content(path.with_name(name)).items()}
    if path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    if path.suffix.lower() == ".pkl" and not _is_torch_file(path):
        from framework.io.safe_pickle import read_pickled_dict

        return map_leaves(np.ndarray, torch.tensor, read_pickled_dict(path))
    content = load_plain(path)
    return read_folder(path.parent, parts=("model",)) if path.name == STATE and "shards" in content else content


def _is_torch_file(path: Path) -> bool:
    """Tells whether torch.save wrote the file, as a zip or in its older format, whatever its name."""
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(b"PK") or torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in start


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
