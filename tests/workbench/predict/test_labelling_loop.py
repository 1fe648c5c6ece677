"""Predictions go into a labelling tool, and its corrections come back as the data."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from PIL import Image

from framework import DATASETS, UserError, train
from framework.cli import main
from tests import tool_files as tools
from tests.block_files import edit_blocks, write_blocks
from tests.dataset_files import boxes_in, expected_boxes, write, write_coco, write_voc, write_yolo_labels
from tests.releases import check_out, run_release
from tests.runs import BLOCKS, config, final_weights
from tests.workbench.predict.test_predict_video import write_clip

FINDER = ("MODEL.NAME", "colour_finder", "SOLVER.MAX_ITER", 1)
FORMATS = {"coco": "annotations.json", "yolo": "data.yaml", "label-studio": "label_studio.json"}
COLOURS = ["red", "green", "blue"]
PHOTOS = {f"p{number}": (64 + number, 48) for number in range(6)}
CORRECTED = [(f"p{n}", 64 + n, 48, [(COLOURS[(n + 1) % 3], 2, 3, 20 + n, 30)]) for n in range(3)]

each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finder")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("VISIONRIG_CACHE", str(folder / "cache"))
        write_blocks(folder / "blocks")
        train(config(BLOCKS, *FINDER))
    return folder / "output/blocks/model_final.pth"


def draw(file, size, shift=0):
    """Draws a photo in which the model finds one red block."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", size)
    image.paste((255, 0, 0), (5 + shift, 6, 30 + 2 * shift, 40 - shift))
    image.save(file)


def predict(weights, name, *options, source="photos", output="d"):
    arguments = ["--weights", str(weights), "--input", source, "--output", output, "--format", name, *options]
    assert main(["predict", *arguments]) == 0


@pytest.fixture
def predicted(weights):
    def run(name, **options):
        for number, (stem, size) in enumerate(PHOTOS.items()):
            draw(f"photos/{stem}.png", size, 3 * number)
        predict(weights, name, **options)

    return run


def put(tool, folder="d", images=CORRECTED):
    """Unpacks a tool's export, without its copies of the images, into a folder."""
    tool(images, "export")
    shutil.copytree("export", folder, ignore=shutil.ignore_patterns("*.png"), dirs_exist_ok=True)
    shutil.rmtree("export")


def coco_export(images, root):
    write_coco(f"{root}/annotations/instances_default.json", f"{root}/images", images, COLOURS)


def coco_of_our_name(images, root):
    write_coco(f"{root}/annotations.json", f"{root}/images", images, COLOURS)


def coco_beside_the_images(images, root):
    write_coco(f"{root}/images/annotations.json", f"{root}/images", images, COLOURS)


def voc_export(images, root):
    write_voc(f"{root}/Annotations", f"{root}/JPEGImages", images, f"{root}/ImageSets/Main/default.txt")


def voc_beside_the_images(images, root):
    write_voc(f"{root}/images", f"{root}/images", images)


def labelme_beside_the_images(images, root):
    tools.labelme(images, f"{root}/images")


def label_studio_of_our_name(images, root):
    tools.label_studio(images, root)
    Path(root, "export.json").rename(Path(root, "label_studio.json"))


def labelimg_yolo(images, root):
    write_yolo_labels(f"{root}/images", f"{root}/images", images, sorted(COLOURS))
    write(f"{root}/images/classes.txt", "\n".join(sorted(COLOURS)))


def label_studio_yolo(images, root):
    write_yolo_labels(f"{root}/labels", f"{root}/images", images, sorted(COLOURS))
    write(f"{root}/classes.txt", "\n".join(sorted(COLOURS)))


def darknet_export(images, root):
    write_yolo_labels(f"{root}/obj_train_data", f"{root}/obj_train_data", images, sorted(COLOURS))
    write(f"{root}/obj.names", "\n".join(sorted(COLOURS)))
    write(f"{root}/obj.data", "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n")
    write(f"{root}/train.txt", "".join(f"data/obj_train_data/{each[0]}.png\n" for each in images))


def ultralytics_export(images, root):
    write_yolo_labels(f"{root}/labels", f"{root}/images", images, sorted(COLOURS))
    write(f"{root}/data.yaml", yaml.safe_dump({"train": "images", "names": sorted(COLOURS)}))


EXPORTS = [
    *tools.TOOLS,
    *(coco_export, coco_of_our_name, coco_beside_the_images, voc_export, voc_beside_the_images),
    *(labelme_beside_the_images, label_studio_of_our_name),
    *(labelimg_yolo, label_studio_yolo, darknet_export, ultralytics_export),
]


