import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from framework import UserError
from framework.annotations.masks import pack_mask
from framework.detection.data.keypoints import flip_pairs, oks_sigmas
from tests.block_files import CORNERS, block_record, edit_blocks
from tests.dataset_files import open_detection

BLOCKS = [(2, 3, 20, 10), (15, 8, 12, 16), (30, 1, 9, 9)]
CLEAN = {
    "images": [{"id": n, "file_name": f"{n}.png", "height": 30, "width": 40} for n in range(2)],
    "categories": [{"id": 1, "name": "ant", "keypoints": CORNERS}, {"id": 4, "name": "bee", "keypoints": CORNERS}],
    "annotations": [
        {"id": n + 1, "image_id": 0, "category_id": (1, 4, 1)[n]} | block_record(*box) for n, box in enumerate(BLOCKS)
    ],
}


def read(edit=lambda document: None, masks=True, **options):
    document = copy.deepcopy(CLEAN)
    edit(document)
    for number in range(2):
        Image.new("RGB", (40, 30)).save(f"{number}.png")
    Path("a.json").write_text(json.dumps(document))
    return open_detection(Path(), annotations=Path("a.json"), with_masks=masks, with_keypoints=True, **options)


def each(change, kind="annotations"):
    return lambda document: [record.update(change(record)) for record in document[kind]]


def without(*keys, kind="annotations"):
    return lambda document: [record.pop(key) for record in document[kind] for key in keys]


def first(**values):
    return lambda document: document["annotations"][0].update(values)


def bitmap(x, y, width, height):
    pixels = np.zeros((30, 40), dtype=np.uint8, order="F")
    pixels[y : y + height, x : x + width] = 1
    return pixels


def compressed(record):
    return {"segmentation": {"size": [30, 40], "counts": coco_mask.encode(bitmap(*record["bbox"]))["counts"].decode()}}


def runs(record):
    edges = np.flatnonzero(np.diff(np.r_[0, bitmap(*record["bbox"]).ravel(order="F"), 2]))
    return {"segmentation": {"size": [30, 40], "counts": np.diff([0, *edges]).tolist()}}


def as_roboflow(document):
    each(lambda _: {"supercategory": "insects"}, "categories")(document)
    document["categories"].insert(0, {"id": 0, "name": "insects", "supercategory": "none"})


def as_via(document):
    document["categories"].append({"id": 9, "name": "ant"})
    document["annotations"][2]["category_id"] = 9


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: None,
        without("id", "area", "iscrowd", "num_keypoints"),
        without("bbox"),
        without("height", "width", kind="images"),
        each(lambda r: {"id": 0, "iscrowd": False, "area": 1200}),
        each(lambda r: {"iscrowd": "0", "area": str(r["area"]), "bbox": list(map(str, r["bbox"]))}),
        each(lambda r: {"segmentation": r["segmentation"][0]}),
        each(lambda r: {"segmentation": np.reshape(r["segmentation"], (-1, 2)).tolist()}),
        each(lambda r: {"segmentation": [[1, 1, 5, 5], [], *r["segmentation"]]}),
        each(lambda r: {"keypoints": np.reshape(r["keypoints"], (-1, 3)).tolist()}),
        each(compressed),
        each(lambda r: runs(r) | {"bbox": []}),
        as_roboflow,
        as_via,
        lambda document: document["annotations"].append(document["annotations"][0] | {"bbox": [5, 5, 0, 9]}),
        lambda document: document["annotations"].append(document["annotations"][0] | {"bbox": [41, 5, 3, 9]}),
    ],
)
def test_a_file_as_any_tool_writes_it_gives_the_same_objects(edit):
    dataset = read(edit)
    target = dataset[0][1]
    assert (dataset.classes, dataset.truth.category_ids) == (["ant", "bee"], [1, 4])
    assert target["labels"].tolist() == [0, 1, 0]
    assert target["boxes"].tolist() == [[x, y, x + w, y + h] for x, y, w, h in BLOCKS]
    assert np.array_equal(target["masks"], [bitmap(*box) for box in BLOCKS])
    assert target["keypoints"].flatten(1).tolist() == [record["keypoints"] for record in CLEAN["annotations"]]
    assert dataset.truth.of_image(0)["area"].tolist() == [200, 192, 81]
    assert {key: value.shape for key, value in dataset[1][1].items()} == {
        "boxes": (0, 4),
        "labels": (0,),
        "masks": (0, 30, 40),
        "keypoints": (0, 4, 3),
    }


