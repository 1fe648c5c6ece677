import json
from pathlib import Path

import pytest
import torch
from pycocotools import mask as coco_mask
from torchvision.transforms import v2

from framework import DATASETS, EVALUATORS, TRANSFORMS, UserError, train
from framework.data.inverse_transform import InverseTransform
from framework.detection.evaluation.results_file import score_file
from framework.detection.predict.postprocess import postprocess
from framework.eval_only import evaluate
from framework.structures import ImageBatch
from tests.block_files import edit_blocks
from tests.coco_reference import reference_scores
from tests.dataset_files import open_detection
from tests.runs import BLOCKS, results, standard_results, train_net

FINDER = ("MODEL.NAME", "colour_finder")
TRUTH = Path("blocks/annotations/instances_val.json")
KINDS = ("bbox", "segm", "keypoints")

TRANSFORMS.register("stock_pad")(v2.Pad)
TRANSFORMS.register("stock_center_crop")(v2.CenterCrop)


@TRANSFORMS.register("doubled")
def doubled(sample, move_boxes: bool = True):
    image, target = sample
    image = image.repeat_interleave(2, -1).repeat_interleave(2, -2)
    return image, target | ({"boxes": target["boxes"] * 2} if move_boxes else {})


def written(kind, folder="output/blocks"):
    return json.loads(Path(folder, f"detections_{kind}.json").read_text())


@pytest.mark.parametrize(
    "transforms",
    [
        "[]",
        "[doubled]",
        "[resize]",
        "[resize_short_side, {NAME: stock_pad, ARGS: {padding: [31, 7, 2, 50]}}]",
        "[{NAME: stock_pad, ARGS: {padding: [50]}}, {NAME: stock_center_crop, ARGS: {size: [170, 170]}}, doubled]",
    ],
)
def test_predictions_come_back_in_the_images_own_pixels(blocks, transforms):
    sizes = ("INPUT.SIZE", "[400, 250]", "INPUT.MIN_SIZE_TEST", 333)
    scores = evaluate(blocks(*FINDER, *sizes, "INPUT.TEST_TRANSFORMS", transforms))
    assert [scores[f"{kind}/AP"] for kind in KINDS] == pytest.approx([100] * 3)
    truth = json.loads(TRUTH.read_text())["annotations"]
    for found, record in zip(written("bbox"), truth, strict=True):
        assert (found["image_id"], found["category_id"]) == (record["image_id"], record["category_id"])
        assert found["bbox"] == pytest.approx(record["bbox"], abs=0.7)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ("[{NAME: flip, ARGS: {p: 1}}]", "may only resize, pad and crop"),
        ("[{NAME: doubled, ARGS: {move_boxes: false}}]", "changed the image's size .* but not its `boxes`"),
    ],
)
def test_test_transforms_that_cannot_be_undone_are_refused(blocks, transforms, message):
    with pytest.raises(UserError, match=message):
        evaluate(blocks(*FINDER, "INPUT.TEST_TRANSFORMS", transforms))


def test_a_mask_that_spans_its_box_is_pasted_at_the_images_own_size():
    half = torch.zeros(1, 1, 28, 28)
    half[..., 14:] = 1
    found = {"boxes": torch.tensor([[5.0, 10, 25, 20]]), "labels": torch.tensor([0]), "scores": torch.ones(1)}
    images = ImageBatch(torch.zeros(1, 3, 32, 32), [(25, 30)])
    (back,) = postprocess(
        [found | {"box_masks": half}], images, [InverseTransform((100, 120), (0.25, 0.25), (0, 0))], 1
    )
    assert coco_mask.toBbox(back["masks"][0]).tolist() == [60, 40, 40, 40]


