import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from framework import UserError
from framework.detection.evaluation.results_file import score_file
from tests.block_files import block_record
from tests.coco_reference import BOX_NAMES, reference_scores
from tests.runs import REPOSITORY, python

SIZE = (200, 260)


def scored(document, results, **options):
    Path("truth.json").write_text(json.dumps(document))
    Path("results.json").write_text(json.dumps(results))
    return score_file(Path("truth.json"), Path("results.json"), **options)


def rle_of(polygon):
    rle = coco_mask.merge(coco_mask.frPyObjects(polygon, *SIZE))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def uncompressed(rle):
    pixels = np.concatenate([[0], coco_mask.decode(rle).ravel(order="F"), [2]])
    return {"size": rle["size"], "counts": np.diff([0, *np.flatnonzero(np.diff(pixels))]).tolist()}


def random_case(seed, keypoints):
    """Objects of all sizes, crowds, all three mask forms, equal scores, and ids in no order."""
    random = np.random.RandomState(seed)
    image_ids, category_ids = (random.permutation(50)[:count].tolist() for count in (random.randint(1, 6), 3))

    def shaped(box):
        x, y, w, h = box = np.round(box, random.choice([0, 2])).tolist()
        points = np.c_[x + w * np.linspace(0, 1, keypoints), y + h * np.linspace(1, 0, keypoints) ** 2]
        flags = random.randint(0, 3, keypoints) * (random.rand() > 0.15)
        return {
            "bbox": box,
            "segmentation": [[x, y, x + w, y + h / 5, x + w, y + h, x + w / 3, y + h]],
            "keypoints": np.c_[points, flags].ravel().tolist(),
            "num_keypoints": int((flags > 0).sum()),
            "area": w * h * 0.7,
        }

    annotations, results = [], []
    for number in range(random.randint(3, 25)):
        box = np.r_[random.uniform(0, 60, 2), random.uniform(5, random.choice([30, 130]), 2)]
        ids = {"image_id": int(random.choice(image_ids)), "category_id": int(random.choice(category_ids))}
        record = ids | shaped(box) | {"id": number + 1, "iscrowd": int(number > 0 and random.rand() < 0.15)}
        form = random.choice([lambda polygon: polygon, rle_of, lambda polygon: uncompressed(rle_of(polygon))])
        annotations.append(record | {"segmentation": form(record["segmentation"])})
        for _ in range(random.choice([0, 1, 1, 2, 3, 110 if number == 1 else 1]) + (number == 0)):
            found = shaped(np.maximum(box + random.normal(0, 0.08, 4) * box[[2, 3, 2, 3]], 1))
            wrong_class = {"category_id": int(random.choice(category_ids))} if random.rand() < 0.2 else {}
            mask = {"segmentation": rle_of(found["segmentation"])}
            results.append(ids | found | mask | wrong_class | {"score": round(random.rand(), 1)})
    annotations[0]["keypoints"][2], annotations[0]["num_keypoints"] = 2, keypoints
    names = [f"p{number}" for number in range(keypoints)]
    return {
        "images": [{"id": key, "file_name": f"{key}.jpg", "height": SIZE[0], "width": SIZE[1]} for key in image_ids],
        "categories": [{"id": key, "name": f"class {key}", "keypoints": names} for key in category_ids],
        "annotations": annotations,
    }, results


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": "bbox"},
        {"segm": "segmentation"},
        {"keypoints": "keypoints"},
        {"segm": "segmentation", "keypoints": "keypoints"},
        {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"},
    ],
    ids="+".join,
)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1), keypoints=st.sampled_from([17, 5]))
def test_scores_equal_those_of_pycocotools(fields, seed, keypoints):
    document, results = random_case(seed, keypoints)
    kept = ("image_id", "category_id", "score", *fields.values())
    results = [{key: record[key] for key in kept} for record in results]
    sigmas = [] if keypoints == 17 else [0.03, 0.05, 0.1, 0.07, 0.2]
    expected = {}
    for kind in fields:
        expected |= reference_scores(document, results, kind, sigmas)
    assert scored(document, results, sigmas=sigmas) == pytest.approx(expected, abs=1e-6)


