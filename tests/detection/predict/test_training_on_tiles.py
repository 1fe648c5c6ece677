"""Training on tiles, and evaluating and predicting at their scale. The pixels themselves say where each object is."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import ops

from framework import Predictor, UserError, make_data_loader, train
from framework.data.images.decoder import Decoder
from tests.block_files import CLASSES, CORNERS, block_record
from tests.runs import BLOCKS, config, final_weights, results, sabotage, train_net

FINDER = """
import torch
from scipy import ndimage
from torchvision.ops import masks_to_boxes

from framework import MODELS


@MODELS.register("patch_finder", task="detection", masks=True, keypoints=True)
class PatchFinder(torch.nn.Module):
    def __init__(self, largest_input: int = 96):
        super().__init__()
        self.largest_input, self.layer = largest_input, torch.nn.Linear(2, 2)

    def forward(self, images, targets=None):
        loss = self.layer(torch.ones(2)).square().sum()
        if self.training:
            return {"loss": loss}
        assert max(images.tensors.shape[-2:]) <= self.largest_input
        return [self.find(image[:, :h, :w]) for image, (h, w) in zip(images.tensors, images.sizes)]

    def find(self, image):
        parts = [ndimage.label(channel > 0.3) for channel in image.numpy()]
        labels = [label for label, (_, count) in enumerate(parts) for _ in range(count)]
        masks = [torch.from_numpy(numbers == n + 1) for numbers, count in parts for n in range(count)]
        masks = torch.stack(masks) if masks else torch.zeros(0, *image.shape[1:], dtype=torch.bool)
        boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
        points = (boxes + torch.tensor([1.5, 1.5, -1.5, -1.5]))[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2)
        return {
            "boxes": boxes,
            "labels": torch.tensor(labels, dtype=torch.int64),
            "scores": torch.full((len(labels),), 0.9),
            "masks": masks[:, None].float(),
            "keypoints": torch.cat([points, torch.ones(len(labels), 4, 1)], -1),
        }
