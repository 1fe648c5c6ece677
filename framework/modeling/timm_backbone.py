"""timm's models as backbones."""

from typing import Any

from torch import nn

from framework.errors import UserError, suggest
from framework.registry import BACKBONES


@BACKBONES.register("timm")
def timm_backbone(name: str, **options: Any) -> nn.Module:
    """Any timm model, up to its pooled features. Other ARGS go to timm.create_model."""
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
    return model
