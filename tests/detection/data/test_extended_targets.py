"""A subclass or a wrapper of the dataset `detection` is scored by the file's ground truth, unless it changes it."""

import copy
import json
import pickle
from pathlib import Path
from typing import Annotated

import pytest
import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from framework import DATASETS, EVALUATORS
from framework.eval_only import evaluate
from tests.block_files import edit_blocks
from tests.coco_reference import reference_scores

TRUTH = Path("blocks/annotations/instances_val.json")
KINDS = ("bbox", "segm", "keypoints")
FINDER = ("MODEL.NAME", "colour_finder", "INPUT.MIN_SIZE_TEST", 23, "DATALOADER.NUM_WORKERS", 0)


def in_place(target):
    target["weather"] = "rain"
    return target


def as_tv_tensors(target):
    masks = tv_tensors.Mask(target["masks"].bitmaps())
    boxes = tv_tensors.BoundingBoxes(target["boxes"].clone(), format="XYXY", canvas_size=masks.shape[1:])
    boxes = functional.convert_bounding_box_format(boxes, new_format="CXCYWH")
    return target | {"boxes": boxes, "labels": target["labels"].tolist(), "masks": masks, "weather": 1}


def with_depths(target):
    return target | {"depths": target["boxes"][:, 0] + 1, "names": [str(each) for each in target["labels"].tolist()]}


def shifted(target):
    target["boxes"] += 3
    return target


EDITS = {
    "union": lambda target: target | {"weather": 1},
    "unpacked": lambda target: {"weather": torch.ones(2), **target},
    "in_place": in_place,
    "deepcopy": lambda target: in_place(copy.deepcopy(target)),
    "pickled": lambda target: in_place(pickle.loads(pickle.dumps(target))),
    "tv_tensors": as_tv_tensors,
    "no_crowd_flags": lambda target: target | {"iscrowd": torch.zeros(len(target["boxes"]))},
    "per_object": with_depths,
}
SEEN = []


@DATASETS.register("edits_items")
class EditsItems(DATASETS.get("detection")):
    edit = None

    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return image, EditsItems.edit(target)


@DATASETS.register("edits_targets")
class EditsTargets(DATASETS.get("detection")):
    def target(self, position):
        return EditsItems.edit(super().target(position))


