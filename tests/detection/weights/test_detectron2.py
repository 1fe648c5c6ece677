"""The detectron2/ recipes against the stored record of Detectron2 0.6, which the detectron2_parity benchmark writes."""

import json
from pathlib import Path

import pytest

from benchmarks.agreement.detectron2_parity import misses
from benchmarks.agreement.parity import cases, ours, record
from tests.runs import REPOSITORY


@pytest.mark.slow
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_a_recipe_gives_detectron2s_losses_gradients_and_detections(family):
    theirs = record.read_stored(family)
    cases.write_zoo_file(cases.seeded_weights(theirs["shapes"]), Path("zoo.pkl"))
    found = ours.run(family, cases.GENERATED, [cases.generated_batch(family)], Path())

    assert max(ours.loss_differences(found["losses"], theirs["losses"]).values()) < 1e-4
    digests = ours.gradient_digests(found["gradients"])
    assert digests.keys() == theirs["gradients"].keys()
    for part, expected in theirs["gradients"].items():
        assert digests[part] == pytest.approx(expected, abs=1e-3 * expected[0]), part
    worst = ours.detection_differences(found["detections"], theirs["detections"])
    assert worst.pop("count") >= 8
    assert max(worst.values()) <= 0.01, worst


@pytest.mark.slow
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_a_recipe_has_detectron2s_settings_and_initial_weights(family):
    found = record.describe_recipe(family, record.read_stored(family))
    assert (found["unlike_settings"], found["unlike_initial_weights"]) == ([], [])


def test_another_setting_or_initialisation_is_noticed(monkeypatch):
    changes = ("MODEL.ROI_BOX_HEAD.ARGS.init", "torchvision", "MODEL.ROI_POOLER.ARGS.samples", 2)
    changed = ours.config_of("faster_rcnn", None, *changes)
    monkeypatch.setattr(ours, "config_of", lambda family: changed)
    found = record.describe_recipe("faster_rcnn", record.read_stored("faster_rcnn"))
    assert found["unlike_settings"] == ["MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO is 0 there, and 2 here"]
    assert [name.removeprefix("roi_heads.box.head.") for name in found["unlike_initial_weights"]] == [
        f"{layer}.{kind}"
        for layer in ("features.fc6", "features.fc7", "predictor.bbox_pred", "predictor.cls_score")
        for kind in ("bias", "weight")
    ]


def test_the_stored_comparison_has_every_family_within_its_limits():
    stored = json.loads((REPOSITORY / "benchmarks" / "results" / "detectron2_parity.json").read_bytes())
    assert {family: misses(each) for family, each in stored["families"].items()} == {
        name: [] for name in cases.FAMILIES
    }
