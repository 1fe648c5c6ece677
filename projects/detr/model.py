"""DETR from Hugging Face transformers, as a Visionrig model."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from framework import MODELS, ImageBatch, UserError

Objects = dict[str, Tensor]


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
        self._take_classes(classes)

    @torch.no_grad()
    def _take_classes(self, classes: Sequence[str]) -> None:
        config, trained = self.detr.config, self.detr.class_labels_classifier
        rows = {name.casefold(): int(row) for row, name in (config.id2label or {}).items()}
        head = nn.Linear(trained.in_features, len(classes) + 1)
        # The last output is "no object".
        for label, row in enumerate([*(rows.get(name.casefold()) for name in classes), -1]):
            if row is not None:
                head.weight[label], head.bias[label] = trained.weight[row], trained.bias[row]
        self.detr.class_labels_classifier = head
        config.id2label = dict(enumerate(classes))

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
