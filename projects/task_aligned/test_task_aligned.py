import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou

import framework as vr
from framework.detection import BOX_CODERS, MATCHERS, MatchContext

SHAPES = {"TRAIN": [{"NAME": "shapes", "ARGS": {"size": [96, 128]}}], "TEST": []}
SMALL = ["DATASETS", SHAPES, "DATALOADER.NUM_WORKERS", 0, "MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TRAIN", 96]
# Two objects that compete for anchors, one with fewer than 13 anchors inside it, and one with none.
BOXES = torch.tensor([[10.0, 10, 80, 76], [16, 12, 84, 80], [98, 50, 119, 70], [1, 1, 3, 3]])
LABELS = torch.tensor([0, 2, 1, 0])


def as_in_the_paper(anchors, boxes, scores, objects, labels):
    """One image's positive anchors, each with its object and its target, an object and an anchor at a time."""
    centres, overlaps = ((anchors[:, :2] + anchors[:, 2:]) / 2).tolist(), box_iou(objects, boxes).tolist()
    owners, alignments = {}, []
    for number, (x1, y1, x2, y2) in enumerate(objects.tolist()):
        inside = [row for row, (x, y) in enumerate(centres) if x1 < x < x2 and y1 < y < y2]
        alignments.append({row: scores[row, labels[number]].item() * overlaps[number][row] ** 6 for row in inside})
        for row in sorted(inside, key=alignments[number].get)[-13:]:
            if row not in owners or overlaps[number][row] > overlaps[owners[row]][row]:
                owners[row] = number
    for row, number in owners.items():
        own = [each for each in owners if owners[each] == number]
        scale = max(overlaps[number][each] for each in own) / max(alignments[number][each] for each in own)
        yield row, number, alignments[number][row] * scale


@pytest.fixture(scope="module")
def model_and_images():
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    cfg.merge_from_list([*SMALL, "MODEL.BACKBONE", {"WEIGHTS": "", "FREEZE_AT": 0}, "SOLVER.PRECISION", "fp32"])
    return vr.build_model(cfg).train(), next(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"))[0]


def test_the_losses_of_a_batch_are_those_of_the_papers_loop(model_and_images):
    model, images = model_and_images
    targets = [{"boxes": BOXES[:count], "labels": LABELS[:count]} for count in (4, 0, 1, 3)]
    losses, maps = model(images, targets, return_maps=True)
    outputs, anchors = model.head(maps), torch.cat(model.anchors(images.tensors, maps))

    class_loss = box_loss = total = 0
    for logits, deltas, target in zip(outputs["cls_logits"], outputs["bbox_regression"], targets, strict=True):
        boxes, scores = BOX_CODERS.get("distances")().decode(deltas, anchors), logits.sigmoid()
        wanted = torch.zeros_like(scores)
        for row, number, soft in as_in_the_paper(anchors, boxes, scores, target["boxes"], target["labels"]):
            wanted[row, LABELS[number]] = soft
            box_loss += 2 * soft * (1 - generalized_box_iou(boxes[row, None], BOXES[number, None]).item())
            total += soft
        for s, t in zip(scores.flatten().tolist(), wanted.flatten().tolist(), strict=True):
            class_loss -= (t - s) ** 2 * (t * math.log(s) + (1 - t) * math.log(1 - s))
    expected = {"classification": class_loss / total, "bbox_regression": box_loss / total}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)

    sum(losses.values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_the_first_third_of_a_run_is_matched_as_fcos_does(model_and_images):
    model, images = model_and_images
    levels = model.anchors(*model.features(images))
    anchors, sizes = torch.cat(levels)[None], [len(each) for each in levels]
    context = MatchContext(anchors, torch.ones(*anchors.shape[:2], 3), LABELS[None], torch.ones(1, 4, dtype=bool))
    usual = MATCHERS.get("center")(anchors, BOXES[None], sizes)
    for step, is_usual in ((0, True), (33, True), (34, False)):
        vr.HOOKS.get("task_aligned_warmup")().before_train_iter(SimpleNamespace(model=model, iter=step, max_iters=100))
        found = model.matcher(anchors, BOXES[None], sizes, context)
        assert (torch.equal(found.matches, usual), found.scores is None) == (is_usual, is_usual)
