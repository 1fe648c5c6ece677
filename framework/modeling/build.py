"""Building a model from a config, with its first weights."""

from typing import Any

from torch import nn

from framework.config.declared import Part, declared_keys
from framework.config.node import Config
from framework.config.open_keys import FOUND, settle
from framework.config.values import plain
from framework.errors import UserError
from framework.modeling.backbones.freezing import freeze
from framework.modeling.backbones.stem import adapt_stem
from framework.modeling.parallelize import prepare_model
from framework.registry import BACKBONES, MODELS
from framework.registry.component import Component
from framework.registry.recorded_config import changed_plugin_keys, keys_taken
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state, reseed
from framework.tasks.build import build_task
from framework.tasks.task import Task
from framework.tasks.vocabulary import Vocabulary
from framework.weights.matching import match_weights
from framework.weights.starting import StartingWeights
from framework.weights.weight_file import Weights


def needs_training_set(cfg: Config, has_classes: bool) -> bool:
    """Tells whether the model takes something that only the training set can give: classes, keypoints or fields."""
    model, task = Component(MODELS, cfg.MODEL), build_task(cfg)
    needs_classes = model.takes("classes") or (model.takes("num_classes") and not cfg.MODEL.NUM_CLASSES)
    needs_keypoints = "keypoints" in task.fields and model.takes("num_keypoints")
    return (needs_classes and not has_classes) or needs_keypoints or bool(task.object_fields)


def build_starting_model(cfg: Config, vocabulary: Vocabulary, starting: StartingWeights | None = None) -> nn.Module:
    """Returns the model with the weights that training starts from."""
    return prepare_model(cfg, load_starting_model(cfg, vocabulary, starting or StartingWeights(cfg)))


def load_starting_model(cfg: Config, vocabulary: Vocabulary, starting: StartingWeights) -> nn.Module:
    """Returns that model on the CPU, before `prepare_model`."""
    if not (weights := starting.model):
        return construct_model(cfg, vocabulary, starting)

    saved = weights.architecture
    model = construct_model(cfg, vocabulary, architecture=saved)
    match = match_weights(model, weights)
    backbone = "backbone." if isinstance(getattr(model, "backbone", None), nn.Module) else ""
    if cfg.MODEL.BACKBONE.WEIGHTS and any(name.startswith(backbone) for name in match.missing):
        model = construct_model(cfg, vocabulary, starting, saved)
    from framework.modeling.head_transfer import match_by_name

    match = match_by_name(match, model, weights.vocabulary, vocabulary, lambda names: _probe(cfg, names, saved))
    match.load_into(model, "the model")
    return model


def build_blank_model(cfg: Config, vocabulary: Vocabulary, architecture: Any = None) -> nn.Module:
    """Returns the model that a checkpoint is about to fill."""
    return prepare_model(cfg, construct_model(cfg, vocabulary, architecture=architecture))


def build_trained_model(cfg: Config, vocabulary: Vocabulary, weights: Weights) -> nn.Module:
    """Returns the model to evaluate: every one of its tensors comes from `weights`."""
    cfg = _with_settings(cfg, weights)
    model = construct_model(cfg, vocabulary, architecture=weights.architecture)
    match = match_weights(model, weights)
    match.require_complete("Evaluate it with the config and the data that it was trained with.")
    match.load_into(model, "the model")
    return prepare_model(cfg, model)


def construct_model(
    cfg: Config, vocabulary: Vocabulary, pretrained: StartingWeights | None = None, architecture: Any = None
) -> nn.Module:
    """Builds the model on the CPU. Its backbone gets MODEL.BACKBONE.WEIGHTS from `pretrained`, if that is given.

    `architecture` is what the model's `describe_architecture` gave when its weights were saved.
    """
    if architecture:
        cfg = cfg.thawed()
        for name in getattr(Component(MODELS, cfg.MODEL).entry.target, "starting_args", ()):
            cfg.MODEL.ARGS.pop(name, None)  # it is not needed, and a weight file may have masked its path
    component = Component(MODELS, cfg.MODEL)
    component.check_args()
    reseed(cfg.SEED, "model")
    supplied: dict[str, object] = {
        "architecture": architecture,
        "num_classes": cfg.MODEL.NUM_CLASSES or len(vocabulary.classes),
        "classes": vocabulary.classes,
        "num_keypoints": len(vocabulary.keypoints) or None,
        "object_fields": dict(vocabulary.object_fields),
        **_parts_left_out(cfg, component),
    }
    component.check_parts(cfg, supplied)  # before the backbone's weights are downloaded
    if component.takes("backbone") and "backbone" not in component.args:
        supplied["backbone"] = _build_backbone(cfg, pretrained)
    elif cfg.MODEL.BACKBONE.WEIGHTS:
        logger.info(f"MODEL.BACKBONE is not used: {component} takes no backbone.")
    model = component.build(cfg, **supplied)
    if not isinstance(model, nn.Module):
        raise UserError(f"{cfg.MODEL.where('NAME')}: {component} gave a {type(model).__name__}, not an nn.Module.")
    if cfg.INPUT.BAND_RANGES and "backbone" not in supplied:
        adapt_stem(model, len(cfg.INPUT.BAND_RANGES))
    return model


