import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import EVALUATORS, UserError, rle, train
from framework.data.build import make_test_mapper, make_training_mapper
from framework.data.datasets.build import build_training_set
from framework.resolve import resolve_config
from tests.oriented.bars import CLASSES, LAYOUTS, SCENES, bars, corners, draw, iou, outlines, write_bars


def ground_truth(cfg):
    """The training set, and each image's objects as evaluators get them."""
    dataset = build_training_set(cfg := resolve_config(cfg))
    truths = (make_test_mapper(cfg, dataset.task)(dataset, index)[1].truth for index in range(len(dataset)))
    return dataset, [{k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in t.items()} for t in truths]


def score(dataset, truths, change=lambda corners: corners):
    evaluator = EVALUATORS.get("oriented")(dataset, dataset.task, Path(), ())
    found = [
        {"corners": change(each["corners"].float()), "scores": torch.ones(len(each["labels"]))}
        | {key: each[key] for key in ("boxes", "labels")}
        for each in truths
    ]
    evaluator.process(found, truths)
    return evaluator.compute()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_turned_boxes_which_score_100_against_themselves(layout, caplog):
    write_bars(layout)
    dataset, truths = ground_truth(bars())
    for truth, scene in zip(truths, SCENES, strict=True):
        assert [dataset.classes[label] for label in truth["labels"]] == [name for name, *_ in scene]
        for found, (_, *box) in zip(truth["corners"], scene, strict=True):
            assert iou(found, corners(*box)) > 0.9999
    results = score(dataset, truths)
    assert (next(iter(results)), results["obb/AP"], results["obb/F1"]) == ("obb/AP", 100, 100)
    assert "upright" not in caplog.text
    assert "no mask" not in caplog.text


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["drone", "sachets", "fruits_nuts"])
def test_real_ground_truth_scores_100_against_itself(real_data, name):
    assert score(*ground_truth(bars("DATASETS.ROOT", real_data / name)))["obb/AP"] == 100


def test_a_wrong_angle_costs_what_the_iou_says_and_the_upright_score_nothing():
    write_bars(scenes=[[("red", 80, 60, 60, 60, 22.5)]])
    # Mirrored about its centre, the square is 45° off. They share an octagon.
    results = score(*ground_truth(bars()), lambda corners: (torch.tensor([160, 0]) - corners).abs().flip(1))
    reached = sum(threshold < 1 / math.sqrt(2) for threshold in np.arange(0.5, 1, 0.05))
    assert (results["obb/AP"], results["obb/AP75"], results["bbox/AP"]) == (10 * reached, 0, 100)
    (written,) = json.loads(Path("detections_obb.json").read_text())
    assert iou(corners(*written["obb"][:4], math.degrees(written["obb"][4])), corners(80, 60, 60, 60, -22.5)) > 0.999


def test_a_difficult_object_counts_neither_way():
    write_bars("dota", SCENES[:1])
    file = Path("bars/labelTxt/0.txt")
    file.write_text(file.read_text().replace("red 0", "red 1"))
    results = score(*ground_truth(bars()))
    assert (results["obb/AP"], results["obb/AP-red"], results["obb/precision"]) == (100, None, 100)


def test_a_mask_gives_the_rectangle_round_its_pixels_and_an_empty_one_its_box():
    write_bars("cvat as coco", [[("red", 80, 60, 90, 40, 0), ("blue", 20, 20, 10, 8, 0)]])
    document = json.loads(Path("bars/annotations.json").read_text())
    pixels = np.asarray(draw([("red", 80, 60, 80, 30, 15)]))[..., 0] > 127
    for record, mask in zip(document["annotations"], (pixels, pixels & False), strict=True):
        record["segmentation"] = rle.encode(np.asfortranarray(mask, np.uint8))
    Path("bars/annotations.json").write_text(json.dumps(document))
    ((masked, empty),) = (each["corners"] for each in ground_truth(bars())[1])
    assert iou(masked, corners(80, 60, 80, 30, 15)) > 0.93
    assert iou(empty, corners(20, 20, 10, 8, 0)) == pytest.approx(1)


