"""The rules by which a classifier's run is planned. docs/plan.md explains them."""

import math

import numpy as np

from framework import Plan, Survey, Wanted

_LEAST_SIDE = 64  # under it, a ResNet's last map would be a single cell
_SIDE, _GPU_SIDE = 160, 224
_BATCH, _PIXELS = 32, 32 * 160 * 160  # a step of as many pixels takes about as long as a small detector's
_MOST_STRETCH = 4  # of the input's long side, against its short one


def plan_classification(survey: Survey) -> Plan | None:
    """Returns the plan for data with labels of whole images. That includes MNIST and CIFAR, which have no layout."""
    if survey.layout and survey.layout.has_objects:
        return None
    if survey.layout and _has_several_labels(survey):
        plan = Plan("multi_label_r18", "Some images have several classes.")
    else:
        plan = Plan("classify_r18", "Each image has one class.")
    _plan_training(plan, survey)
    return plan


def _has_several_labels(survey: Survey) -> bool:
    """Tells whether any training image has more than one class."""
    data = survey.read(Wanted(shapes=False))
    pairs = np.unique(np.stack([data.index.owners(), data.truth.labels]), axis=1)
    return len(np.unique(pairs[0])) < pairs.shape[1]


def _plan_training(plan: Plan, survey: Survey) -> None:
    """Sets the input's size, the augmentation, the batch and the length."""
    dataset = survey.training_set(plan)
    height, width = np.median(survey.image_sizes(dataset), axis=0).tolist()
    side = min(max(math.sqrt(height * width), _LEAST_SIDE), _GPU_SIDE if survey.has_gpu else _SIDE)
    stretch = math.sqrt(min(max(height / width, 1 / _MOST_STRETCH), _MOST_STRETCH))
    size = [max(round(each / 32), 1) * 32 for each in (side * stretch, side / stretch)]
    plan.set("INPUT.SIZE", size, f"The usual image is {width:.0f} wide and {height:.0f} high.")
    is_tiny = math.sqrt(height * width) <= _LEAST_SIDE
    if (is_text := survey.are_characters(dataset.classes)) or is_tiny:
        area = {"stretch": True, "min_area": 0.7}
        transforms = [{"NAME": "random_resized_crop", "ARGS": area}, *([] if is_text else ["flip"])]
        reason = "No flips: the classes look like characters." if is_text else "The images are tiny."
        plan.set("INPUT.TRAIN_TRANSFORMS", transforms, f"{reason} A crop keeps most of an image.")
    batch = _BATCH * (2 if is_tiny else 1)
    plan.set_length(len(dataset), batch, survey.has_gpu, max(batch * math.prod(size) / _PIXELS, 0.5))