def settle_task_keys(cfg: Config, task: Task) -> None:
    """Writes the values that the task chooses for its open keys into the config, where they are None."""
    for key, value in task.settle_keys(lambda: _probe(cfg, task.vocabulary, None, cfg.MODEL.NUM_CLASSES)).items():
        if cfg.at(key) is None:
            settle(cfg, key, value, FOUND)


def _with_settings(cfg: Config, weights: Weights) -> Config:
    """Returns the config with the settings that another library's tensors imply, for the parts that the model has."""
    model, cfg = Component(MODELS, cfg.MODEL), cfg.thawed()
    for key, value in weights.settings.items():
        if any(f"{key}.".startswith(f"{part}.") for part in model.signature.parts.values()):
            cfg.merge_from_list([key, value])
    return cfg


def _probe(cfg: Config, vocabulary: Vocabulary, architecture: Any, num_classes: int = 0) -> nn.Module:
    """Builds the model for some names, only to see its parts and their shapes."""
    cfg = cfg.thawed()
    cfg.MODEL.NUM_CLASSES = num_classes
    with preserve_random_state():
        return construct_model(cfg, vocabulary, architecture=architecture)


def _parts_left_out(cfg: Config, model: Component) -> dict[str, None]:
    """Returns the model's parameters whose parts are switched off, and warns of chosen parts that nothing takes."""
    fields, taken = build_task(cfg).fields, keys_taken(cfg)
    parts = {key: part for key, part in declared_keys("MODEL.").items() if isinstance(part, Part)}
    off = {key for key, part in parts.items() if part.for_field and part.for_field not in fields}
    changed = changed_plugin_keys(cfg)
    idle = [key for key in changed if key in parts and (key in off or key not in taken)]
    if unused := [key for key in idle if not _spells_out_default(cfg, key, parts[key], changed)]:
        logger.warning(f"{model} has no use for {', '.join(unused)}.")
    return {name: None for name, key in model.signature.parts.items() if key in off}


def _spells_out_default(cfg: Config, key: str, part: Part, changed: list[str]) -> bool:
    """Tells whether a part only lists the defaults of its default's ARGS, as a run's stored config does."""
    if [each for each in changed if each.startswith(f"{key}.")] != [f"{key}.ARGS"]:
        return False
    choice = cfg.at(key)
    return plain(choice.ARGS).items() <= Component(part.registry, choice).signature.defaults().items()


def _is_changed_after_weights(backbone: Config) -> bool:
    """Tells whether its WEIGHTS come from a file, and its NAME or ARGS from elsewhere."""
    file = backbone.file_of("WEIGHTS")
    return bool(file) and any(backbone.file_of(key) not in (file, None) for key in ("NAME", "ARGS"))


def _build_backbone(cfg: Config, pretrained: StartingWeights | None) -> nn.Module:
    choice = cfg.MODEL.BACKBONE
    component = Component(BACKBONES, choice)
    backbone = component.build(cfg)
    stem = adapt_stem(backbone, len(cfg.INPUT.BAND_RANGES)) if cfg.INPUT.BAND_RANGES else []
    if pretrained and choice.WEIGHTS:
        weights = None
        try:
            weights = pretrained.backbone
            assert weights
            # With the prefix, the file of a whole model, as a run writes it, serves for its backbone.
            match = match_weights(backbone, weights, prefix="backbone.")
            match.require_complete(f'Give weights for the backbone {choice.NAME!r}, or "" for random ones.')
        except UserError as error:
            is_left_over = weights and _is_changed_after_weights(choice)
            cause = " The backbone was changed, but WEIGHTS is still the old backbone's." if is_left_over else ""
            raise UserError(f"{choice.where('WEIGHTS')}: {error}{cause}") from None
        match.load_into(backbone, "the backbone")
    declared = component.entry.options["loads_weights"]  # None if it does not say, so it may
    loads_own = declared(component.args) if callable(declared) else declared is not False
    is_random = not (choice.WEIGHTS or cfg.MODEL.WEIGHTS or loads_own)
    if (choice.FREEZE_AT or choice.FROZEN_BN) and pretrained and is_random:
        logger.warning(
            "Parts of the backbone are frozen at random values. To train it from scratch, set "
            "MODEL.BACKBONE.FREEZE_AT 0 and MODEL.BACKBONE.FROZEN_BN false."
        )
    freeze(backbone, choice.FREEZE_AT, choice.FROZEN_BN)
    if any(weight.requires_grad for weight in backbone.parameters()):
        for weight in stem:  # it has to learn to tell apart the bands that share a colour's filters
            weight.requires_grad_()
    return backbone