@each_format
def test_any_tools_corrections_win_and_the_other_images_are_left_out_and_counted(predicted, name, caplog):
    predicted(name, output="unedited")
    for tool in EXPORTS:
        for with_images in (False, True):
            shutil.rmtree("d", ignore_errors=True)
            shutil.copytree("unedited", "d")
            tool(CORRECTED, "d") if with_images else put(tool)
            caplog.clear()
            assert boxes_in() == expected_boxes(CORRECTED), (tool, with_images)
            assert "3 images have no corrections, and were left out: p3.png, p4.png" in caplog.text, (tool, with_images)


def test_yolo_labels_beside_the_images_go_by_the_classes_of_our_data_yaml(predicted):
    predicted("yolo")
    put(lambda images, root: write_yolo_labels(root, root, images, COLOURS), "d/images")
    assert boxes_in() == expected_boxes(CORRECTED)


@each_format
def test_unedited_predictions_are_read_with_a_warning_if_alone_or_named(predicted, name, caplog):
    predicted(name)
    alone = boxes_in()
    assert alone.keys() == PHOTOS.keys()
    assert "are a model's predictions, with no corrections" in caplog.text
    put(tools.cvat)
    assert boxes_in(f"d/{FORMATS[name]}") == boxes_in(layout=name.replace("-", "_")) == alone != boxes_in()


def test_a_yolo_label_that_is_edited_in_place_is_read_with_the_others_and_competes_as_an_equal(predicted, caplog):
    predicted("yolo")
    before = boxes_in()
    write("d/labels/p0.txt", "2 0.5 0.5 0.5 0.5\n")
    write("d/labels/classes.txt", "\n".join(COLOURS))
    assert boxes_in() == before | {"p0": (64, 48, [("blue", 16, 12, 48, 36)])}
    assert "labels/p3.txt and 2 more are a model's predictions" in caplog.text
    put(labelme_beside_the_images)
    with pytest.raises(UserError, match=r"(?s)labels differ.*yolo.*labelme"):
        boxes_in()


@each_format
def test_predictions_that_were_copied_without_their_ledger_do_not_win_either(predicted, name):
    predicted(name)
    Path("d/.predicted.json").unlink()
    put(tools.cvat)
    with pytest.raises(UserError, match="labels differ"):
        boxes_in()
    put(voc_export)
    Path("d/annotations.xml").unlink()
    with pytest.raises(UserError, match="labels differ") if name != "label-studio" else nullcontext():
        assert boxes_in() == expected_boxes(CORRECTED)  # by Pascal VOC's priority


def test_predicting_into_a_dataset_with_no_format_leaves_its_background_images_in(weights):
    ultralytics_export(CORRECTED, "d")
    Path("d/labels/p0.txt").unlink()
    before = boxes_in()
    assert main(["predict", "--weights", str(weights), "--input", "d/images", "--output", "d"]) == 0
    assert (boxes_in(), boxes_in("d/data.yaml"), before["p0"]) == (before, before, (64, 48, []))


def test_editing_only_data_yaml_corrects_nothing(predicted):
    predicted("yolo")
    write("d/data.yaml", yaml.safe_dump({"train": "images", "names": COLOURS}))
    assert boxes_in().keys() == PHOTOS.keys()
    put(labelme_beside_the_images)
    assert boxes_in() == expected_boxes(CORRECTED)


def test_predictions_serve_as_the_training_split_beside_a_labelled_validation_split(predicted):
    predicted("coco", output="d/train")
    write_coco("d/val/labels.json", "d/val", CORRECTED, COLOURS)
    assert (boxes_in().keys(), boxes_in(split="val")) == (PHOTOS.keys(), expected_boxes(CORRECTED))


@pytest.mark.parametrize(("name", "tool"), [("coco", tools.cvat), ("yolo", coco_export), ("label-studio", voc_export)])
def test_a_second_batch_never_takes_the_place_of_images_that_an_export_labels(predicted, weights, name, tool, capsys):
    predicted(name)
    put(tool)
    for stem, size in PHOTOS.items():
        draw(f"next_day/{stem}.png", size, 1)
    arguments = ["predict", "--weights", str(weights), "--input", "next_day", "--output", "d", "--format", name]
    assert main(arguments) == 2
    assert "would replace the images that are labelled in" in printed(capsys)
    assert Path("d/images/p0.png").read_bytes() == Path("photos/p0.png").read_bytes()
    predict(weights, name, source="d/images")  # as the message advises
    assert boxes_in() == expected_boxes(CORRECTED)


