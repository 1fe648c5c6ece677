"""DATASETS.OBJECT_FIELDS, from the files to the targets and the evaluators' ground truth."""

import json
import math
from pathlib import Path
from typing import Annotated

import pytest
import torch
from torch.utils.data import Dataset, Subset

from framework import DATASETS, EVALUATORS, ObjectField, UserError, Vocabulary, make_data_loader, train
from framework.cli import main
from framework.data.datasets.build import build_test_set, build_training_set
from tests.block_files import edit_blocks
from tests.dataset_files import write, write_image
from tests.runs import BLOCKS, config

NAMES = ["occluded", "age", "colour"]
# Each object's values as a file spells them, and as a target gives them.
ROWS = [(True, 3.5, "red"), (False, 12, "żółty"), (None, None, None), (False, -1e3, "blue")]
CODED = {"occluded": [1, 0, -1, 0], "age": [3.5, 12, math.nan, -1000], "colour": [1, 2, -1, 0]}
FIELDS = {
    "occluded": ObjectField("flag"),
    "age": ObjectField("number"),
    "colour": ObjectField("text", ["blue", "red", "żółty"]),
}


def write_coco(records, split="train"):
    write_image(f"d/{split}/a.png", 200, 20)
    annotations = [
        {"id": n, "image_id": 1, "category_id": 1, "bbox": [5 * n, 1, 4, 9], "area": 36, "iscrowd": 0} | record
        for n, record in enumerate(records)
    ]
    images = [{"id": 1, "file_name": "a.png", "width": 200, "height": 20}]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "car"}]}
    write(f"d/annotations/instances_{split}.json", json.dumps(document))


def write_values(values, split="train"):
    write_coco([{"x": value} for value in values], split)


def write_voc(inner):
    write_image("d/a.png", 200, 20)
    box = "<bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>10</ymax></bndbox>"
    objects = (f"<object><name>car</name>{box.format(5 * n, 5 * n + 4)}{text}</object>" for n, text in enumerate(inner))
    write("d/a.xml", f"<annotation>{''.join(objects)}</annotation>")


def write_cvat(shapes):
    write_image("d/images/a.png", 200, 20)
    image = f'<image id="0" name="a.png" width="200" height="20">{"".join(shapes)}</image>'
    write("d/annotations.xml", f"<annotations><version>1.1</version>{image}</annotations>")


def named(rows=ROWS):
    return [{name: value for name, value in zip(NAMES, row, strict=True) if value is not None} for row in rows]


def elements(template, rows=ROWS):
    return ["".join(template.format(*item) for item in record.items()) for record in named(rows)]


def reading(names, *overrides, tested=False):
    data = {"ROOT": "d", "OBJECT_FIELDS": names} | ({} if tested else {"TEST": []})
    return config(BLOCKS, "DATASETS", data, *overrides)


def assert_columns(target, expected):
    for name, values in expected.items():
        assert target[name].tolist() == pytest.approx(values, nan_ok=True)