TRANSFORMS = {
    "flip and resize": ["resize_short_side", "flip"],
    "stretch": ["resize"],
    "crop": [{"NAME": "crop", "ARGS": {"min_fraction": 0.5}}, "flip", "zoom_out"],
    "rotate": [{"NAME": "rotate", "ARGS": {"p": 1}}, "flip", "rotate"],
    "crop and rotate": ["crop", {"NAME": "rotate", "ARGS": {"p": 1}}],
    "jitter": [{"NAME": "large_scale_jitter", "ARGS": {"min_scale": 0.8}}],
    "iou crop": ["iou_crop"],
    "mosaic": ["rotate", {"NAME": "mosaic", "ARGS": {"min_scale": 0.8, "min_visible": 0}}],
    "tiles": ["rescale", {"NAME": "crop_around_objects", "ARGS": {"min_visible": 0}}, "flip", "rotate"],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_corners_stay_on_their_objects_pixels(name):
    write_bars(scenes=SCENES[:3])
    sizes = {"TRAIN_TRANSFORMS": TRANSFORMS[name], "SIZE": [150, 130], "MIN_SIZE_TRAIN": [200], "SCALE": 1.5}
    dataset = build_training_set(cfg := resolve_config(bars("INPUT", sizes)))
    mapper, overlaps = make_training_mapper(cfg, dataset), []
    for number in range(12):
        torch.manual_seed(number)
        image, target = mapper(dataset, number % 3)
        for label, box, found in zip(target["labels"], target["boxes"], target["contours"], strict=True):
            channel = 2 - CLASSES.index(dataset.classes[label])
            is_inside = image[channel].int() - image[channel - 1] > 127
            along, across = found[1] - found[0], found[3] - found[0]
            assert float(along @ across) == pytest.approx(0, abs=0.1)
            if min(along.norm(), across.norm()) < 10:
                continue
            # Seen along the box's own sides, the object's pixels reach all four.
            points = is_inside.nonzero().flip(1) + 0.5
            points = points[((points > box[:2] - 1) & (points < box[2:] + 1)).all(1)]
            offsets = (points - found[0]) @ torch.stack([along / along.norm(), across / across.norm()], 1)
            sides = torch.stack([along.norm(), across.norm()])
            offsets = offsets[((offsets > -1) & (offsets < sides + 1)).all(1)]
            gaps = torch.cat([offsets.amin(0), sides - offsets.amax(0)])
            overlaps.append((gaps.max(), max(iou(found, each) for each in outlines(is_inside))))
    gaps, ious = np.array(overlaps).T
    assert len(gaps) > 12
    assert np.quantile(gaps, 0.9) < 2.5
    assert np.median(ious) > 0.9


def test_quarter_turns_keep_every_pixel_of_a_square_image():
    write_bars(scenes=[[("red", 40, 30, 50, 20, 20)]], size=(96, 96))
    turn = {"NAME": "rotate", "ARGS": {"p": 1, "step": 90}}
    dataset = build_training_set(cfg := resolve_config(bars("INPUT.TRAIN_TRANSFORMS", [turn])))
    mapper, original = make_training_mapper(cfg, dataset), np.asarray(draw([("red", 40, 30, 50, 20, 20)], (96, 96)))
    centres, seen = [(40, 30), (30, 56), (56, 66), (66, 40)], set()
    torch.manual_seed(0)
    for _ in range(20):
        image, target = mapper(dataset, 0)
        (turns,) = (n for n in range(4) if np.array_equal(image.permute(1, 2, 0), np.rot90(original, n)))
        assert iou(target["contours"][0], corners(*centres[turns], 50, 20, 20 - 90 * turns)) > 0.999
        seen.add(turns)
    assert len(seen) == 4


@pytest.mark.parametrize("contours", ["{}", '{"contours": [[1, 2, 3]]}', '{"contours": []}'])
def test_a_dataset_with_no_contours_for_its_boxes_is_told_what_to_give(contours):
    Path("own.py").write_text(
        "import torch\nfrom framework import DATASETS\n\n@DATASETS.register('own')\nclass Own(list):\n"
        "    classes = ['red']\n    def __init__(self):\n"
        f"        target = {{'boxes': [[1, 2, 30, 40]], 'labels': [0]}} | {contours}\n"
        "        self.extend([(torch.zeros(3, 64, 64, dtype=torch.uint8), target)] * 2)\n"
    )
    cfg = bars("DATASETS", {"TRAIN": ["own"], "TEST": [], "ROOT": ""}).thawed()
    cfg.PLUGINS = [*cfg.PLUGINS, "own.py"]
    with pytest.raises(UserError, match="needs `contours`"):
        train(cfg)
