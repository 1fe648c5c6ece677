import copy
from collections import Counter

import pytest

from framework import UserError, make_data_loader
from tests.block_files import edit_blocks

BOTH = ("DATASETS.TRAIN", "[{NAME: detection, ARGS: {split: train}}, {NAME: detection, ARGS: {split: val}}]")


def test_training_sets_are_joined_by_class_name(blocks):
    def rename(document):
        for category, name in zip(document["categories"], ("blue", "pink", "red"), strict=True):
            category["name"] = name

    document = copy.deepcopy(edit_blocks("val", rename))
    loader = make_data_loader(blocks(*BOTH))
    assert loader.classes == ["red", "green", "blue", "pink"]
    names = {category["id"]: category["name"] for category in document["categories"]}
    joined = [loader.classes[label] for index in range(10, 17) for label in loader.dataset[index][1]["labels"]]
    assert joined == [names[record["category_id"]] for record in document["annotations"]]


def test_names_that_look_the_same_are_one_class(blocks):
    def naming(*names):
        def rename(document):
            for category, name in zip(document["categories"], names, strict=True):
                category["name"] = name

        return rename

    edit_blocks("train", naming("red", "green", "caf\u00e9"))
    edit_blocks("val", naming(" red", "green ", "cafe\u0301"))
    assert make_data_loader(blocks(*BOTH)).classes == ["red", "green", "caf\u00e9"]


def test_a_classifiers_sets_are_joined_too_but_a_test_set_adds_no_class(toy):
    from framework import build_hooks

    more = "{NAME: toy, ARGS: {num_labels: 9}}"
    assert len(make_data_loader(toy("DATASETS.TRAIN", f"[toy, {more}]")).classes) == 9
    with pytest.raises(UserError, match="classes that training does not declare"):
        build_hooks(toy("DATASETS.TEST", f"[{more}]"))


def test_batches_hold_wide_images_or_tall_ones(blocks):
    def mixed_batches(*overrides):
        batches = make_data_loader(blocks(*BOTH, "SOLVER.IMS_PER_BATCH", 3, "SOLVER.MAX_ITER", 18, *overrides))
        return sum(len({height > width for height, width in images.sizes}) > 1 for images, _ in batches)

    assert mixed_batches() <= 3 < mixed_batches("DATALOADER.ASPECT_RATIO_GROUPING", False)


def test_a_rare_class_is_repeated(blocks):
    def make_rare(document):
        document["categories"].append({"id": 20, "name": "rare"})
        document["annotations"][0]["category_id"] = 20

    edit_blocks("train", make_rare)
    loader = make_data_loader(
        blocks("DATALOADER.REPEAT_THRESHOLD", 0.4, "SOLVER.IMS_PER_BATCH", 1, "SOLVER.MAX_ITER", 11)
    )
    assert loader.iters_per_epoch == 11
    assert Counter(label for _, targets in loader for label in targets[0]["labels"].tolist())[3] == 2


def test_keypoints_in_another_order_are_refused(blocks):
    edit_blocks("val", lambda document: [category["keypoints"].reverse() for category in document["categories"]])
    with pytest.raises(UserError, match="has the keypoints bottom_right"):
        make_data_loader(blocks(*BOTH, "MODEL.NAME", "keypoint_rcnn"))
