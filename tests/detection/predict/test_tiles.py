import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as reference
from scipy import ndimage
from torch import nn
from torchvision.ops import masks_to_boxes

from framework import MODELS, Predictor, UserError, train
from framework.cli import main
from framework.detection.predict.tiles import merge_detections, place_rle
from framework.tasks.commands import Tile
from framework.workbench.predict.tiles import plan_tiles

WEIGHTS = "output/blocks/model_final.pth"


@MODELS.register("blob_finder", task="detection", masks=True, keypoints=True)
class BlobFinder(nn.Module):
    """Finds each connected patch of a colour that is at least 4 pixels wide in its input."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, images, targets=None):
        return {"loss": self.unused.square()} if self.training else list(map(self.find, images.tensors))

    def find(self, image):
        numbered = [ndimage.label(channel > 0.3) for channel in image.numpy()]
        found = [(label, blobs == n + 1) for label, (blobs, count) in enumerate(numbered) for n in range(count)]
        found = [(label, mask) for label, mask in found if mask.any(0).sum() >= 4]
        masks = torch.tensor(np.array([mask for _, mask in found]).reshape(-1, *image.shape[1:])).float()
        boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
        centres = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, torch.ones(len(found), 1)], 1)
        return {
            "boxes": boxes,
            "labels": torch.tensor([label for label, _ in found], dtype=torch.int64),
            "scores": torch.full((len(found),), 0.9),
            "masks": masks,
            "keypoints": centres[:, None].expand(-1, 4, -1),
        }


@pytest.fixture
def scene(blocks):
    """A large picture with small discs all over, a thin bar across many tiles, and a disc wider than three tiles."""
    train(blocks("MODEL.NAME", "blob_finder", "SOLVER.MAX_ITER", 1))
    ys, xs = np.mgrid[:500, :700]
    shapes = [("red", (xs - x) ** 2 + (ys - y) ** 2 < 80) for x in range(9, 700, 97) for y in range(11, 500, 113)]
    shapes += [
        ("green", (abs(ys - 300) < 10) & (abs(xs - 350) < 250)),
        ("blue", (xs - 400) ** 2 + (ys - 200) ** 2 < 150**2),
    ]
    channels = [np.any([mask for label, mask in shapes if label == name], 0) for name in ("red", "green", "blue")]
    Image.fromarray(255 * np.dstack(channels).astype(np.uint8)).save("large.png")
    return shapes


def test_tiles_find_each_object_once_with_its_mask_whatever_its_size(scene, caplog):
    assert main(["predict", "--weights", WEIGHTS, "--input", "large.png", "--output", "found", "--tile", "96"]) == 0
    (entry,) = json.loads(Path("found/predictions.json").read_text())
    found = [each for each in entry["predictions"] if each["score"] > 0.5]
    assert len(found) == len(scene) == 42
    for label, mask in scene:
        box = masks_to_boxes(torch.tensor(mask[None]))[0].numpy() + np.array([0, 0, 1, 1])
        best = min((each for each in found if each["label"] == label), key=lambda each: abs(each["box"] - box).sum())
        assert best["box"] == pytest.approx(box, abs=2 if label == "red" else 5)
        own = reference.encode(np.asfortranarray(mask, np.uint8))
        assert reference.iou([best["mask"]], [own], [0]).item() > 0.8
        assert label != "red" or best["keypoints"][0][:2] == pytest.approx((box[:2] + box[2:]) / 2, abs=2)


def test_an_image_that_is_shrunk_far_more_than_in_training_gets_a_line_that_names_tile(scene, caplog):
    predictor = Predictor(WEIGHTS)
    caplog.clear()
    whole = predictor("blocks/val/0.png")
    assert caplog.text == ""
    assert [each["label"] for each in predictor(["large.png"] * 2)[0]].count("red") < 10
    assert caplog.text.count("large.png has 700x500 pixels") == caplog.text.count("--tile") == 1
    assert Predictor(WEIGHTS, tile=200)("blocks/val/0.png") == whole  # which fits in one tile

    caplog.clear()
    assert [each["label"] for each in Predictor(WEIGHTS, size=400)("large.png")].count("red") == 40
    assert "--tile" not in caplog.text


def test_a_box_that_one_of_its_tiles_gives_counts_for_less_than_one_that_all_give():
    def seen_by(tile):
        left, top = tile.window[:2]
        boxes = {"all": [70 - left, 70 - top, 80 - left, 80 - top]} if tile.level == 0 else {}
        boxes |= {"one": [60, 60, 70, 70]} if tile.window == (0, 0, 100, 100) else {}
        return tile._replace(records=[{"label": key, "score": 0.8, "box": box} for key, box in boxes.items()])

    merged = merge_detections(list(map(seen_by, plan_tiles((150, 150), 100))), (150, 150))
    assert [(each["label"], each["box"]) for each in merged] == [("all", [70, 70, 80, 80]), ("one", [60, 60, 70, 70])]
    assert [each["score"] for each in merged] == pytest.approx([0.8, 0.8 / 4**0.25], abs=0.02)
    assert merge_detections([Tile((0, 0, 9, 9), (9, 9), 0)] * 2, (9, 9)) == []


def test_too_many_tiles_are_refused_from_the_header_with_a_side_that_works(blocks, capsys):
    train(blocks("MODEL.NAME", "blob_finder", "SOLVER.MAX_ITER", 1))
    Path("survey.pgm").write_bytes(b"P5 20000 20000 255\n")  # with no pixels, so decoding it would fail
    assert main(["predict", "--weights", WEIGHTS, "--input", "survey.pgm", "--output", "found", "--tile", "32"]) == 2
    side = int(re.search(r"survey.pgm: --tile 32 .* 2,0\d\d,\d+ tiles.* --tile (\d+)", capsys.readouterr().err)[1])
    assert 240_000 < len(plan_tiles((20_000, 20_000), side)) <= 250_000


@given(st.tuples(st.integers(1, 900), st.integers(1, 900)), st.integers(100, 400))
def test_every_level_covers_the_image_with_tiles_of_bounded_size(size, side):
    tiles = plan_tiles(size, side)
    covered = np.zeros((tiles[-1].level + 1, *size), dtype=bool)
    for (left, top, right, bottom), reduced, level, _ in tiles:
        covered[level, top:bottom, left:right] = True
        assert 1 <= min(reduced) <= max(reduced) <= side
    assert covered.all()
    assert tiles[-1].window == (0, 0, *size[::-1])


@given(arrays(bool, st.tuples(st.integers(0, 4), st.integers(0, 4))), st.tuples(*[st.integers(0, 2)] * 4))
def test_a_placed_mask_is_encoded_as_pycocotools_encodes_the_whole_image(bitmap, margins):
    whole = np.pad(bitmap, np.reshape(margins, (2, 2)))
    if whole.size:
        expected = reference.encode(np.asfortranarray(whole, np.uint8))["counts"].decode()
        assert place_rle(bitmap, margins[0], margins[2], whole.shape)["counts"] == expected


def test_sizes_and_tasks_that_cannot_be_used_are_refused(toy):
    train(toy("SOLVER.MAX_ITER", 1))
    refusals = {
        "at least 32": {"tile": 0},
        "merge_tiles": {"tile": 64},
        "from 8 to": {"size": -1},
        "no effect": {"size": 64},
    }
    for message, option in refusals.items():
        with pytest.raises(UserError, match=message):
            Predictor("output/toy/model_final.pth", **option)
