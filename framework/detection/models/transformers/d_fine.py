"""D-FINE (Peng and others, 2024), a convolutional real-time DETR that is also trained to denoise boxes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from framework import round_up

from .class_regression import Queries
from .family import (
    Family,
    Fp32Linear,
    Stage,
    added_to,
    plain_queries,
    recording_inputs,
    start_at_prior,
    sum_by_kind,
)

_LOSSES = ("loss_vfl", "loss_bbox", "loss_giou", "loss_fgl", "loss_ddf")
_CONSTANTS = ("model.decoder.up", "model.decoder.reg_scale")
_DENOISING = "model.denoising_class_embed.weight"


class DFine(Family):
    config_changes: ClassVar = {"anchor_image_size": None}  # which would fix the anchors of evaluation to one size
    traces_one_size = True

    def __init__(self, network: Any, background_rows: int) -> None:
        super().__init__(network, background_rows)
        del network.class_embed, network.bbox_embed  # second names of the decoder's own, which no pass calls
        Fp32Linear.replace_last(network.model.decoder.pre_bbox_head.layers)
        start_at_prior([network.model.enc_score_head, *network.model.decoder.class_embed])
        backbone = self.config.backbone_config
        unread = range(max(backbone.out_indices), len(backbone.stage_names) - 1)  # which get no gradient
        self.frozen = [*_CONSTANTS, *(f"model.backbone.model.encoder.stages.{number}.*" for number in unread)]

    def class_tensors(self) -> list[str]:
        parts = ("model.enc_score_head.", "model.decoder.class_embed.", _DENOISING)
        return [name for name in self.network.state_dict() if name.startswith(parts)]

    def adapt_state(self, state: dict[str, Tensor], rows: Sequence[int | None]) -> dict[str, Tensor]:
        adapted = super().adapt_state(state, rows)
        if _DENOISING in adapted:
            adapted[_DENOISING][-1] = state[_DENOISING][-1]  # its one row more, for padding
        return adapted

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        strides = self.config.feat_strides
        least = min(strides) * math.ceil(math.sqrt(self.config.num_queries))  # each query starts from a place
        return round_up(max(height, least), max(strides)), round_up(max(width, least), max(strides))

    def weigh_losses(self, outputs: Any) -> dict[str, Tensor]:
        losses = sum_by_kind(outputs.loss_dict, dict.fromkeys(_LOSSES, 1))  # they come weighted
        # Only denoising reaches the embedding, and the scores of the last layer but one: the auxiliary losses pair
        # each layer's corners with the scores and boxes of the layer before. A batch with no boxes has no denoising.
        unreached = outputs.intermediate_logits.sum(dtype=losses["loss_vfl"].dtype)
        if self.config.num_denoising:
            unreached = unreached + self.network.model.denoising_class_embed.weight.sum()
        return losses | {"loss_vfl": losses["loss_vfl"] + 0 * unreached}

    def stages(self, labels: Sequence[int]) -> list[Stage]:
        model = self.network.model

        def encoder(run: Callable[[], Any]) -> dict[nn.Linear, Queries]:
            with recording_inputs(model.enc_score_head) as inputs:
                boxes = run().enc_outputs_coord_logits[0].sigmoid()
            return {model.enc_score_head: plain_queries(inputs[model.enc_score_head], boxes)}

        def decoder(run: Callable[[], Any]) -> dict[nn.Linear, Queries]:
            outputs, layers = run(), model.decoder.class_embed
            features, boxes = outputs.intermediate_hidden_states[:, 0], outputs.pred_boxes[0]
            last = self.network.eval_idx
            quality = added_to(outputs.logits[0], layers[last], features[last], labels[0])  # of each box
            return {
                layer: Queries(each, boxes, quality, 0 * quality) for layer, each in zip(layers, features, strict=False)
            }

        return [encoder, decoder]  # the encoder's scores choose the decoder's queries