def test_a_used_id_0_is_a_class_and_so_is_any_other_unused_category():
    def edit(document):
        as_roboflow(document)
        document["annotations"][1]["category_id"] = 0

    assert read(edit).classes == ["insects", "ant", "bee"]


@pytest.mark.parametrize("nothing", [[], [[]], None])
def test_an_object_may_have_no_mask(nothing, caplog):
    assert read(first(segmentation=nothing))[0][1]["masks"].sum((1, 2)).tolist() == [0, 192, 81]
    assert "1 objects have no mask" in caplog.text


def test_a_box_task_never_parses_masks():
    assert "masks" not in read(first(segmentation={"counts": "nonsense"}), masks=False)[0][1]


def test_a_box_that_reaches_outside_is_clipped_for_training_and_scored_as_it_is(caplog):
    dataset = read(first(bbox=[-3, 20, 10, 15], area=100))
    assert dataset[0][1]["boxes"][0].tolist() == [0, 20, 7, 30]
    assert dataset.truth.of_image(0)["bbox"][0].tolist() == [-3, 20, 10, 15]
    assert "1 boxes reach outside their images, and are clipped for training: 0.png" in caplog.text


def test_crowds_are_left_out_of_training_unless_they_are_all_there_is():
    dataset = read(first(iscrowd=True))
    assert [len(values) for values in dataset[0][1].values()] == [2] * 4
    assert dataset.truth.of_image(0)["iscrowd"].tolist() == [True, False, False]
    with pytest.raises(UserError, match=r"all 3 annotations are crowd regions.*crowd_as_instances"):
        read(each(lambda _: {"iscrowd": 1}))
    assert len(read(each(lambda _: {"iscrowd": 1}), crowd_as_instances=True)[0][1]["boxes"]) == 3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (each(lambda _: {"bbox": [20, 15, 38, 29]}), "3 of its 3 boxes .* another format"),
        (each(lambda _: {"bbox": [0.5, 0.5, 0.2, 0.1]}), "look like fractions"),
        (first(bbox=[1, 2, 3]), r"annotations\[0\] has the bbox \[1, 2, 3\]"),
        (first(bbox=None, segmentation=[]), r"annotations\[0\] has no `bbox`"),
        (first(segmentation=[[1, 2, 3, 4, 5, 6, 7]]), r"annotations\[0\] has a `segmentation`"),
        (first(segmentation={"size": [30, 40], "counts": [5, 5]}), "runs add up to 10"),
        (first(segmentation={"size": [40, 30], "counts": [600, 600]}), r"0.png has .* RLE masks has \(40, 30\)"),
        (first(keypoints=[1, 2, 2]), r"annotations\[0\] has the keypoints"),
        (each(lambda _: {"segmentation": []}), "has no masks"),
        (without("keypoints"), "has no keypoints"),
        (lambda document: document["categories"][1].update(keypoints=["head"]), "ant, bee have different keypoints"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(edit, message):
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        read(edit)


@settings(max_examples=200)
@given(st.data())
def test_any_value_in_any_field_loads_or_gives_a_message(data):
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
    keys = st.sampled_from(["size", "counts"])
    values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=8) | st.dictionaries(keys, inner))

    def edit(document):
        record = data.draw(st.sampled_from([document, *(record for part in document.values() for record in part)]))
        record[data.draw(st.sampled_from(sorted(record)))] = data.draw(values)

    try:
        outcome = str(read(edit)[0][1].keys())
    except UserError as error:
        outcome = str(error)
    assert any(word in outcome for word in ("boxes", "a.json", ".png"))


def test_a_corrected_box_changes_the_fingerprint():
    assert read().fingerprint == read().fingerprint != read(first(bbox=[2, 3, 20, 11])).fingerprint


