"""RF-DETR (Robinson and others, 2025), a DETR on a DINOv2 backbone with windowed attention."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework import round_up

from .class_regression import Queries
from .family import (
    Counts,
    Family,
    Fp32Linear,
    Stage,
    plain_queries,
    recording_inputs,
    start_at_prior,
    sum_by_kind,
)

_LARGEST_LOGIT = 15.0  # the loss takes log(1 - sigmoid), which is infinite from 17 in fp32, and from 6.5 in bf16
_VIT = "model.backbone.backbone"


class RfDetr(Family):
    resize = "resize_without_antialiasing"
    traces_one_size = True

    def __init__(self, network: Any, background_rows: int) -> None:
        super().__init__(network, background_rows)
        Fp32Linear.replace_last(network.bbox_embed.layers)
        start_at_prior([network.class_embed, *network.model.enc_out_class_embed])
        vit = self.config.backbone_config
        # These never get a gradient: the token for masked pretraining, and any layer after the last that is read.
        unread = range(max(vit.out_indices), vit.num_hidden_layers)
        self.frozen = [f"{_VIT}.embeddings.mask_token", *(f"{_VIT}.encoder.layer.{number}.*" for number in unread)]
        embeddings = network.get_submodule(f"{_VIT}.embeddings")
        embeddings.interpolate_pos_encoding = functools.partial(_resize_positions, embeddings)
        network.model.backbone.stage_parameters = functools.partial(_stage_parameters, network.model.backbone)

    def class_tensors(self) -> list[str]:
        return [name for name in self.network.state_dict() if "class_embed." in name]

    def canvas(self, height: int, width: int) -> tuple[int, int]:
        """Returns a square of whole windows. On any other shape, transformers silently scrambles the patches."""
        vit = self.config.backbone_config
        least = vit.patch_size * math.ceil(math.sqrt(self.config.num_queries))  # each query starts from a patch
        side = round_up(max(height, width, least), vit.patch_size * vit.num_windows)
        return side, side

    def weigh_losses(self, outputs: Any) -> dict[str, Tensor]:
        config = self.config
        boxes = {"loss_bbox": config.bbox_loss_coefficient, "loss_giou": config.giou_loss_coefficient}
        return sum_by_kind(outputs.loss_dict, {"loss_ce": config.class_loss_coefficient, **boxes})

    def normaliser(self, loss: str, batch: Counts) -> float:
        return max(batch.boxes * self.config.group_detr, 1)

    def applied_normaliser(self, loss: str, own: Counts, everyone: Counts, processes: int) -> float:
        return max(everyone.boxes * self.config.group_detr / processes, 1)

    def limit_logits(self, logits: Tensor) -> Tensor:
        # The gradient is that at the limit, so a logit that is wrongly past it still comes back.
        return logits + (logits.clamp(-4 * _LARGEST_LOGIT, _LARGEST_LOGIT) - logits).detach()

    def stages(self, labels: Sequence[int]) -> list[Stage]:
        from transformers.models.rf_detr.modeling_rf_detr import refine_bboxes

        model = self.network.model

        def encoder(run: Callable[[], Any]) -> dict[nn.Linear, Queries]:
            """Returns the patches as each group of queries sees them. Evaluation runs only the first group."""
            with recording_inputs(model.enc_output[0]) as inputs:
                shape = run().backbone_features.shape[-2:]
            patches = inputs[model.enc_output[0]]
            padding = torch.zeros_like(patches[None, :, 0], dtype=torch.bool)
            proposals = model.gen_encoder_output_proposals(patches[None], padding, [shape])[1][0]
            found = {}
            for group, layer in enumerate(model.enc_out_class_embed):
                features = model.enc_output_norm[group](model.enc_output[group](patches))
                boxes = refine_bboxes(proposals, model.enc_out_bbox_embed[group](features))
                found[layer] = plain_queries(features, boxes)
            return found

        def decoder(run: Callable[[], Any]) -> dict[nn.Linear, Queries]:
            outputs = run()
            return {self.network.class_embed: plain_queries(outputs.last_hidden_state[0], outputs.pred_boxes[0])}

        return [encoder, decoder]  # the encoder's scores choose the decoder's queries


def _resize_positions(embeddings: Any, tokens: Tensor, height: int, width: int) -> Tensor:
    """Returns the position embeddings for an image. ONNX cannot resize them as PyTorch does, so a trace multiplies."""
    if not torch.jit.is_tracing():
        return type(embeddings).interpolate_pos_encoding(embeddings, tokens, height, width)
    table = embeddings.position_embeddings
    side = math.isqrt(int(table.shape[1]) - 1)
    # Worked out in another thread, which the trace does not record.
    with ThreadPoolExecutor(1) as thread:
        matrix = thread.submit(_resizing_matrix, side, int(height) // embeddings.patch_size).result()
    grid = matrix @ table[0, 1:].T.reshape(-1, side, side) @ matrix.T
    return torch.cat([table[:, :1], grid.flatten(1).T[None]], 1)


def _resizing_matrix(old: int, new: int) -> Tensor:
    """Returns the (new, old) matrix that resizes along one axis."""
    return functional.interpolate(torch.eye(old)[None, None], (new, old), mode="bicubic", antialias=True)[0, 0]


def _stage_parameters(backbone: Any) -> list[list[nn.Parameter]]:
    """Returns the ViT's layers for SOLVER.LAYER_DECAY. Its last norm and the projector count as the top."""
    vit = backbone.backbone
    return [list(layer.parameters()) for layer in (vit.embeddings, *vit.encoder.layer)]