"""
SIZES = ((400, 600), (520, 300), (120, 160))
TILES = ("INPUT.SCALE", 0.5, "INPUT.SIZE", 64, "INPUT.TRAIN_TRANSFORMS", ["rescale", "crop_around_objects"])
FINDING = ("PLUGINS", "finder.py", "MODEL.NAME", "patch_finder")


@pytest.fixture(autouse=True)
def survey():
    """Writes blocks that do not touch, at even pixels, and returns each image's boxes. One is wider than a tile."""
    Path("finder.py").write_text(FINDER)
    random, images, annotations, boxes = np.random.RandomState(0), [], [], []
    Path("blocks").mkdir()
    for number, (height, width) in enumerate(SIZES):
        pixels = np.zeros((height, width, 3), np.uint8)
        cells = [(x, y) for x in range(0, width - 79, 80) for y in range(0, height - 79, 80)]
        own = [(x + 2 * random.randint(1, 18), y + 2 * random.randint(1, 18), 40, 30) for x, y in cells[::3]]
        own += [(20, 486, 240, 24)] if number == 1 else []
        for place, (x, y, w, h) in enumerate(own):
            pixels[y : y + h, x : x + w, place % 3] = 255
            ids = {"id": len(annotations), "image_id": number, "category_id": [*CLASSES.values()][place % 3]}
            annotations.append(ids | block_record(x, y, w, h))
        Image.fromarray(pixels).save(f"blocks/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
        boxes.append(sorted([x, y, x + w, y + h] for x, y, w, h in own))
    categories = [{"id": key, "name": name, "keypoints": CORNERS} for name, key in CLASSES.items()]
    Path("blocks/a.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return boxes


def tiled(*overrides):
    return config(BLOCKS, "DATASETS.HOLDOUT", 0, *TILES, *overrides)


def draw_tiles(*overrides, **arguments):
    transforms = ["rescale", {"NAME": "crop_around_objects", "ARGS": arguments}]
    loader = make_data_loader(tiled("INPUT.TRAIN_TRANSFORMS", transforms, "SOLVER.MAX_ITER", 60, *overrides))
    return [pair for images, targets in loader for pair in zip(images.tensors, targets, strict=True)]


def test_a_tile_shows_its_objects_where_their_boxes_and_masks_say():
    for image, target in draw_tiles("MODEL.NAME", "mask_rcnn", background=0):
        assert image.shape == (3, 64, 64)
        assert len(target["boxes"])
        for box, label, mask in zip(target["boxes"], target["labels"], target["masks"].bool(), strict=True):
            assert image[label][mask].float().mean() > 200
            assert (ops.masks_to_boxes(mask[None])[0] + torch.tensor([0, 0, 1, 1]) - box).abs().max() <= 1


def test_objects_in_a_tile_have_the_scale_within_the_jitter():
    boxes = torch.cat([target["boxes"] for _, target in draw_tiles(jitter=1.25)])
    heights = (boxes[:, 3] - boxes[:, 1])[(boxes > 0).all(1) & (boxes < 63).all(1)]
    assert 15 / 1.27 < heights.min() < 13 < 17.5 < heights.max() < 15 * 1.27


def test_the_share_of_background_tiles_falls_anywhere():
    def count_empty(background):
        tiles = draw_tiles("INPUT.SCALE", 1, background=background)
        return sum(not len(target["boxes"]) for _, target in tiles) / len(tiles)

    assert count_empty(0.5) == pytest.approx(count_empty(1) / 2, abs=0.12)
    assert count_empty(1) > 0.4


def test_an_epoch_has_as_many_tiles_as_cover_the_images():
    tiles = sum(max(height / 128, 1) * max(width / 128, 1) for height, width in SIZES)
    assert make_data_loader(tiled()).iters_per_epoch == -(-round(tiles) // 2)


@pytest.mark.parametrize("scale", [0.5, 3])  # at 3 an image is large enough to be mapped, and not copied
def test_an_image_is_decoded_once_however_many_tiles_it_gives(monkeypatch, scale):
    uncached = draw_tiles("INPUT.SCALE", scale, "DATALOADER.CACHE", False)
    decoded, decode = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda self, file: decoded.append(file) or decode(self, file))
    cached = draw_tiles("INPUT.SCALE", scale)
    assert len(decoded) < 4 * len(SIZES) < len(cached)  # a few more tell the cache's size
    torch.testing.assert_close(cached, uncached, rtol=0, atol=0)


def test_evaluation_and_predict_tile_whole_images_at_the_scale_of_training(survey):
    scores = train(tiled(*FINDING, "TEST.KEYPOINT_OKS_SIGMAS", [0.1] * 4))
    assert [scores["bbox/AP"], scores["segm/AP"]] == pytest.approx([100, 100])
    assert scores["keypoints/AP"] > 90  # the points of the block that no tile shows whole are those of a piece
    predictor = Predictor("output/blocks/model_final.pth")
    for number, boxes in enumerate(survey):
        found = predictor(f"blocks/{number}.png")
        np.testing.assert_allclose(sorted(np.round([each["box"] for each in found], 1).tolist()), boxes, atol=0.1)
        assert {np.asarray(each["mask"]).shape for each in found} == {SIZES[number]}


@pytest.mark.slow
def test_eval_only_takes_the_scale_and_the_tiles_from_the_weights():
    train(tiled(*FINDING))
    weights = "MODEL.WEIGHTS", "output/blocks/model_final.pth", "OUTPUT_DIR", "again"
    train_net("--config", BLOCKS, "--eval-only", "PLUGINS", "finder.py", "DATASETS.HOLDOUT", 0, *weights)
    assert results("again") == results("output/blocks")


def test_an_empty_tile_size_turns_tiling_off():
    scores = train(tiled(*FINDING, "TEST.TILE_SIZE", [], "MODEL.ARGS.largest_input", 320))
    assert scores["bbox/AP"] == pytest.approx(100)


@pytest.mark.slow
def test_a_sharded_model_is_evaluated_although_processes_have_different_numbers_of_tiles():
    words = map(str, ("DATASETS.HOLDOUT", 0, *TILES, *FINDING, "DISTRIBUTED.STRATEGY", "fsdp"))
    train_net("--config", BLOCKS, "--num-procs", 2, *words)
    assert results("output/blocks")["bbox/AP"] == pytest.approx(100)


def test_a_run_on_tiles_resumes_bit_for_bit():
    train(tiled("OUTPUT_DIR", "whole", "SOLVER.CHECKPOINT_PERIOD", 2))
    failing_once = tiled("SOLVER.CHECKPOINT_PERIOD", 2, *sabotage("raise", 4, marker="failed"))
    with pytest.raises(ZeroDivisionError):
        train(failing_once)
    train(failing_once)
    torch.testing.assert_close(final_weights("output/blocks"), final_weights("whole"), rtol=0, atol=0)


def test_a_scale_in_percent_is_refused():
    with pytest.raises(UserError, match="It is a factor"):
        draw_tiles("INPUT.SCALE", 100)
