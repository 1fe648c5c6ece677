import math
import statistics
from pathlib import Path

import torch
from torchvision.ops import box_iou

import framework as vr

SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [96, 128]}}], "TEST": []}
SMALL = ["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TRAIN", 96]


def as_in_the_paper(levels, objects):
    """Its Algorithm 1, an object and an anchor at a time."""
    anchors = torch.cat(levels)
    centres = (anchors[:, :2] + anchors[:, 2:]) / 2
    large = centres.repeat(1, 2) + 8 * (anchors - centres.repeat(1, 2))
    matches, best = [-1] * len(anchors), [0.0] * len(anchors)
    for number, (x1, y1, x2, y2) in enumerate(objects.tolist()):
        overlaps, candidates = box_iou(objects[number, None], large)[0].tolist(), []
        for rows in torch.arange(len(anchors)).split([len(each) for each in levels]):
            far = {row: math.dist(centres[row].tolist(), ((x1 + x2) / 2, (y1 + y2) / 2)) for row in rows.tolist()}
            candidates += sorted(far, key=far.get)[:9]
        own = [overlaps[row] for row in candidates]
        for row in candidates:
            is_inside = x1 < centres[row, 0] < x2 and y1 < centres[row, 1] < y2
            if (
                is_inside
                and overlaps[row] >= statistics.mean(own) + statistics.stdev(own)
                and overlaps[row] > best[row]
            ):
                matches[row], best[row] = number, overlaps[row]
    return matches


def test_a_batch_is_matched_as_by_the_papers_loop_and_trains():
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    cfg.merge_from_list([*SMALL, "MODEL.BACKBONE", {"WEIGHTS": "", "FREEZE_AT": 0}, "SOLVER.PRECISION", "fp32"])
    model, (images, targets) = vr.build_model(cfg).train(), next(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"))
    targets[1] = {key: values[:0] for key, values in targets[1].items()}
    assert all(loss > 0 for loss in model(images, targets).values())

    model.head.compute_loss = lambda targets, outputs, anchors, matches: matches
    levels = model.anchors(*model.features(images))
    found = [each.tolist() for each in model(images, targets)]
    assert found == [as_in_the_paper(levels, target["boxes"]) for target in targets]
    assert [max(each) >= 0 for each in found] == [True, False, True, True]