@pytest.mark.parametrize(
    "names",
    [
        ["nose", "left_eye", "right_eye"],
        ["Nose", "LEye", "REye"],
        ["tail", "front paw L", "front paw R"],
        ["lip", "leftear", "rightear"],
        ["top", "topLeft", "topRight"],
    ],
)
def test_flip_pairs_follow_from_the_names(names):
    assert flip_pairs(names) == [(1, 2)]


def test_flip_pairs_and_sigmas_can_be_set():
    assert flip_pairs(["a", "b", "c"]) == []
    assert flip_pairs(["a", "b", "c"], [["a", "2"]]) == [(0, 2)]
    with pytest.raises(UserError, match="no keypoint 'd'"):
        flip_pairs(["a", "b", "c"], [["a", "d"]])
    assert oks_sigmas(["Left Hip", "nose"]) == [0.107, 0.026]
    assert oks_sigmas(["a", "b"], [0.1]) == [0.1, 0.1]
    with pytest.raises(UserError, match="each of the 3 keypoints"):
        oks_sigmas(["a", "b", "c"], [0.1, 0.2])


@pytest.mark.real_data
@pytest.mark.parametrize("kind", ["instances", "person_keypoints"])
def test_real_coco_gives_what_pycocotools_gives(real_data, kind):
    dataset = open_detection(real_data / "coco", "val", with_masks=True, with_keypoints=kind != "instances")
    reference = COCO(real_data / "coco" / "annotations" / f"{kind}_val2017.json")
    assert dataset.truth.shapes.areas.sum() == pytest.approx(sum(record["area"] for record in reference.anns.values()))
    for position in range(0, len(dataset), 8):
        target = dataset[position][1]
        records = [record for record in reference.imgToAnns[dataset.index.image_id(position)] if not record["iscrowd"]]
        assert [dataset.classes[label] for label in target["labels"]] == [
            reference.cats[r["category_id"]]["name"] for r in records
        ]
        for place, record in enumerate(records):
            x, y, width, height = record["bbox"]
            torch.testing.assert_close(
                target["boxes"][place], torch.tensor([x, y, x + width, y + height]), rtol=0, atol=0.02
            )
            assert np.array_equal(target["masks"][place], reference.annToMask(record))
            assert "keypoints" not in record or target["keypoints"][place].flatten().tolist() == record["keypoints"]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda record: {"segmentation": [[value / 40 for value in record["segmentation"][0]]]}, "masks"),
        (
            lambda record: {"keypoints": [v if n % 3 == 2 else v / 40 for n, v in enumerate(record["keypoints"])]},
            "keypoints",
        ),
        (lambda record: {"bbox": [record["bbox"][n] + (n < 2) * record["bbox"][n - 2] / 2 for n in range(4)]}, "masks"),
    ],
    ids=["polygons as fractions", "keypoints as fractions", "boxes by their centres"],
)
def test_masks_or_keypoints_in_another_format_than_their_boxes_are_refused(change, kind):
    def in_larger_images(document):
        each(change)(document)
        each(lambda image: {"height": 60, "width": 60}, "images")(document)

    with pytest.raises(UserError, match=f"the {kind} of most objects lie away from their boxes"):
        read(in_larger_images)


@given(st.integers(0, 1000), st.floats(0.001, 0.999))
@settings(max_examples=30)
def test_a_compressed_rle_has_to_cover_its_image(seed, density):
    bitmap = np.asfortranarray(np.random.RandomState(seed).rand(300, 40) < density**4, dtype=np.uint8)
    counts = coco_mask.encode(bitmap)["counts"].decode()
    assert pack_mask({"size": [300, 40], "counts": counts})[0]
    with pytest.raises(ValueError, match="add up to 12000, not to 301 × 40"):
        pack_mask({"size": [301, 40], "counts": counts})


def test_cvats_turned_boxes_are_counted(blocks, caplog):
    def turn(document):
        for record, angle in zip(document["annotations"], (0.0, 30.0, 270.0), strict=False):
            record["attributes"] = {"occluded": False, "rotation": angle}

    edit_blocks("train", turn)
    open_detection(Path("blocks"))
    assert "2 boxes are turned" in caplog.text