def test_the_results_are_what_pycocotools_and_score_make_of_the_written_files(blocks):
    def roughen(document):
        document["annotations"][0]["iscrowd"] = 1
        for record in document["annotations"][1::3]:
            record["bbox"][2] -= 9

    edit_blocks("val", roughen)
    evaluate(blocks(*FINDER, "INPUT.MIN_SIZE_TEST", 23))
    expected = {}
    for kind in KINDS:
        scores = reference_scores(TRUTH, written(kind), kind, sigmas=[0.067] * 4)
        assert 10 < scores[f"{kind}/AP"] < 100
        assert score_file(TRUTH, Path(f"output/blocks/detections_{kind}.json")) == pytest.approx(scores, abs=1e-6)
        expected |= scores
    assert standard_results("output/blocks") == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_any_number_of_processes_counts_each_image_once(blocks):
    arguments = [*FINDER, "INPUT.MIN_SIZE_TEST", "23"]
    alone = evaluate(blocks(*arguments))
    train_net("--config", BLOCKS, "--eval-only", "--num-procs", 3, *arguments, "OUTPUT_DIR", "three")
    assert results("three") == alone
    assert all(written(kind, "three") == written(kind) for kind in KINDS)


def test_classes_are_joined_by_name_and_written_with_the_test_files_own_ids(blocks):
    def renumber(document):
        ids = {2: 1, 5: 0, 9: 2}
        document["categories"] = [each | {"id": ids[each["id"]]} for each in document["categories"][:2]]
        document["categories"].append({"id": 7, "name": "unused and unknown"})
        kept = [record for record in document["annotations"] if record["category_id"] != 9]
        document["annotations"] = [
            r | {"category_id": ids[r["category_id"]], "image_id": f"{r['image_id']}"} for r in kept
        ]
        for image in document["images"]:
            image["id"] = str(image["id"])

    truth = edit_blocks("val", renumber)["annotations"]
    scores = evaluate(blocks(*FINDER, "INPUT.TEST_TRANSFORMS", "[]"))
    assert (scores["bbox/AP"], scores["bbox/AP-blue"]) == (pytest.approx(100), None)
    assert [(r["image_id"], r["category_id"]) for r in written("bbox")] == [
        (r["image_id"], r["category_id"]) for r in truth
    ]

    edit_blocks("val", lambda document: document["annotations"][0].update(category_id=7))
    with pytest.raises(UserError, match=r"instances_val.json has classes that training does not declare: 'unused and"):
        evaluate(blocks(*FINDER))


def test_an_image_list_without_annotations_gets_the_detections_alone(blocks):
    truth = json.loads(TRUTH.read_text())
    edit_blocks("val", lambda document: document.pop("annotations"))
    TRUTH.rename(TRUTH.with_name("image_info_test-dev2017.json"))
    Path("blocks/val").rename("blocks/test2017")
    overrides = (*FINDER, "DATASETS.TEST.0.ARGS.split", "test-dev", "INPUT.TEST_TRANSFORMS", "[]")
    assert evaluate(blocks(*overrides)) == train(blocks(*overrides, "OUTPUT_DIR", "trained")) == {}
    for folder in ("output/blocks", "trained"):
        assert not Path(folder, "results.json").exists()
        assert reference_scores(truth, written("segm", folder), "segm")["segm/AP"] == pytest.approx(100)


def test_a_plain_dataset_is_scored_from_its_targets_beside_an_evaluator_of_ones_own(blocks):
    @DATASETS.register("plain_blocks")
    class PlainBlocks(list):
        def __init__(self):
            source = open_detection(Path("blocks"), "val", with_masks=True, with_keypoints=True)
            self.classes, self.keypoint_names = source.classes[::-1], source.keypoint_names
            ids = [image["id"] for image in json.loads(TRUTH.read_text())["images"]]  # they rank equal scores
            for (image, target), image_id in zip(source, ids, strict=True):
                self.append((image, target | {"labels": 2 - target["labels"], "image_id": image_id}))

    @EVALUATORS.register("box_error")
    class BoxError:
        largest = 0

        def process(self, predictions, targets):
            for found, target in zip(predictions, targets, strict=True):
                self.largest = max([self.largest, *(found["boxes"] - target["boxes"]).abs().flatten()])

        def compute(self):
            return {"box_error": self.largest}

    both = (
        "DATASETS.TEST",
        "[{NAME: detection, ARGS: {split: val}}, plain_blocks]",
        "TEST.EVALUATORS",
        "[coco, box_error]",
    )
    scores = evaluate(blocks(*FINDER, *both, "INPUT.MIN_SIZE_TEST", 40))
    second = {name.removeprefix("plain_blocks/"): value for name, value in scores.items() if "plain_blocks/" in name}
    assert second == pytest.approx({name: scores[name] for name in second})
    assert 0 < second["box_error"] < 2
    assert len(written("bbox", "output/blocks/plain_blocks")) == len(written("bbox"))