@DATASETS.register("edits_another")
class EditsAnother:
    """Has the images in reverse order, and opens them itself."""

    def __init__(self, dataset: Annotated[Dataset, DATASETS], preloads: bool = False, repeats: int = 1):
        self.dataset, self.classes, self.keypoint_names = dataset, dataset.classes, dataset.keypoint_names
        self.samples = [dataset[index] for index in range(len(dataset))] if preloads else dataset
        self.repeats = repeats

    def __len__(self):
        return len(self.dataset) * self.repeats

    def __getitem__(self, index):
        image, target = self.samples[-1 - index // self.repeats]
        return image.open(), EditsItems.edit(target)


@EVALUATORS.register("keeps_targets")
class KeepsTargets:
    def process(self, predictions, targets):
        SEEN.extend(targets)

    def compute(self):
        return {}


def wrapper(**arguments):
    return {"NAME": "edits_another", "ARGS": {"dataset": {"NAME": "detection", "ARGS": {"split": "val"}}, **arguments}}


WAYS = {name: {"NAME": name, "ARGS": {"split": "val"}} for name in ("edits_items", "edits_targets")}
WAYS["wrapper"] = wrapper()


@pytest.fixture
def score(blocks, monkeypatch):
    """Evaluates on a file with crowd regions, an image with nothing else, and areas that are not the boxes'."""

    def roughen(document):
        last = document["annotations"][-1]["image_id"]
        for number, record in enumerate(document["annotations"]):
            record["iscrowd"] = int(number % 5 == 0 or record["image_id"] == last)
            record["area"] *= 0.6

    def run(dataset, edit, *overrides):
        monkeypatch.setattr(EditsItems, "edit", edit)
        return evaluate(blocks(*FINDER, "DATASETS.TEST", [dataset], *overrides))

    edit_blocks("val", roughen)
    return run


def reference(truth=TRUTH, kinds=KINDS):
    found = [reference_scores(truth, f"output/blocks/detections_{kind}.json", kind, [0.067] * 4) for kind in kinds]
    return {name: value for scores in found for name, value in scores.items()}


def assert_scored_as(scores, expected):
    assert 0 < expected["bbox/AP"] < 100
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("way", WAYS)
def test_adding_to_a_target_keeps_the_files_crowds_areas_and_ids(score, way, edit):
    assert_scored_as(score(WAYS[way], EDITS[edit]), reference())


def test_that_holds_for_copies_of_preloaded_targets_in_a_worker(score):
    assert_scored_as(score(wrapper(preloads=True), EDITS["deepcopy"], "DATALOADER.NUM_WORKERS", 1), reference())


def test_evaluators_get_fields_of_objects_in_the_rows_of_their_boxes(score, monkeypatch):
    monkeypatch.setattr(EditsItems, "per_object_fields", ("depths", "names"), raising=False)
    SEEN.clear()
    assert_scored_as(score(WAYS["edits_items"], with_depths, "TEST.EVALUATORS", "[coco, keeps_targets]"), reference())
    assert any(target["iscrowd"].any() for target in SEEN)
    for target in SEEN:
        assert torch.equal(target["depths"], (target["boxes"][:, 0] + 1) * ~target["iscrowd"])
        pairs = zip(target["labels"].tolist(), target["iscrowd"], strict=True)
        assert target["names"] == [None if is_crowd else str(label) for label, is_crowd in pairs]


@pytest.mark.parametrize("way", WAYS)
def test_changed_boxes_are_scored_as_the_dataset_gives_them(score, way):
    scores, truth = score(WAYS[way], shifted), json.loads(TRUTH.read_text())
    with_objects = {record["image_id"] for record in truth["annotations"] if not record["iscrowd"]}
    truth["annotations"] = [r for r in truth["annotations"] if not (r["iscrowd"] and r["image_id"] in with_objects)]
    for record in truth["annotations"]:
        record["bbox"][:2] = [side + 3 * (not record["iscrowd"]) for side in record["bbox"][:2]]
    names = ("bbox/AP", "bbox/AP50", "bbox/AR100")
    assert scores["bbox/AP"] != pytest.approx(reference(kinds=["bbox"])["bbox/AP"], abs=1)
    assert_scored_as(scores, {name: reference(truth, ["bbox"])[name] for name in names})


@pytest.mark.parametrize(("key", "kind"), [("masks", "segm"), ("keypoints", "keypoints")])
def test_changed_masks_and_keypoints_are_scored_as_the_dataset_gives_them(score, key, kind):
    def spoil(target):
        return target | {key: 1 - target[key].bitmaps() if key == "masks" else target[key] + torch.tensor([90, 0, 0])}

    assert score(WAYS["edits_items"], spoil)[f"{kind}/AP"] == 0 < reference(kinds=[kind])[f"{kind}/AP"]


def test_a_wrapper_may_show_each_image_several_times(score):
    once = score(wrapper(), EDITS["union"])
    assert score(wrapper(repeats=2), EDITS["union"])["bbox/AR100"] == pytest.approx(once["bbox/AR100"])


def test_a_subclass_with_kwargs_gets_its_bases_paths_as_paths(score):
    @DATASETS.register("passes_on")
    class PassesOn(EditsItems):
        def __init__(self, weather: int = 0, **kwargs):
            super().__init__(**kwargs)

    files = {"annotations": str(TRUTH), "images": "blocks/val", "weather": 1}
    assert_scored_as(score({"NAME": "passes_on", "ARGS": files}, EDITS["union"]), reference())