def test_an_unrelated_dataset_in_the_output_folder_does_not_stop_a_second_batch(predicted):
    predicted("coco")
    tools.cvat([(f"other_{stem}", *rest) for stem, *rest in CORRECTED], "d/other")
    predicted("coco")
    assert boxes_in("d/annotations.json").keys() == PHOTOS.keys()


def test_corrections_that_cannot_be_read_stop_the_run(predicted):
    predicted("coco")
    tools.cvat(CORRECTED, "export")
    shutil.make_archive("d/job_1", "zip", "export")
    with pytest.raises(UserError, match=r"job_1.zip holds annotations.xml.*Unpack it"):
        boxes_in()
    Path("d/job_1.zip").unlink()
    shutil.make_archive("d/to_upload", "zip", "photos")
    assert boxes_in().keys() == PHOTOS.keys()
    tools.write_json("d/min.json", [{"image": "p0.png", "annotation_id": 1, "label": []}])
    with pytest.raises(UserError, match="JSON-MIN"):
        boxes_in()


@each_format
@pytest.mark.parametrize("in_place", [False, True])
def test_predictions_read_back_whatever_the_folders_are_called(weights, name, in_place):
    source = "d/images" if in_place else "photos"
    folders = ["", "images", "images/images", "x/Images", "JPEGImages", "labels", "train", "val", "test", "upload"]
    files = [Path(source, folder, "a.png") for folder in (*folders, "annotations", "pictures", "masks", "data")]
    files += [Path(source, f"{stem}.png") for stem in ("classes", "train", "labels")]
    for number, file in enumerate(files):
        draw(file, (80, 64), number)
    predict(weights, name, source=source)
    found = {
        Path(source, each["file"]).read_bytes(): each for each in json.loads(Path("d/predictions.json").read_text())
    }
    dataset = DATASETS.get("detection")(Path("d"))
    assert len(dataset) == len(files)
    for position in range(len(dataset)):
        (expected,) = found[Path(dataset.file_name(position)).read_bytes()]["predictions"]
        assert dataset.target(position)["boxes"].tolist() == [pytest.approx(expected["box"], abs=2e-3)]
    if name == "yolo" and not in_place:  # Ultralytics replaces the last /images/ of a path
        labels = ["/labels/".join(str(each).rsplit("/images/", 1)) for each in Path("d/images").rglob("*.png")]
        assert all(Path(each).with_suffix(".txt").is_file() for each in labels)


@each_format
def test_a_hidden_photo_with_no_objects_reads_back(weights, name):
    Image.new("RGB", (64, 48)).save(".dark.png")
    predict(weights, name, source=".dark.png")
    assert list(boxes_in().values()) == [(64, 48, [])]


def test_a_box_has_the_empty_segmentation_that_cvat_needs(blocks):
    train(blocks("SOLVER.MAX_ITER", 1, "MODEL.ARGS.score_threshold", 0.0))
    predict("output/blocks/model_final.pth", "coco", "--threshold", "0", source="blocks/val/0.png")
    assert {
        str(each["segmentation"]) for each in json.loads(Path("d/annotations.json").read_text())["annotations"]
    } == {"[]"}


def test_yolos_val_is_there_for_ultralytics_and_a_run_still_holds_images_out(predicted):
    predicted("yolo")
    assert yaml.safe_load(Path("d/data.yaml").read_text())["val"] == "images"
    training, validation = (boxes_in(split=split, holdout=0.3).keys() for split in ("train", "val"))
    assert sorted([*training, *validation]) == list(PHOTOS)


@each_format
def test_class_names_with_control_characters_read_back(blocks, name):
    odd = ["a\x01b", "c\td<&\x1b", "e\nf"]
    for split in ("train", "val"):
        edit_blocks(split, lambda content: [each.update(name=odd[n]) for n, each in enumerate(content["categories"])])
    train(blocks("SOLVER.MAX_ITER", 1, "MODEL.ARGS.score_threshold", 0.0))
    predict("output/blocks/model_final.pth", name, "--threshold", "0", "--no-pictures", source="blocks/val/0.png")
    (written,) = json.loads(Path("d/predictions.json").read_text())
    assert {each[0] for each in boxes_in()["0"][2]} == {each["label"] for each in written["predictions"]} == set(odd)
    if name == "label-studio":
        declared = {each.get("value") for each in ElementTree.parse("d/label_config.xml").iter("Label")}
        regions = json.loads(Path("d/label_studio.json").read_text())[0]["predictions"][0]["result"]
        assert declared == {each["value"]["rectanglelabels"][0] for each in regions}


