"""Files in the layouts of Detectron2's model zoo and of torchvision's COCO weights."""

import json
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps

from benchmarks.agreement.parity import cases, record
from framework import ImageBatch, Predictor, UserError, build_model
from framework.eval_only import evaluate
from framework.modeling.build import build_trained_model
from framework.weights import sources
from framework.weights.weight_file import read_weights
from tests.block_files import edit_blocks
from tests.detection.models.test_detectors import torchvisions
from tests.runs import config

RECIPE = "detectron2/mask_rcnn_r50_fpn_1x"
SMALL = ("MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "INPUT.MIN_SIZE_TEST", 64, "TEST.DETECTIONS_PER_IMAGE", 3)


@pytest.fixture(scope="module")
def tensors():
    return cases.seeded_weights(record.read_stored("mask_rcnn")["shapes"])


def as_coco_classes(document):
    for category, name in zip(document["categories"], ("dog", "toothbrush", "person"), strict=True):
        category["name"] = name
    document["images"], document["annotations"] = document["images"][:1], document["annotations"][:2]


def test_a_zoo_file_is_scored_by_cocos_names_and_keeps_their_rows_in_fine_tuning(blocks, tensors):
    tensors = tensors | {"roi_heads.box_predictor.cls_score.bias": torch.eye(81)[16] * 100}  # a dog, always
    extras = {"pixel_mean": torch.ones(3), "proposal_generator.anchor_generator.cell_anchors.0": torch.ones(3, 4)}
    arrays = OrderedDict((name, values.numpy()) for name, values in (tensors | extras).items())
    Path("zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol=4))
    for split in ("train", "val"):
        edit_blocks(split, as_coco_classes)
    cfg = config(RECIPE, *SMALL, "MODEL.ARGS.proposals", [9, 9], "DATASETS.ROOT", "blocks", "MODEL.WEIGHTS", "zoo.pkl")
    assert "segm/AP-dog" in evaluate(cfg)
    found = json.loads(Path("output", RECIPE, "detections_bbox.json").read_text())
    assert {each["category_id"] for each in found} == {2}

    predictor = Predictor("zoo.pkl", config=RECIPE, overrides=[*SMALL, "MODEL.ARGS.proposals", [9, 9]])
    assert {each["label"] for each in predictor("blocks/val/0.png")} == {"dog"}

    head = build_model(cfg).roi_heads.box.head.predictor
    assert torch.equal(head.cls_score.weight, tensors["roi_heads.box_predictor.cls_score.weight"][[80, 16, 79, 0]])


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS"])
def test_the_imagenet_start_loads_by_either_key_and_only_into_a_resnet_that_states_its_layout(tensors, key):
    cases.write_imagenet_file(tensors, Path("R-50.pkl"))
    backbone = build_model(config(RECIPE, *SMALL, key, "R-50.pkl"), ["a"]).backbone
    assert torch.equal(backbone.layer3[4].bn2.bias, tensors["backbone.bottom_up.res4.4.conv2.norm.bias"])
    assert torch.equal(backbone.layer2[0].downsample[0].weight, tensors["backbone.bottom_up.res3.0.shortcut.weight"])
    with pytest.raises(UserError, match=r"is Detectron2's.*`stride_in_1x1` and `input_format`"):
        build_model(config("faster_rcnn_r50_fpn_1x", *SMALL, key, "R-50.pkl"), ["a"])


def test_a_detectron2_model_with_layers_that_ours_lacks_is_refused(tensors):
    torch.save({"model": tensors | {"backbone.bottom_up.res3.0.conv2_offset.weight": torch.ones(1)}}, "deformable.pth")
    weights, cfg = read_weights("deformable.pth"), config(RECIPE, *SMALL, "MODEL.NUM_CLASSES", 80)
    assert not weights.vocabulary.classes
    with pytest.raises(UserError, match=r"for a larger model, with .*conv2_offset"):
        build_trained_model(cfg, weights.vocabulary, weights)


def test_a_pickle_that_would_run_code_is_refused_and_does_not():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("trap.pkl").write_bytes(pickle.dumps({"model": {"a": Trap()}, "__author__": "Detectron2 Model Zoo"}))
    with pytest.raises(UserError, match="could run any code"):
        read_weights("trap.pkl")
    assert not Path("ran").exists()


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_torch_file_may_be_named_pkl(as_zip):
    torch.save({"a": torch.ones(2)}, "saved.pkl", _use_new_zipfile_serialization=as_zip)
    assert read_weights("saved.pkl").state["a"].tolist() == [1, 1]


def test_the_zoos_scheme_names_its_host(monkeypatch):
    monkeypatch.setattr(sources, "_from_url", lambda url, *_: url)
    assert sources.locate("detectron2://a/R-50.pkl") == "https://dl.fbaipublicfiles.com/detectron2/a/R-50.pkl"


@pytest.mark.parametrize("family", ["faster_rcnn", "retinanet"])
def test_torchvisions_coco_weights_give_its_detections_by_class_name(family):
    torch.manual_seed(0)
    theirs = torchvisions(family, 90 + (family == "retinanet"))
    theirs.backbone.body.bn1.running_var[:8], theirs.backbone.body.bn1.weight[:8] = 1e-6, 1e-3
    getattr(theirs, "roi_heads", theirs).score_thresh = 0
    overwrite_eps(theirs, 0.0)  # as torchvision does for these files
    published = getattr(detection, f"{type(theirs).__name__}_ResNet50_FPN_Weights").COCO_V1
    torch.save(theirs.state_dict(), file := published.url.rpartition("/")[2])
    limits = {"score_threshold": 0} | ({"proposals": [10, 10]} if "rcnn" in family else {})
    keys = ("MODEL.BACKBONE.NAME", "resnet18", "MODEL.ARGS", limits, "TEST.DETECTIONS_PER_IMAGE", 6)
    weights, image = read_weights(file), torch.randn(1, 3, 100, 128)
    ours = build_trained_model(config(f"{family}_r50_fpn_1x", *SMALL[:2], *keys), weights.vocabulary, weights)
    with torch.no_grad():
        (found,), (expected,) = ours.eval()(ImageBatch(image, [(100, 128)])), theirs.eval()(image)
    torch.testing.assert_close(found["boxes"], expected["boxes"], atol=1e-2, rtol=0)
    names = [weights.vocabulary.classes[label] for label in found["labels"]]
    by_id = [
        name if name not in ("N/A", "__background__") else f"(unused {n})"
        for n, name in enumerate(published.meta["categories"])
    ]
    assert names == [by_id[label] for label in expected["labels"]]