@pytest.mark.real_data
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_the_command_gives_the_figures_that_cocoapi_publishes(real_data, kind):
    folder = real_data / "coco_eval_ref"
    table = (folder / "val2014_fake_eval_res.txt").read_text().split(f"type={kind}")[1]
    published = re.findall(r"\] = ([\d.]+)", table)[:12]
    files = ["--annotations", folder / "instances_val2014_100.json"]
    files += ["--results", folder / f"instances_val2014_fake{kind}100_results.json"]
    result = python(REPOSITORY / "tools" / "score.py", *files, "--json")
    scores = json.loads(result.stdout[result.stdout.index("{") :])
    assert [f"{scores[f'{kind}/{name}'] / 100:.3f}" for name in BOX_NAMES] == published


@pytest.mark.real_data
def test_every_tools_export_scores_100_against_itself(real_data):
    files = sorted((real_data / "exports").rglob("*.json"))
    assert len(files) >= 10
    for file in files:
        document = json.loads(file.read_bytes())
        scores = scored(document, [record | {"score": 1} for record in document["annotations"]])
        assert scores["bbox/AP"] == scores.get("segm/AP", 100) == pytest.approx(100), file


def simple(count=2):
    boxes = [(20 * (number % 12), 12 * (number // 12), 10, 10) for number in range(count)]
    annotations = [{"id": 0, "image_id": 7, "category_id": 0} | block_record(*box) for box in boxes]
    return {
        "images": [{"id": 7, "file_name": "a.jpg", "height": SIZE[0], "width": SIZE[1]}],
        "categories": [{"id": 0, "name": "ant"}, {"id": 4, "name": "bee"}],
        "annotations": annotations,
    }, [{"image_id": "7", "category_id": 0, "bbox": list(box), "score": 0.5} for box in boxes]


def test_a_class_or_size_without_objects_is_null_and_no_detections_score_0():
    document, results = simple()
    scores = scored(document, results)
    assert (scores["bbox/AP"], scores["bbox/APl"], scores["bbox/AP-bee"]) == (pytest.approx(100), None, None)
    assert scored(document, [])["bbox/AP"] == 0


def test_more_objects_than_the_cap_are_warned_of_and_the_cap_can_be_raised(caplog):
    assert scored(*simple(125))["bbox/AR100"] == pytest.approx(80)
    assert "1 images have more than 100 objects, up to 125" in caplog.text
    scores = scored(*simple(125), cap=200)
    assert scores["bbox/AP"] == scores["bbox/AR200"] == pytest.approx(100)


def test_masks_are_scored_in_images_whose_size_is_not_recorded():
    document, results = simple()
    del document["images"][0]["height"], document["images"][0]["width"]
    masks = [{"segmentation": rle_of(record["segmentation"])} for record in document["annotations"]]
    assert scored(document, list(map(dict.__or__, results, masks)))["segm/AP"] == pytest.approx(100)


def test_an_object_with_no_mask_is_neither_missed_nor_a_false_find():
    document, results = simple()
    results = [
        found | {"segmentation": r["segmentation"]} for found, r in zip(results, document["annotations"], strict=True)
    ]
    document["annotations"][0]["segmentation"] = None
    assert scored(document, results)["segm/AP"] == scored(document, results[1:])["segm/AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 8}, "has image_id 8, which .* does not list"),
        ({"category_id": 1}, "has category_id 1, .* not labels from 0: 0, 4"),
        ({"score": None}, "has no `score`"),
        ({"score": float("nan")}, "has the score nan"),
        ({"bbox": [1, 2, 3]}, "has the bbox .* not 4 finite numbers"),
        ({"bbox": None}, "has no `bbox`, `segmentation` or `keypoints`"),
        ({"segmentation": {"size": [5, 5], "counts": [20, 5]}}, r"has a mask with the height and width \(5, 5\)"),
        ({"keypoints": [1, 2, 1]}, "has the keypoints .* not 12 finite numbers"),
    ],
)
def test_a_faulty_record_is_named(change, message):
    document, results = simple()
    results[1] |= change
    with pytest.raises(UserError, match=f"results.json: record 1 {message}"):
        scored(document, results)


def test_with_json_standard_output_holds_nothing_else(capsys):
    from framework.cli import main

    document, results = simple()
    document["annotations"][0]["area"] = SIZE[0] * SIZE[1]
    expected = scored(document, results)
    assert main(["score", "--annotations", "truth.json", "--results", "results.json", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == expected
    assert "1 areas cannot be their objects'" in printed.err
    assert main(["score", "--annotations", "truth.json", "--results", "truth.json"]) == 2