def run(folder, steps, *overrides):
    return train(config(BLOCKS, "DATASETS.ROOT", "d", "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", steps, *overrides))


def printed(capsys):
    return "".join(capsys.readouterr())


def same_weights(first, second):
    first, second = final_weights(first), final_weights(second)
    return all(first[key].equal(second[key]) for key in first)


@pytest.mark.parametrize(
    ("name", "tool"),
    [("coco", tools.cvat), ("coco", coco_export), ("yolo", labelimg_yolo), ("label-studio", voc_export)],
)
def test_a_resumed_run_keeps_reading_the_predictions_and_says_so(predicted, name, tool, capsys):
    predicted(name)
    run("whole", 2)
    run("half", 1)
    put(tool)
    run("half", 2)
    assert same_weights("half", "whole")
    assert f"This run keeps reading d/{FORMATS[name]}" in printed(capsys).replace(f"{Path.cwd()}/", "")


@pytest.mark.parametrize("later", [coco_export, tools.createml, tools.via])
def test_a_resumed_run_keeps_its_source_when_another_appears(later):
    first = [(stem, *size, [("red", 1, 2, 30, 40)]) for stem, size in PHOTOS.items()]
    tools.via(first)
    Path("d/via_region_data.json").rename("d/first.json")
    run("whole", 2)
    run("half", 1)
    put(later)
    run("half", 2)
    assert same_weights("half", "whole")
    write("d/first.json", Path("d/first.json").read_text().replace('"x": 1,', '"x": 9,'))
    with pytest.raises(UserError):
        run("half", 3)


RELEASED = """
import shutil, sys
from framework.cli import main

plugin, recipe = sys.argv[1:]
finder = ["MODEL.NAME", "colour_finder", "SOLVER.MAX_ITER", "1", "OUTPUT_DIR", "finder"]
assert main(["train", "--config", recipe, *finder]) == 0
for name in ("coco", "yolo", "label-studio"):
    files = ["--input", "photos", "--output", name, "--plugins", plugin]
    assert main(["predict", "--weights", "finder/model_final.pth", *files, "--format", name]) == 0
    if name == "coco":  # the release reads past these corrections
        shutil.copy("export/annotations.xml", name)
    assert main(["train", "--config", recipe, "--data", name, "OUTPUT_DIR", f"run_{name}", "SOLVER.MAX_ITER", "1"]) == 0
"""


@pytest.mark.slow
@pytest.mark.git
def test_the_releases_predictions_give_way_and_its_runs_keep_them(predicted, capsys):
    release = check_out("0da0089")
    predicted("coco")
    write_blocks(Path("blocks"))
    tools.cvat(CORRECTED, "export")
    files = [release / "tests" / name for name in ("blocks_plugin.py", "blocks.yaml")]
    run_release(release, RELEASED, *files)
    for name, tool in zip(FORMATS, (tools.cvat, labelme_beside_the_images, coco_export), strict=True):
        put(tool, name)
        assert boxes_in(name) == expected_boxes(CORRECTED)
        train(config(BLOCKS, "DATASETS.ROOT", name, "OUTPUT_DIR", f"run_{name}", "SOLVER.MAX_ITER", 2))
        assert re.search(r"(?s)This run keeps reading.*Resuming at step 1", printed(capsys))


def test_round_the_loop_from_a_video_to_training_on_a_corrected_box(weights, capsys):
    write_clip("clip.mp4")
    predict(weights, "coco", source="clip.mp4")
    frames = [(stem, *rest) for stem, rest in boxes_in().items()]
    (label, x1, y1, x2, y2), reviewed = frames[0][3][0], frames[:8]
    reviewed[0] = (*frames[0][:3], [("blue", x1, y1, x2 + 40, y2)])
    assert label == "red"
    put(tools.cvat, images=reviewed)
    write("d/annotations.xml", Path("d/annotations.xml").read_text().replace(".png", ".jpg"))

    seen = []

    @DATASETS.register("watched")
    class Watched(DATASETS.get("detection")):
        def __getitem__(self, position):
            image, target = super().__getitem__(position)
            pairs = zip(target["labels"].tolist(), target["boxes"].tolist(), strict=True)
            seen.append((Path(self.file_name(position)).stem, [(self.classes[n], *box) for n, box in pairs]))
            return image, target

    run("learnt", 4, "DATASETS.TRAIN", "[watched]", "DATASETS.TEST", "[]")
    assert dict(seen) == {stem: [pytest.approx(each, abs=0.01) for each in objects] for stem, _, _, objects in reviewed}
    assert "3 images have no corrections, and were left out" in printed(capsys)
