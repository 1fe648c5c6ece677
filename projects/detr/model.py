"""DETR from Hugging Face transformers, as a Visionrig model."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from framework import MODELS, ImageBatch, UserError

Objects = dict[str, Tensor]


class ClassHead(nn.Linear):
    """A logit for each of the data's classes, from its row of the trained layer if it has one, and one for "no object".

    The trained classes that the data lacks count as no object. Dropped, their share would go to the others.
    """

    def __init__(self, trained: nn.Linear, rows: list[int | None]) -> None:
        others = [row for row in range(trained.out_features) if row not in rows]
        super().__init__(trained.in_features, len(rows) + len(others))
        self._classes = len(rows)
        with torch.no_grad():
            for place, row in enumerate([*rows, *others]):
                if row is not None:
                    self.weight[place], self.bias[place] = trained.weight[row], trained.bias[row]

    def forward(self, features: Tensor) -> Tensor:
        classes, others = super().forward(features).tensor_split([self._classes], -1)
        return torch.cat([classes, others.logsumexp(-1, keepdim=True)], -1)


@MODELS.register("detr", task="detection", channels_last=True)
class Detr(nn.Module):
    """DETR from the Hugging Face Hub or a folder. Classes that it knows by name keep their trained outputs."""

    def __init__(
        self, classes: Sequence[str], pretrained: str = "facebook/detr-resnet-50", detections_per_image: int = 100
    ) -> None:
        super().__init__()
        if missing := [name for name in ("transformers", "timm", "scipy") if find_spec(name) is None]:
            raise UserError(f"DETR needs more packages: pip install {' '.join(missing)}")
        from transformers import DetrForObjectDetection

        try:
            self.detr = DetrForObjectDetection.from_pretrained(pretrained)
        except (OSError, ValueError) as error:
            raise UserError(f"MODEL.ARGS.pretrained: {pretrained} cannot be loaded. {error}") from None
        self._limit = detections_per_image
        known = {name.casefold(): int(row) for row, name in (self.detr.config.id2label or {}).items()}
        if new := [name for name in classes if name.casefold() not in known]:
            logging.getLogger("visionrig").warning(f"{pretrained} has not learnt {len(new)} classes, as {new[:10]}.")
        rows = [known.get(name.casefold()) for name in classes]
        self.detr.class_labels_classifier = ClassHead(self.detr.class_labels_classifier, rows)
        self.detr.config.id2label = dict(enumerate(classes))

    def forward(self, images: ImageBatch, targets: list[Objects] | None = None) -> Objects | list[Objects]:
        pixel_mask = torch.zeros_like(images.tensors[:, 0], dtype=torch.int64)
        for mask, (height, width) in zip(pixel_mask, images.sizes, strict=True):
            mask[:height, :width] = 1
        # DETR's boxes are a centre and a size, as fractions of the image without its padding.
        scales = torch.tensor([size[::-1] * 2 for size in images.sizes], device=pixel_mask.device)
        if self.training and targets is not None:
            labels = [
                {"class_labels": target["labels"], "boxes": box_convert(target["boxes"] / scale, "xyxy", "cxcywh")}
                for target, scale in zip(targets, scales, strict=True)
            ]
            return {"loss_detr": self.detr(images.tensors, pixel_mask, labels=labels).loss}

        outputs = self.detr(images.tensors, pixel_mask)
        scores, classes = outputs.logits.float().softmax(-1)[..., :-1].max(-1)
        boxes = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy") * scales[:, None]
        best = scores.argsort(dim=1, descending=True)[:, : self._limit]
        return [
            {"boxes": boxes[place, kept], "labels": classes[place, kept], "scores": scores[place, kept]}
            for place, kept in enumerate(best)
        ]
