import json
from pathlib import Path

import pytest

from benchmarks.accuracy.plan import score
from tests.dataset_files import write_coco


def write_run(name, box, found, seconds):
    """Writes a hold-out of one image with one object, and a run that has `found` those boxes in it."""
    for split in ("train", "val"):
        write_coco(f"{name}/{split}/a.json", f"{name}/{split}", [(split, 64, 64, [("nut", *box)])], ["nut"])
    (truth,) = json.loads(Path(name, "val/a.json").read_text())["annotations"]
    (run := Path(f"{name}_run")).mkdir()
    detections = [truth | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": 0.9} for x1, y1, x2, y2 in found]
    (run / "detections_bbox.json").write_text(json.dumps(detections))
    (run / "seconds.json").write_text(str(seconds))
    return {Path(name): run}


@pytest.mark.parametrize(("second_finds", "expected"), [("its own", 100), ("nothing", 50.5), ("the first's", 50.5)])
def test_hold_outs_are_pooled_though_their_images_share_an_id(second_finds, expected):
    first, second = (2, 2, 20, 20), (30, 30, 60, 60)
    found = {"its own": [second], "nothing": [], "the first's": [first]}[second_finds]
    scores = score(write_run("a", first, [first], 10) | write_run("b", second, found, 20))
    assert scores == {"AP": expected, "AP50": expected, "seconds": 15}  # half the recall is 51 of COCO's 101 points
