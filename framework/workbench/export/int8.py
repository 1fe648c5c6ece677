"""`export --int8`: chooses the layers that go into int8, and accepts the file only if its score holds."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from framework.errors import UserError
from framework.exported.model import DEFAULT_RUNTIME, ExportedModel
from framework.exported.onnx_file import parse_onnx
from framework.runtime.log import logger
from framework.workbench.export.quantise import Quantiser
from framework.workbench.export.scoring import Scorer
from framework.workbench.trained import Trained

_GROUPS = 8  # of neighbouring layers. Each costs one pass over the sample of training images
_SHARE_ON_TRAINING = 0.5  # of the loss that is allowed, since unseen images lose more


def to_int8(content: bytes, trained: Trained, scorer: Scorer, runtime: str | None, max_loss: float) -> bytes:
    """Returns a float file's `content` in int8, unless that loses over `max_loss` points on the validation split."""

    def load(own: bytes) -> ExportedModel:
        return ExportedModel(parse_onnx(own, "the exported file"), trained.cfg, trained.task, runtime)

    def loss_on_training(in_float: Sequence[str]) -> float:
        loss = scorer.loss(on_training, scorer.on_training(load(quantiser(in_float).SerializeToString())))
        logger.info(f"With {len(in_float)} of {len(quantiser.layers)} layers in float, training data loses {loss:.2f}.")
        return loss

    original = load(content)
    before, on_training = scorer.on_validation(original), scorer.on_training(original)
    quantiser = Quantiser(content, scorer.calibration_inputs(original))
    if not quantiser.layers:
        raise UserError("--int8 has nothing to work on: the model has no convolution or linear layer before its last.")
    in_float = choose_float_layers(quantiser.layers, loss_on_training, max_loss * _SHARE_ON_TRAINING)
    graph = quantiser(in_float)
    quantised = load(graph.SerializeToString())
    after = scorer.on_validation(quantised)
    logger.info(f"On the validation split, under {runtime or DEFAULT_RUNTIME}:")
    for name, model, score in (("float", original, before), ("int8", quantised, after)):
        size, latency = len(model.file.content) / 1e6, scorer.milliseconds(model)
        logger.info(f"  {name:5}  {scorer.metric} {score:.2f}  {size:,.1f} MB  {latency:,.1f} ms")
    if not (loss := scorer.loss(before, after)) <= max_loss:
        raise UserError(
            f"In int8, {scorer.metric} goes from {before:.2f} to {after:.2f}, which loses over {max_loss:g}. "
            f"To accept that, add --max-loss {np.ceil(loss * 10) / 10:g}"
        )
    counts = {"layers": len(quantiser.layers) - len(in_float), "layers_in_float": len(in_float)}
    scores = {"metric": scorer.metric, "float_score": before, "score": after, "runtime": runtime or DEFAULT_RUNTIME}
    graph.metadata_props.add(key="int8", value=json.dumps(counts | scores))
    return graph.SerializeToString()


def choose_float_layers(layers: Sequence[str], loss_of: Callable[[list[str]], float], allowed: float) -> list[str]:
    """Returns the layers to keep in float, where `loss_of` gives the loss that remains with some of them in float.

    It tries each group of neighbours alone, and then takes groups, the most helpful first, until the loss is
    `allowed`. Some layers always stay in int8: if no choice is good enough, it returns the best that it has seen.
    """
    tried: list[tuple[float, list[str]]] = [(loss_of([]), [])]
    if tried[0][0] <= allowed or len(layers) == 1:
        return []
    groups = [each.tolist() for each in np.array_split(np.array(layers), min(_GROUPS, len(layers)))]
    ranked = sorted((loss_of(group), group) for group in groups)
    tried.append(ranked[0])
    for _, group in ranked[1:-1]:
        if tried[-1][0] <= allowed:
            break
        kept = tried[-1][1] + group
        tried.append((loss_of(kept), kept))
    return min(tried, key=lambda each: each[0])[1]
