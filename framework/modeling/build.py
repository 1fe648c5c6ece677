"""Building a model from a config, with its first weights."""

from collections.abc import Sequence

from torch import nn
from torch.nn.parameter import is_lazy

from framework.components import Component
from framework.config.node import Config
from framework.data.build import memory_format
from framework.data.datasets import build_training_set
from framework.distributed.device import choose_device
from framework.errors import UserError, some_of
from framework.log import logger
from framework.plugins import import_plugins
from framework.registry import BACKBONES, MODELS
from framework.seeding import reseed
from framework.weights.matching import match_weights
from framework.weights.weight_file import Weights, read_weights


def build_model(cfg: Config, classes: Sequence[str] | None = None) -> nn.Module:
    """The model to train, on its device, with MODEL.WEIGHTS or else the backbone's weights.

    Without `classes` or MODEL.NUM_CLASSES, the training set is read to count the classes.
    """
    import_plugins(cfg.PLUGINS)
    if classes is None and not cfg.MODEL.NUM_CLASSES and Component(MODELS, cfg.MODEL).takes("num_classes"):
        classes = build_training_set(cfg).classes
    num_classes = cfg.MODEL.NUM_CLASSES or len(classes or ())
    if not cfg.MODEL.WEIGHTS:
        return construct_model(cfg, num_classes, pretrained=True)

    weights = read_weights(cfg.MODEL.WEIGHTS)
    model = construct_model(cfg, num_classes, pretrained=False)
    match = match_weights(model, weights)
    if match.missing and cfg.MODEL.BACKBONE.WEIGHTS:
        model = construct_model(cfg, num_classes, pretrained=True)
    match.load_into(model, "the model")
    if classes and weights.classes and not match.resized and weights.classes != list(classes):
        logger.warning(f"The head starts as it was trained for other classes: {some_of(weights.classes)}.")
    return model


def build_trained_model(cfg: Config, num_classes: int, weights: Weights) -> nn.Module:
    """The model to evaluate: every one of its tensors comes from `weights`."""
    model = construct_model(cfg, num_classes, pretrained=False)
    match = match_weights(model, weights)
    match.require_whole("Evaluate it with the config and the data that it was trained with.")
    match.load_into(model, "the model")
    return model


def construct_model(cfg: Config, num_classes: int, pretrained: bool) -> nn.Module:
    """`pretrained` loads MODEL.BACKBONE.WEIGHTS, which is wasted where other weights are about to replace them."""
    component = Component(MODELS, cfg.MODEL)
    reseed(cfg.SEED, "model")
    supplied: dict[str, object] = {"num_classes": num_classes}
    if component.takes("backbone") and "backbone" not in component.args:
        supplied["backbone"] = _build_backbone(cfg, pretrained)
    elif cfg.MODEL.BACKBONE.WEIGHTS:
        logger.info(f"MODEL.BACKBONE is not used: {component} takes no backbone.")
    model = component.build(**supplied)
    if not isinstance(model, nn.Module):
        raise UserError(f"{cfg.MODEL.where('NAME')}: {component} gave a {type(model).__name__}, not an nn.Module.")
    # Not model.to(memory_format=...), which fails on a lazy layer, and on a 3D convolution.
    layout = memory_format(cfg)
    for weight in model.parameters():
        if not is_lazy(weight) and weight.ndim == 4:
            weight.data = weight.data.to(memory_format=layout)
    return model.to(choose_device(cfg))


def _build_backbone(cfg: Config, pretrained: bool) -> nn.Module:
    choice = cfg.MODEL.BACKBONE
    backbone = Component(BACKBONES, choice).build()
    if pretrained and choice.WEIGHTS:
        try:
            # With the prefix, the file of a whole model, as a run writes it, serves for its backbone.
            match = match_weights(backbone, read_weights(choice.WEIGHTS), prefix="backbone.")
            match.require_whole(f'Give weights for the backbone {choice.NAME!r}, or "" for random ones.')
        except UserError as error:
            raise UserError(f"{choice.where('WEIGHTS')}: {error}") from None
        match.load_into(backbone, "the backbone")
    return backbone
