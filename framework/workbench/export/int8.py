"""`export --int8`: chooses the layers that go into int8, and accepts the file only if its score holds."""

import json
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from framework.errors import UserError
from framework.exported.model import DEFAULT_RUNTIME, ExportedModel
from framework.exported.onnx_file import parse_onnx
from framework.runtime.log import logger
from framework.workbench.export.quantise import Quantiser
from framework.workbench.export.scoring import Scorer
from framework.workbench.trained import Trained

_GROUPS = 8  # of neighbouring layers. Each costs one pass over the sample of training images


def to_int8(content: bytes, trained: Trained, scorer: Scorer, runtime: str | None, max_loss: float) -> bytes:
    """Returns a float file's `content` in int8, unless that loses over `max_loss` points on the validation split."""

    def load(own: bytes) -> ExportedModel:
        return ExportedModel(parse_onnx(own, "the exported file"), trained.cfg, trained.task, runtime)

    def harm_with(in_float: Sequence[str]) -> float:
        model = load(quantiser(in_float).SerializeToString())
        if trained.task.export_rows == "batch":  # an accuracy moves by chance too much to rank layers by
            return scorer.squared_error(original, model)
        return scorer.loss(on_training, scorer.on_training(model))

    original = load(content)
    before, on_training = scorer.on_validation(original), scorer.on_training(original)
    quantiser = Quantiser(content, scorer.calibration_inputs(original))
    if not (layers := quantiser.layers):
        raise UserError("--int8 has nothing to work on: the model has no convolution or linear layer before its last.")
    for in_float in float_layer_choices(layers, harm_with):
        graph, after = quantiser(in_float), None
        quantised = load(graph.SerializeToString())
        loss = scorer.loss(on_training, scorer.on_training(quantised))
        logger.info(f"With {len(in_float)} of {len(layers)} layers in float, training images lose {loss:.2f}.")
        if loss <= max_loss and scorer.loss(before, after := scorer.on_validation(quantised)) <= max_loss:
            break
    after = scorer.on_validation(quantised) if after is None else after

    logger.info(f"On the validation split, under {runtime or DEFAULT_RUNTIME}:")
    for name, model, score in (("float", original, before), ("int8", quantised, after)):
        size, latency = len(model.file.content) / 1e6, scorer.milliseconds(model)
        logger.info(f"  {name:5}  {scorer.metric} {score:.2f}  {size:,.1f} MB  {latency:,.1f} ms")
    if not (loss := scorer.loss(before, after)) <= max_loss:
        raise UserError(
            f"In int8, {scorer.metric} goes from {before:.2f} to {after:.2f}, which loses over {max_loss:g}. "
            f"To accept that, add --max-loss {math.ceil(loss * 10) / 10:g}"
        )
    counts = {"layers": len(layers) - len(in_float), "layers_in_float": len(in_float)}
    scores = {"metric": scorer.metric, "float_score": before, "score": after, "runtime": runtime or DEFAULT_RUNTIME}
    graph.metadata_props.add(key="int8", value=json.dumps(counts | scores))
    return graph.SerializeToString()


def float_layer_choices(layers: Sequence[str], harm_with: Callable[[list[str]], float]) -> Iterator[list[str]]:
    """Yields ever more layers to keep in float: none, and then groups of neighbours, the most helpful first.

    `harm_with` measures what int8 costs with some layers in float. One group always stays in int8.
    """
    yield []
    if len(layers) > 1:
        groups = [each.tolist() for each in np.array_split(np.array(layers), min(_GROUPS, len(layers)))]
        kept: list[str] = []
        for group in sorted(groups, key=harm_with)[:-1]:
            kept = kept + group
            yield kept
