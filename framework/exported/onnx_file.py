"""Reads an ONNX file that `export` wrote."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from framework.errors import UserError
from framework.exported.branches import inline_nms_branches
from framework.tasks.vocabulary import Vocabulary
from framework.weights.sources import locate
from framework.weights.torch_file import check_format
from framework.weights.weight_file import FORMAT as WEIGHTS_FORMAT
from framework.weights.weight_file import Weights, weights_in

FORMAT = 2
INPUT, COUNT = "images", "count"

_SIZE_KEYS = {"input_size": "SIZE", "short_sides": "MIN_SIZE_TEST", "longest_side": "MAX_SIZE_TEST"}


@dataclass(frozen=True)
class OnnxFile:
    """Holds an exported file.

    Attributes:
        shape: the input's (N, C, H, W), with None for each size that is free.
        outputs: the names of the graph's outputs.
        metadata: the keys that docs/export.md lists.
        weights: all that a weight file of its run holds, but for the tensors.
    """

    content: bytes
    shape: tuple[int | None, ...]
    outputs: list[str]
    metadata: dict[str, Any]
    weights: Weights


def is_onnx(source: str) -> bool:
    return source.partition("?")[0].lower().endswith(".onnx")


def read_onnx(source: str) -> OnnxFile:
    """Reads the file at a path or URL."""
    if find_spec("onnx") is None:
        raise UserError(f"Reading {source} needs more packages: pip install onnx onnxruntime")
    return parse_onnx(locate(source).read_bytes(), source)


def parse_onnx(content: bytes, source: str) -> OnnxFile:
    """Parses a file's content. `source` names it in messages."""
    import onnx

    try:
        model = onnx.load_from_string(content)
    except Exception:  # protobuf's DecodeError has no narrower base
        raise UserError(f"{source} is damaged, or is not an ONNX file. Copy it again, or export it again.") from None
    if not {"visionrig", "format"} <= {each.key for each in model.metadata_props}:
        raise UserError(
            f"{source} lacks the metadata that `visionrig export` writes, so its classes and its resizing are unknown."
        )
    metadata = {each.key: _parse_value(each.value) for each in model.metadata_props}
    if metadata["format"] not in range(1, FORMAT + 1):
        raise UserError(f"{source} has the format {metadata['format']}, which a newer Visionrig wrote. Upgrade to it.")
    shape = tuple(each.dim_value or None for each in model.graph.input[0].type.tensor_type.shape.dim)
    if metadata["format"] == 1:
        vocabulary = Vocabulary(metadata["classes"], metadata["keypoints"])
        config, point = _config_of_format_1(metadata, shape[1] or 3), metadata.get("operating_point", {})
        weights = Weights(source, {}, vocabulary, config, operating_point=point)
        inline_nms_branches(model.graph)
        content = model.SerializeToString()
    else:
        check_format(metadata["run"], WEIGHTS_FORMAT, source)
        weights = weights_in(metadata["run"], source)
    return OnnxFile(content, shape, [each.name for each in model.graph.output], metadata, weights)


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # a key that another tool has added
        return text


def _config_of_format_1(metadata: dict[str, Any], channels: int) -> dict[str, Any]:
    """Returns as much of its run's config as such a file describes."""
    inputs: dict[str, Any] = {"TEST_TRANSFORMS": [], "TRANSPARENCY": "grey" if metadata.get("background") else "drop"}
    for step in metadata["test_transforms"]:
        args = dict(step["args"])
        for name in args.keys() & _SIZE_KEYS.keys():
            value = args[name][0] if name == "short_sides" else args[name]
            if inputs.setdefault(_SIZE_KEYS[name], value) == value:
                del args[name]
        inputs["TEST_TRANSFORMS"].append({"NAME": step["name"], "ARGS": args})
    if metadata.get("pixel_range", [0, 65535]) != [0, 65535]:
        inputs["PIXEL_RANGE"] = metadata["pixel_range"]
    model = {"NAME": metadata["model"], "PIXEL_MEAN": [0.0] * channels, "PIXEL_STD": [1.0] * channels}
    return {"MODEL": model, "INPUT": inputs}