LAYOUTS = {
    "coco keys": lambda: write_coco(named()),
    "coco attributes": lambda: write_coco([{"attributes": record} for record in named()]),
    "coco, irregular": lambda: write_coco([dict(zip(NAMES, row, strict=True)) | {"area": None} for row in ROWS]),
    "coco, as text": lambda: write_coco([{key: f" {value}" for key, value in each.items()} for each in named()]),
    "voc elements": lambda: write_voc(text or "<colour>Unspecified</colour>" for text in elements("<{0}>{1}</{0}>")),
    "cvat": lambda: write_cvat(
        f'<box label="car" xtl="{5 * n}" ytl="1" xbr="{5 * n + 4}" ybr="10">{text}</box>'
        for n, text in enumerate(elements('<attribute name="{}">{}</attribute>'))
    ),
    "voc from cvat": lambda: write_voc(
        f"<attributes>{text}</attributes>"
        for text in elements("<attribute><name>{}</name><value>{}</value></attribute>")
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_fields_also_from_the_cache(layout):
    LAYOUTS[layout]()
    assert "age" not in build_training_set(reading([]))[0][1]
    for _ in range(2):
        dataset = build_training_set(reading(NAMES))
        target = dataset[0][1]
        assert dataset.vocabulary.object_fields == FIELDS
        assert_columns(target, CODED)
        assert [target[name].dtype for name in NAMES] == [torch.int64, torch.float32, torch.int64]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_misspelt_name_gets_a_suggestion(layout):
    LAYOUTS[layout]()
    with pytest.raises(UserError, match=r"has a value for `color`\. Did you mean colour\?"):
        build_training_set(reading(["age", "color"]))


@pytest.mark.parametrize(
    ("values", "entry", "field", "coded"),
    [
        ([0, 1.0, "1", "Yes", "no", "n/a"], "x", ObjectField("flag"), [0, 1, 1, 1, 0, -1]),
        ([0, 1], "x:number", ObjectField("number"), [0, 1]),
        ([0, 2, "", "NaN", math.inf], "x", ObjectField("number"), [0, 2, math.nan, math.nan, math.nan]),
        ([10, 9.0, "9"], "x:text", ObjectField("text", ["9", "10"]), [1, 0, 0]),
        (["none", "dent", "__undefined__"], "x", ObjectField("text", ["dent", "none"]), [1, 0, -1]),
        (["é", "e\u0301", 38], "x", ObjectField("text", ["38", "é"]), [1, 1, 0]),
    ],
)
def test_the_values_decide_the_kind_unless_the_name_gives_it(values, entry, field, coded):
    write_values(values)
    dataset = build_training_set(reading([entry]))
    assert dataset.vocabulary.object_fields == {"x": field}
    assert_columns(dataset[0][1], {"x": coded})


@pytest.mark.parametrize(
    ("values", "entries", "message"),
    [
        ([*range(20), "old"], ["x"], "look like numbers, but 'old' cannot"),
        ([2, "1,5"], ["x"], "look like numbers, but '1,5' cannot"),
        ([0, 1, 2], ["x:flag"], "is a flag, but it has the values '2'"),
        ([1, [2, 3]], ["x"], r"annotations\[1\] has a list as its `x`"),
        ([None, ""], ["x"], "no object in .* has a value for `x`"),
        ([1], ["x", "x:text"], "one name twice"),
        ([1], ["size"], r"write `attributes\.size`"),
    ],
)
def test_what_cannot_be_coded_is_refused(values, entries, message):
    write_values(values)
    with pytest.raises(UserError, match=message):
        build_training_set(reading(entries))


def test_check_data_says_what_a_field_holds_and_finds_its_faults(capsys):
    write_coco(named())
    write_coco(named()[:2], "val")

    def check(*names):
        write("a.yaml", json.dumps({"_BASE_": str(BLOCKS), "DATASETS": {"OBJECT_FIELDS": names}}))
        return main(["check-data", "--data", "d", "--config", "a.yaml"])

    assert check("colour") == 0
    assert "`colour` is text ('blue', 'red', 'żółty'). 3 of the 4 training objects" in capsys.readouterr().out
    assert check("color", "age:flag") != 0
    shown = "".join(capsys.readouterr())
    assert "Did you mean colour?" in shown
    assert "`age` is a flag, but it has the values" in shown


def test_ids_that_float32_would_merge_get_a_warning(caplog):
    write_values([2**24, 2**24 + 1])
    build_training_set(reading(["x"]))
    assert "write `x:text`" in caplog.text


def test_an_attribute_is_reached_past_a_key_of_its_name():
    write_coco([{"attributes": {"area": "north", "difficult": True}}, {"attributes": {"area": "east"}}])
    target = build_training_set(reading(["attributes.area", "attributes.difficult"]))[0][1]
    assert_columns(target, {"attributes.area": [1, 0], "attributes.difficult": [1, -1]})
    with pytest.raises(UserError, match=r"write `attributes\.difficult`"):
        build_training_set(reading(["difficult"]))


def test_vocs_own_flags_and_actions_are_read_and_its_parts_are_not():
    first = "<difficult>1</difficult><Truncated>0</Truncated><actions><jumping>1</jumping></actions>"
    write_voc([first, "<truncated>1</truncated><part><name>head</name><truncated>0</truncated></part>"])
    target = build_training_set(reading(["difficult", "truncated", "jumping"]))[0][1]
    assert_columns(target, {"difficult": [1, -1], "truncated": [0, 1], "jumping": [1, -1]})


def test_cvats_own_fields_are_read_and_grouped_shapes_give_their_first_value():
    polygon = '<polygon label="car" points="{0},1;{0},9;50,9" occluded="{1}" z_order="{0}" group_id="{2}">{3}</polygon>'
    colour = '<attribute name="colour">{}</attribute>'.format
    shapes = [(1, 1, 7, colour("__undefined__")), (2, 0, 0, colour("blue")), (3, 0, 7, colour("red"))]
    write_cvat([*(polygon.format(*each) for each in shapes), polygon.format(2, 1, 0, colour("tan"))])
    target = build_training_set(reading(["occluded", "z_order", "colour"]))[0][1]
    assert_columns(target, {"occluded": [1, 0], "z_order": [1, 2], "colour": [1, 0]})  # the last is a duplicate


def test_fields_stay_with_their_boxes_through_the_repairs():
    records = [{"image_id": 7}, {}, {"bbox": [3, 3, 0, 0]}, {"iscrowd": 1}, {"bbox": [5, 1, 4, 9]}, {}]
    write_coco([record | {"x": 10 * number} for number, record in enumerate(records)])
    target = build_training_set(reading(["x"]))[0][1]
    assert target["x"].tolist() == [10, 40, 50]  # COCO keeps a duplicate
    assert target["boxes"][:, 0].tolist() == [5, 5, 25]


def test_all_splits_share_one_coding_which_has_the_values_of_each():
    write_values(["9", "XL", "M"])
    write_values([9, 10], "val")
    cfg = reading(["x"], tested=True)
    training = build_training_set(cfg)
    assert training.vocabulary.object_fields["x"].values == ("10", "9", "M", "XL")
    assert training[0][1]["x"].tolist() == [1, 3, 2]
    assert build_test_set(cfg, cfg.DATASETS.TEST[0], training.vocabulary)[0][1]["x"].tolist() == [1, 0]


def test_a_test_set_is_coded_as_the_weights_say_and_a_new_value_equals_no_prediction(caplog):
    write_values(["red", "pink", None], "val")
    write_values([1])
    cfg = reading(["x"], tested=True)
    tested = build_test_set(cfg, cfg.DATASETS.TEST[0], Vocabulary(["car"], [], {"x": FIELDS["colour"]}))
    assert tested[0][1]["x"].tolist() == [1, 3, -1]
    assert "did not have: 'pink'" in caplog.text
    with pytest.raises(UserError, match="`x` is a number, but it has the values 'red', 'pink'"):
        build_test_set(cfg, cfg.DATASETS.TEST[0], Vocabulary(["car"], [], {"x": FIELDS["age"]}))


def test_a_joined_dataset_without_the_field_has_no_values(caplog):
    write_values([3, 4])
    write_coco([{}], "val")
    both = [{"NAME": "detection", "ARGS": {"split": split}} for split in ("train", "val")]
    dataset = build_training_set(reading(["x"], "DATASETS.TRAIN", both))
    assert dataset[1][1]["x"].isnan().tolist() == [True]
    assert "instances_val.json: none of its objects has a value for `x`" in caplog.text


def test_only_the_fields_that_are_read_count_in_the_fingerprint():
    def fingerprints(values):
        write_values(values)
        return [build_training_set(reading(names)).fingerprint for names in ([], ["x"])]

    (plain, first), (same, second), (_, third) = map(fingerprints, (["a", "b"], ["b", "a"], ["a", "cc"]))
    assert plain == same
    assert len({plain, first, second, third}) == 4


@pytest.fixture
def marked(blocks):
    """Gives each block its colour's name, its number within the file, and the side that its keypoint 0 is on."""

    def mark(document):
        names = {each["id"]: each["name"] for each in document["categories"]}
        for record in document["annotations"]:
            record |= {"paint": names[record["category_id"]], "x1": record["bbox"][0]}
            record["attributes"] = {"facing": ["Left", "Right", "Rear", None][record["id"] % 4], "n": record["id"]}

    for split in ("train", "val"):
        edit_blocks(split, mark)
    return lambda *overrides: blocks("DATASETS.OBJECT_FIELDS", ["paint", "x1", "facing", "n"], *overrides)


@DATASETS.register("all_of")
class AllOf(Subset):
    def __init__(self, dataset: Annotated[Dataset, DATASETS]):
        super().__init__(dataset, range(len(dataset)))
        self.classes = dataset.classes


MIXING = [{"NAME": name, "ARGS": {"p": 1}} for name in ("mosaic", "mixup", "copy_paste")]
CUTTING = [{"NAME": "crop", "ARGS": {"min_fraction": 0.2}}, "iou_crop", {"NAME": "shift", "ARGS": {"pixels": 70}}]
CUTTING.append({"NAME": "crop_around_objects", "ARGS": {"input_size": [32], "min_visible": 0.6}})


@pytest.mark.parametrize("transform", [*MIXING, *CUTTING], ids=str)
@pytest.mark.parametrize("is_static", [False, True])
def test_fields_follow_their_boxes_through_the_transforms_even_in_a_wrapper(marked, transform, is_static):
    keys = ("INPUT.TRAIN_TRANSFORMS", ["flip", transform], "MODEL.STATIC_SHAPES", is_static)
    cfg = marked("DATASETS.TRAIN", [{"NAME": "all_of", "ARGS": {"dataset": "detection"}}], *keys)
    records = {each["id"]: each for each in edit_blocks("train", lambda _: None)["annotations"]}
    seen = 0
    for _, targets in make_data_loader(cfg):
        for target in targets:
            assert not {"handedness", "object_fields"} & target.keys()
            is_real = ~target["is_padding"] if is_static else slice(None)
            assert target["paint"][is_real].tolist() == (2 - target["labels"][is_real]).tolist()  # blue, green, red
            assert target["x1"][is_real].tolist() == [records[n]["x1"] for n in target["n"][is_real].tolist()]
            seen += len(target["n"][is_real])
    assert seen > 5


@pytest.mark.parametrize(
    ("flips", "pairs", "expected"),
    [
        (1, None, [2, 0, 1, -1]),
        (2, None, [0, 2, 1, -1]),
        (1, [], [0, 2, 1, -1]),
        (1, [["Rear", "Left"]], [1, 2, 0, -1]),
    ],
)
def test_left_and_right_change_places_in_a_flip(marked, flips, pairs, expected):
    transforms = [*[{"NAME": "flip", "ARGS": {"p": 1}}] * flips, "resize_short_side", MIXING[0]]
    loader = make_data_loader(marked("INPUT.TRAIN_TRANSFORMS", transforms, "INPUT.FIELD_FLIP_PAIRS", pairs))
    rows = [(each["n"].long() % 4, each["facing"]) for _, targets in loader for each in targets]
    numbers, facing = map(torch.cat, zip(*rows, strict=True))
    assert set(zip(numbers.tolist(), facing.tolist(), strict=True)) == set(enumerate(expected))  # Left, Rear, Right


def test_fields_follow_oriented_boxes(marked):
    keys = ("MODEL.NAME", "oriented_fcos", "INPUT.TRAIN_TRANSFORMS", ["flip", CUTTING[0], MIXING[0]])
    targets = [target for _, batch in make_data_loader(marked(*keys)) for target in batch]
    assert sum(len(target["contours"]) for target in targets) > 5
    assert all(target["paint"].tolist() == (2 - target["labels"]).tolist() for target in targets)


def test_a_flip_pair_that_no_field_has_is_refused(marked):
    with pytest.raises(UserError, match="are not two values of one of the text fields"):
        make_data_loader(marked("INPUT.FIELD_FLIP_PAIRS", [["Left", "red"]]))


@pytest.mark.parametrize("dataset", ["detection", "doubles_n"])
def test_evaluators_get_the_fields_of_held_out_objects_and_of_crowds(marked, dataset):
    truths = []

    @DATASETS.register("doubles_n")
    class DoublesN(DATASETS.get("detection")):
        def target(self, position):
            target = super().target(position)
            return target | {"n": 2 * target["n"]}

    @EVALUATORS.register("keeps_truth")
    class KeepsTruth:
        higher_is_better = ("top1",)

        def process(self, predictions, targets):
            truths.extend(targets)

        def compute(self):
            return {"top1": 0}

    Path("blocks/annotations/instances_val.json").unlink()
    document = edit_blocks("train", lambda d: [each.update(iscrowd=each["id"] % 2) for each in d["annotations"]])
    tested = [{"NAME": dataset, "ARGS": {"split": "val"}}]
    train(marked("TEST.EVALUATORS", "keeps_truth", "DATASETS", {"HOLDOUT": 0.4, "TEST": tested}, "SOLVER.MAX_ITER", 1))
    assert any(truth["iscrowd"].any() for truth in truths)
    for truth in truths:
        own = [each for each in document["annotations"] if each["image_id"] == truth["image_id"]]
        factors = [2 if dataset == "doubles_n" and not each["iscrowd"] else 1 for each in own]
        assert truth["n"].tolist() == [factor * each["id"] for factor, each in zip(factors, own, strict=True)]
        assert truth["x1"].tolist() == truth["boxes"][:, 0].tolist()


def test_a_dataset_that_drops_a_field_is_named(marked):
    @DATASETS.register("boxes_alone")
    class BoxesAlone(DATASETS.get("detection")):
        def target(self, position):
            return {key: value for key, value in super().target(position).items() if key != "paint"}

    with pytest.raises(UserError, match="its target has no `paint`"):
        next(make_data_loader(marked("DATASETS.TRAIN", ["boxes_alone"])))
