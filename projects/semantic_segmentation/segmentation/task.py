"""The task of giving every pixel a class."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision import tv_tensors

from framework import TASKS, InverseTransform, SampleInfo, Task, UserError

IGNORED = 255  # the label of pixels that count in neither the loss nor the results

Sample = tuple[Tensor, Any]
Records = list[dict[str, Any]]


@TASKS.register("semantic_segmentation")
class SemanticSegmentation(Task):
    """Gives every pixel a class. A dataset's target is an (H, W) uint8 tensor of labels.

    In training the model gets those as (N, H, W). In evaluation it returns (N, K, h, w) logits that span its input, at
    any stride. Evaluators get lists with a dict for each image, in the image's original size: the predicted `labels`
    with their softmax `scores`, and the true `labels`.
    """

    evaluators = ("mean_iou",)
    needs_classes = True
    has_spatial_targets = True
    overfit_unit = "pixels right"

    def relabel(self, target: Tensor, label_map: Tensor) -> Tensor:
        table = torch.full((256,), IGNORED, dtype=torch.uint8)
        table[: len(label_map)] = label_map.where(label_map >= 0, IGNORED)
        if isinstance(target, tv_tensors.Mask):  # in a flip, where the labels are shifted as below
            return tv_tensors.Mask(table[(target - 1).long()] + 1)
        return table[target.long()]

    def batch_groups(self, sizes: Callable[[], list[Any]], training: bool) -> list[Any] | None:
        """In evaluation only images of one size share a batch, so that no result depends on padding."""
        return None if training else sizes()

    def before_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        image, labels = sample
        if info.mode != "train":
            return image, InverseTransform.probe(info.size)
        # Transforms pad a mask with 0. Adding 1 wraps IGNORED round to 0, so that padding comes out as IGNORED.
        return image, tv_tensors.Mask(labels + 1)

    def after_transforms(self, sample: Sample, info: SampleInfo) -> Sample:
        image, target = sample
        if info.mode == "train":
            return image, target.as_subclass(Tensor) - 1
        labels = info.target if info.label_map is None else self.relabel(info.target, info.label_map)
        return image, {"inverse": InverseTransform.from_probe(target, info.size), "labels": labels}

    def collate(self, samples: Sequence[Sample], training: bool) -> tuple[Any, Any]:
        """Pads the images to one size, at the right and the bottom."""
        height, width = (max(image.shape[axis] for image, _ in samples) for axis in (1, 2))

        def pad(pixels: Tensor, value: int) -> Tensor:
            return functional.pad(pixels, [0, width - pixels.shape[-1], 0, height - pixels.shape[-2]], value=value)

        if isinstance(samples[0][1], Tensor):
            return super().collate([(pad(image, 0), pad(labels, IGNORED)) for image, labels in samples], training)
        images, _ = super().collate([(pad(image, 0), 0) for image, _ in samples], training)
        return images, [target for _, target in samples]

    def postprocess(self, outputs: Any, images: Tensor, targets: Records) -> tuple[Records, Records]:
        """Resamples each image's class probabilities to its original size, and picks each pixel's likeliest."""
        if not isinstance(outputs, Tensor) or outputs.ndim != 4 or outputs.shape[1] != len(self.classes):
            raise UserError(f"In evaluation the model returns logits of the shape (N, {len(self.classes)}, h, w).")
        if outputs.isnan().any():
            raise FloatingPointError("The model's logits are NaN in evaluation.")
        predictions = []
        for logits, target in zip(outputs, targets, strict=True):
            scores, labels = target["inverse"].maps(logits.float().softmax(0), images.shape[-2:]).max(0)
            predictions.append({"labels": labels.byte(), "scores": scores})
        return super().postprocess(predictions, images, [{"labels": target["labels"]} for target in targets])

    def to_records(self, predictions: Records, threshold: float) -> list[Records]:
        """Returns a record for each class in an image: its pixels as `mask`, and their mean probability as `score`."""
        records = []
        for found in predictions:
            regions = self.target_to_records(found["labels"])
            scored = [region | {"score": found["scores"][region["mask"]].mean().item()} for region in regions]
            records.append(sorted(scored, key=lambda region: -region["score"]))
        return records

    def target_to_records(self, target: Tensor) -> Records:
        labels = [label for label in target.unique().tolist() if label != IGNORED]
        return [{"label": self.classes[label], "mask": target == label} for label in labels]

    def draw(self, image: Image.Image, records: Records, scale: float, threshold: float) -> Image.Image:
        """Leaves a class that is called `background` as it is."""
        return super().draw(image, [each for each in records if each["label"] != "background"], scale, threshold)

    def to_mask_image(self, records: Records) -> Image.Image:
        """Returns a palette image whose indices are the labels, as the dataset reads them."""
        labels = np.zeros(records[0]["mask"]["size"], np.uint8)
        for record in records:
            labels[np.asarray(record["mask"])] = self.classes.index(record["label"])
        image = Image.fromarray(labels)
        image.putpalette([label * step % 256 for label in range(256) for step in (97, 157, 211)])
        return image

    def count_correct(self, predictions: Records, targets: Records) -> tuple[int, int]:
        found, true = (torch.cat([each["labels"].flatten() for each in side]) for side in (predictions, targets))
        return int((found == true).sum()), int((true != IGNORED).sum())
