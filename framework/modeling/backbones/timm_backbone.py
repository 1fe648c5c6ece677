"""timm's models as backbones."""

import functools
import importlib.util
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from framework.errors import UserError, suggest
from framework.registry import BACKBONES
from framework.weights.pixel_statistics import Statistics, parse_statistics


def _loads_weights(args: dict[str, Any]) -> bool:
    return bool(args.get("pretrained") or args.get("checkpoint_path"))


def _pixel_statistics(args: dict[str, Any], weights: str) -> Statistics | None:
    """Looks up the mean and standard deviation of timm's own pretrained weights, which needs no download."""
    is_timms = weights.startswith("hf://timm/") if weights else args.get("pretrained")
    if not (is_timms and importlib.util.find_spec("timm")):
        return None
    import timm

    with suppress(RuntimeError):  # a name that timm does not know
        if known := timm.get_pretrained_cfg(weights.split("/")[3].partition("@")[0] if weights else args["name"]):
            return parse_statistics(known.to_dict())
    return None


@BACKBONES.register("timm", loads_weights=_loads_weights, pixel_statistics=_pixel_statistics)
def timm_backbone(name: str, **options: Any) -> nn.Module:
    """Any timm model, up to its pooled features or its feature maps. Other ARGS go to timm.create_model."""
    try:
        import timm
    except ModuleNotFoundError as error:
        if error.name != "timm":
            raise
        raise UserError("The backbone `timm` needs the timm package: pip install timm") from None
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    try:
        model: Any = timm.create_model(name, num_classes=0, **options)
    except (TypeError, RuntimeError) as error:
        raise UserError(f"MODEL.BACKBONE.ARGS: timm cannot make {name!r} from them: {error}") from None
    model.out_channels = getattr(model, "head_hidden_size", model.num_features)
    model.head_name = model.pretrained_cfg.get("classifier")
    first = model.pretrained_cfg.get("first_conv") or ()
    model.stem_names = [first] if isinstance(first, str) else first
    model.feature_maps = functools.partial(_feature_maps, model)
    model.stage_parameters = functools.partial(_stage_parameters, model)
    return model


def _feature_maps(model: Any, images: Tensor) -> list[Tensor]:
    """Returns the model's feature maps. timm's `features_only` would rename layers, so no weight file would fit."""
    if hasattr(model, "forward_intermediates"):
        return model.forward_intermediates(images, norm=True, output_fmt="NCHW", intermediates_only=True)
    maps: list[Tensor] = []
    with ExitStack() as hooks:
        for feature in model.feature_info:
            layer = model.get_submodule(feature["module"])
            hooks.enter_context(layer.register_forward_hook(lambda layer, inputs, output: maps.append(output)))
        model.forward_features(images)
    return maps


def _stage_parameters(model: Any) -> list[list[nn.Parameter]]:
    from timm.models import group_parameters

    stages = group_parameters(model, model.group_matcher(coarse=True)).values()
    return [[model.get_parameter(name) for name in names] for names in stages]
