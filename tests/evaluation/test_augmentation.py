"""Test-time augmentation, and the geometry of views."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import ops

from framework import MODELS, TASKS, Predictor, Task, UserError, make_data_loader, train
from framework.detection.predict.views import fuse_detections
from tests.block_files import CORNERS, edit_blocks
from tests.photos import write_photos
from tests.runs import config, final_weights, sabotage

AUGMENTED = ("TEST.AUG", {"ENABLED": True, "MIN_SIZES": [96, 128]})


def test_a_detector_that_is_right_in_every_view_stays_right(blocks):
    sizes = ("INPUT.MIN_SIZE_TEST", 200, "TEST.AUG", {"ENABLED": True, "MIN_SIZES": [300, 400]})
    scores = train(blocks("MODEL.NAME", "colour_finder", *sizes))
    assert [scores[f"{kind}/AP"] for kind in ("bbox", "segm", "keypoints")] == pytest.approx([100] * 3)


def test_a_detection_that_only_the_mirror_finds_is_mirrored_back_with_its_class_mask_and_keypoints(blocks):
    @MODELS.register("mirror_finder", task="detection", masks=True, keypoints=True)
    class MirrorFinder(MODELS.get("colour_finder")):
        def __init__(self):
            super().__init__(["green", "red"])  # what is the left hand in a mirror is the right one

        def find(self, image):
            found = super().find(image)
            return {key: rows[found["boxes"][:, 0] > image.shape[2] / 2] for key, rows in found.items()}

    def as_hands(document):
        document["categories"] = document["categories"][:2]
        document["annotations"] = [each for each in document["annotations"] if each["category_id"] != 9]
        for category, name in zip(document["categories"], ("left hand", "right hand"), strict=True):
            category["name"] = name

    for split in ("train", "val"):
        edit_blocks(split, as_hands)
    train(blocks("MODEL.NAME", "mirror_finder", "INPUT.MIN_SIZE_TEST", 100, "DATASETS.TEST", []))
    pixels = np.zeros((100, 210, 3), np.uint8)
    pixels[20:60, 10:30, 0] = pixels[50:60, 10:70, 0] = 255  # an L
    weights = "output/blocks/model_final.pth"
    assert Predictor(weights)(pixels) == []
    (found,) = Predictor(weights, overrides=["TEST.AUG.ENABLED", True])(pixels)
    assert (found["label"], found["box"], found["score"]) == ("left hand", [10, 20, 70, 60], pytest.approx(0.45))
    assert np.array_equal(np.asarray(found["mask"]), pixels[..., 0] > 0)
    points = dict(zip(CORNERS, found["keypoints"], strict=True))
    assert points["top_left"][0] < 15 < 65 < points["top_right"][0]


def test_fusion_weighs_boxes_by_score_and_takes_one_detection_from_each_view():
    def view(boxes, scores, labels):
        return {"boxes": torch.tensor(boxes).float(), "scores": torch.tensor(scores), "labels": torch.tensor(labels)}

    first = view([[0, 0, 10, 10], [0, 0, 10, 11]], [0.6, 0.1], [0, 0]) | {"side": ["left", "other"]}
    second = view([[1, 0, 11, 10], [0, 0, 10, 10]], [0.9, 0.4], [0, 1]) | {"side": ["right", "alone"]}
    fused = fuse_detections([first, second], [False, True])
    assert fused["scores"].tolist() == pytest.approx([0.75, 0.2, 0.05])
    assert fused["boxes"][0].tolist() == pytest.approx([0.6, 0, 10.6, 10])
    assert (fused["labels"].tolist(), fused["side"]) == ([0, 1, 0], ["left", "alone", "other"])


def test_a_classifier_gets_the_mean_logits_of_all_views_in_predict_and_in_evaluation():
    write_photos()
    brief = ("MODEL.BACKBONE.WEIGHTS", "", "SOLVER.MAX_ITER", 1, "SOLVER.PRECISION", "fp32", "INPUT.SIZE", 32)
    augmented = ("TEST.AUG", {"ENABLED": True, "MIN_SIZES": [32, 48]})
    scores = train(config("classify_r18", "DATASETS.ROOT", "photos", "DATASETS.HOLDOUT", 0, *brief, *augmented))
    weights, files = "output/classify_r18/model_final.pth", sorted(Path("photos").rglob("*.jpg"))
    predictor = Predictor(weights)
    plain = [Predictor(weights, overrides=["TEST.AUG.ENABLED", False], size=size) for size in (32, 48)]

    def shares(records):
        return np.array([each["score"] for each in sorted(records, key=lambda each: each["label"])])

    image = Image.open(files[0]).convert("RGB")
    views = [shares(each(view)) for each in plain for view in (image, image.transpose(Image.FLIP_LEFT_RIGHT))]
    expected = torch.tensor(np.log(views).mean(0)).softmax(0)
    np.testing.assert_allclose(shares(predictor(image)), expected, atol=1e-4)
    tested = [file for file in files if "val" in file.parts] or files
    right = [shares(predictor(file))[predictor.classes.index(file.parent.name)] for file in tested]
    assert scores["loss"] == pytest.approx(-np.log(right).mean(), abs=1e-4)


def test_a_run_with_augmented_evaluations_resumes_bit_for_bit(blocks):
    common = (*AUGMENTED, "SOLVER.CHECKPOINT_PERIOD", 2, "TEST.EVAL_PERIOD", 2, "MODEL.ARGS.score_threshold", 0)
    train(blocks(*common, "OUTPUT_DIR", "whole"))
    failing_once = blocks(*common, *sabotage("raise", 4, marker="failed"))
    with pytest.raises(ZeroDivisionError):
        train(failing_once)
    train(failing_once)
    torch.testing.assert_close(final_weights("output/blocks"), final_weights("whole"), rtol=0, atol=0)
    resumed, whole = (json.loads(Path(run, "detections_bbox.json").read_text()) for run in ("output/blocks", "whole"))
    assert resumed == whole != []


def test_a_task_that_cannot_merge_views_is_refused_before_training(toy):
    TASKS.register("plain")(type("Plain", (Task,), {"evaluators": ["accuracy"]}))
    MODELS.register("plain_net", task="plain")(type("PlainNet", (MODELS.get("toy_net"),), {}))
    with pytest.raises(UserError, match="has no method `merge_views`"):
        train(toy("MODEL.NAME", "plain_net", "TEST.AUG.ENABLED", True))


@pytest.mark.parametrize("static", [False, True])
def test_a_box_is_mapped_from_one_view_to_where_its_pixels_are_in_another(blocks, static):
    Path("loose").mkdir()
    pixels = np.zeros((120, 160, 3), np.uint8)
    pixels[50:80, 55:85] = 255
    Image.fromarray(pixels).save("loose/a.png")
    each = [["flip", "resize_short_side"], [{"NAME": "crop", "ARGS": {"min_fraction": 0.8}}, "shift", "flip"]]
    stream = {
        "DATASETS": [{"NAME": "unlabelled", "ARGS": {"images": "loose"}}],
        "TRANSFORMS": [{"NAME": "views", "ARGS": {"each": each, "geometry": True}}],
    }
    flips = set()
    for batch in make_data_loader(blocks("DATASETS.STREAMS.loose", stream, "MODEL.STATIC_SHAPES", static)):
        views, geometries = batch.streams["loose"]
        for number, (weak, strong) in enumerate(geometries):
            seen = [ops.masks_to_boxes(view.tensors[number, :1] > 127) + torch.tensor([0, 0, 1, 1]) for view in views]
            torch.testing.assert_close(weak.boxes_in(strong, seen[0]), seen[1], atol=1.1, rtol=0)
            flips.add((weak.scale[0] < 0, strong.scale[0] < 0))
    assert len(flips) >= 3
