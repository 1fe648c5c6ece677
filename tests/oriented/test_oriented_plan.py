import pytest

from framework.workbench.plan.planning import make_plan
from tests.oriented.bars import SCENES, write_bars

NO_PROBES = ("MODEL.BACKBONE.WEIGHTS", "")


def planned(*overrides, data="bars"):
    return make_plan(["DATASETS.ROOT", str(data), "DATASETS.HOLDOUT", "0", *NO_PROBES, *overrides])


@pytest.mark.parametrize("layout", ["yolo", "dota", "cvat", "cvat as coco", "cvat as voc", "label studio"])
def test_turned_boxes_get_the_oriented_recipe(layout):
    write_bars(layout)
    assert planned().base == "oriented_fcos_r18_small"


@pytest.mark.parametrize(
    ("layout", "scenes", "overrides", "base"),
    [
        ("dota", [[("red", 50, 50, 40, 20, 0), ("blue", 100, 80, 30, 20, 90)]], (), "faster_rcnn_r18_small"),
        ("yolo polygons", SCENES, (), "mask_rcnn_r18_small"),
        ("yolo polygons", SCENES, ("MODEL.NAME", "oriented_fcos"), "oriented_fcos_r18_small"),
        ("yolo", SCENES, ("MODEL.MASK_ON", "true"), "mask_rcnn_r18_small"),
        ("yolo", SCENES, ("MODEL.MASK_ON", "false"), "faster_rcnn_r18_small"),
        ("yolo", SCENES, ("MODEL.NAME", "faster_rcnn"), "faster_rcnn_r18_small"),
    ],
)
def test_upright_boxes_other_polygons_and_typed_keys_decide_otherwise(layout, scenes, overrides, base):
    write_bars(layout, scenes)
    assert planned(*overrides).base == base


def test_small_turned_boxes_get_tiles_that_are_rotated():
    write_bars(scenes=[[("red", 100 * n, 300, 40, 16, 25 * n) for n in range(1, 9)]], size=(1000, 1000))
    assert planned().settings["INPUT.TRAIN_TRANSFORMS"][0] == ["rescale", "crop_around_objects", "flip", "rotate"]


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "is_oriented"), [("drone", True), ("sachets", True), ("fruits_nuts", False)])
def test_real_data_gets_the_recipe_for_its_shapes(real_data, name, is_oriented):
    assert (planned(data=real_data / name).base == "oriented_fcos_r18_small") == is_oriented