def test_labels_that_start_at_1_are_refused(blocks):
    with pytest.raises(UserError, match="predicted the label 3, but labels run from 0 to 2"):
        evaluate(blocks(*FINDER, "MODEL.ARGS.label_offset", 1))


def test_one_cap_serves_the_model_and_the_evaluator(blocks, caplog):
    scores = evaluate(blocks("MODEL.ARGS.score_threshold", 0, "TEST.DETECTIONS_PER_IMAGE", 2))
    assert len(written("bbox")) == 2 * 7
    assert {name for name in scores if name[7:].isdigit()} == {"bbox/AP50", "bbox/AP75", "bbox/AR1", "bbox/AR2"}
    assert "more than 2 objects, up to 3" in Path("output/blocks/log.txt").read_text()


def test_detections_that_an_image_list_has_no_category_for_are_not_dropped_silently(blocks):
    evaluate(blocks(*FINDER))
    edit_blocks("val", lambda document: (document.pop("annotations"), document["categories"][0].update(name="Red")))
    evaluate(blocks(*FINDER))
    assert "no category for 1 of the model's classes" in Path("output/blocks/log.txt").read_text()
    assert not Path("output/blocks/results.json").exists()
    edit_blocks("val", lambda document: document.update(categories=document["categories"][:1]))
    with pytest.raises(UserError, match="no category for 3 of the model's classes"):
        evaluate(blocks(*FINDER))


def test_an_argument_on_the_command_line_overrides_that_of_the_weights_and_leaves_the_others(blocks):
    train(blocks("SOLVER.MAX_ITER", 1, "MODEL.ARGS.center_radius", 2))
    evaluate(blocks("MODEL.ARGS.nms_threshold", 0.1))
    log = Path("output/blocks/eval/log.txt").read_text()
    assert "MODEL.ARGS.nms_threshold is 0.1, as given. The weights were trained with 0.6." in log
    assert "MODEL.ARGS.center_radius is 2.0, as the weights were trained." in log
    assert log.count("the weights were trained") == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("INPUT.TEST_TRANSFORMS", "{NAME: flip, ARGS: {p: 1}}"), "may only resize, pad and crop"),
        (("MODEL.MASK_ON", True), "predicts boxes alone"),
        (("MODEL.FCOS_HEAD", "retinanet_towers"), "is for MODEL.RETINANET_HEAD"),
        (("MODEL.NECK.ARGS.channels", 0), "channels has to be above 0"),
        (("MODEL.NAME", "retinanet", "MODEL.ARGS.aspect_ratios", "[]"), "aspect_ratios has to be above 0"),
        (("DATASETS", {"TRAIN": [], "TEST": [{"NAME": "detection", "ARGS": {"annotations": TRUTH}}]}), "--data or"),
        (("DATASETS.TEST.0.ARGS", {"annotations": TRUTH, "split": "test-dev"}), "Keep one"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_first_step(blocks, overrides, message):
    with pytest.raises(UserError, match=message):
        train(blocks(*overrides))
    assert not Path("output/blocks/metrics.jsonl").exists()


def test_trainings_images_never_stand_in_for_a_missing_folder(blocks):
    Path("blocks/val").rename("blocks/validation")
    assert evaluate(blocks(*FINDER))["bbox/AP50"] == 100
    Path("blocks/validation").rename("elsewhere")
    with pytest.raises(UserError, match=r"instances_val\.json: 7 of its 7 images are not in"):
        evaluate(blocks(*FINDER))


def test_ground_truth_needs_no_file_names_to_be_scored_against(blocks):
    scores = evaluate(blocks(*FINDER))
    edit_blocks("val", lambda document: [image.pop("file_name") for image in document["images"]])
    assert score_file(TRUTH, Path("output/blocks/detections_bbox.json"))["bbox/AP"] == scores["bbox/AP"]
