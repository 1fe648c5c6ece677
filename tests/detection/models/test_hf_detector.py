import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from framework import MODELS, ImageBatch, Predictor, UserError, build_model, make_data_loader, train
from framework.cli import main
from framework.detection.models.transformers.checkpoint import plain_config, trained_classes
from framework.eval_only import evaluate
from framework.workbench.export.cases import draw_test_image
from tests.block_files import write_blocks
from tests.hf_checkpoints import FAMILIES, NAMES, SIDE, settings, write_checkpoint
from tests.runs import config, final_weights, losses, results, train_net

SGD = ("SOLVER.OPTIMIZER", "sgd", "SOLVER.CLIP_GRADIENTS.ENABLED", False, "SOLVER.BASE_LR", 1e-3)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {family: write_checkpoint(folder / family, family) for family in FAMILIES}


@pytest.fixture(params=FAMILIES)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]


def detector(checkpoint, classes=NAMES, **arguments):
    return MODELS.get("hf_detector")(list(classes), str(checkpoint), **arguments)


def batch(counts=(2, 3), size=(SIDE, SIDE)):
    random = torch.Generator().manual_seed(0)
    corners = [torch.rand(count, 2, generator=random) * 30 for count in counts]
    targets = [{"boxes": torch.cat([each, each + 20], 1), "labels": torch.arange(len(each))} for each in corners]
    return ImageBatch(torch.randn(len(counts), 3, *size, generator=random), [size] * len(counts)), targets


def test_detections_are_those_of_transformers_own_processor(checkpoint):
    image, predictor = (
        draw_test_image((SIDE, SIDE)),
        Predictor(checkpoint, overrides=["SOLVER.PRECISION", "fp32", "TEST.DETECTIONS_PER_IMAGE", 12]),
    )
    processor, model = (each.from_pretrained(checkpoint) for each in (AutoImageProcessor, AutoModelForObjectDetection))
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0, [(SIDE, SIDE)])
    order = theirs["scores"].argsort(descending=True)
    ours = predictor(image)
    assert len(ours) == len(order) == 12
    assert [each["label"] for each in ours] == [NAMES[label] for label in theirs["labels"][order]]
    assert [each["score"] for each in ours] == pytest.approx(theirs["scores"][order].tolist(), abs=1e-4)
    np.testing.assert_allclose([each["box"] for each in ours], theirs["boxes"][order].clamp(0, SIDE), atol=0.01)

    seen, photo = [], draw_test_image((200, 300))
    predictor.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tensors))
    predictor(photo)
    levels = (seen[0] - processor(photo, return_tensors="pt").pixel_values)[0].permute(1, 2, 0)
    assert (levels * torch.tensor(predictor.cfg.MODEL.PIXEL_STD)).abs().max() < 1.5  # we resize whole numbers


def test_the_losses_add_up_to_the_models_own(checkpoint):
    images, targets = batch()
    labels = [{"class_labels": t["labels"], "boxes": box_convert(t["boxes"] / SIDE, "xyxy", "cxcywh")} for t in targets]
    model, theirs = detector(checkpoint).train(), AutoModelForObjectDetection.from_pretrained(checkpoint).train()
    torch.manual_seed(0)
    ours = model(images, targets)
    torch.manual_seed(0)
    assert sum(ours.values()).item() == pytest.approx(theirs(images.tensors, labels=labels).loss.item(), rel=1e-5)


def test_every_trained_weight_gets_a_gradient_with_or_without_boxes(checkpoint):
    model, names = detector(checkpoint, ["red", "new", "blue"]).train(), []
    for counts in ((2, 0), (0, 0)):
        model.zero_grad()
        names.append(list(found := model(*batch(counts))))
        sum(found.values()).backward()
        trained = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        assert [name for name, gradient in trained.items() if gradient is None or not gradient.isfinite().all()] == []
    assert names[0] == names[1]
    assert not any(name.endswith((".up", ".reg_scale")) for name in trained)
    assert any("backbone" in name for name in trained)


@torch.no_grad()
def test_known_classes_keep_their_scores_and_new_ones_start_low(checkpoint):
    images, theirs = batch()[0], AutoModelForObjectDetection.from_pretrained(checkpoint)
    model = detector(checkpoint, ["Blue", "couches", "red", "yellow"]).eval()  # the checkpoint has "sofa"
    expected, logits = theirs(images.tensors).logits, model.network(images.tensors).logits
    torch.testing.assert_close(logits[..., :4], expected[..., [2, 1, 0, 3]])
    (found, _) = detector(checkpoint, ["wombat"]).eval()(images)
    assert 0.003 < found["scores"].median() < 0.03


@torch.no_grad()
def test_detrs_classes_that_the_data_lacks_count_as_no_object(checkpoints):
    images, theirs = batch()[0].tensors, AutoModelForObjectDetection.from_pretrained(checkpoints["detr"])
    scores = detector(checkpoints["detr"], ["blue", "wombat"]).eval().network(images).logits.softmax(-1)
    torch.testing.assert_close(scores[..., 0] / (1 - scores[..., 1]), theirs(images).logits.softmax(-1)[..., 2])


def test_the_names_of_coco_ids_that_were_never_annotated_are_not_known():
    names = {"0": "N/A", "1": "person", "26": "hat", "27": "backpack", "90": "toothbrush"}
    known = trained_classes({"id2label": {str(row): f"class {row}" for row in range(91)} | names})
    assert (known[26], known[27], sum(map(bool, known))) == ("", "backpack", 80)
    assert trained_classes({"id2label": {"0": "hat"}}) == ["hat"]


@pytest.mark.parametrize("family", ["d_fine", "rf_detr"])
@torch.no_grad()
def test_an_image_of_another_shape_is_padded_to_one_that_the_model_takes(checkpoints, family):
    images, _ = batch((1,), size=(SIDE - 7, SIDE - 3) if family == "d_fine" else (SIDE // 2, SIDE))
    padded = torch.zeros(1, 3, SIDE, SIDE)
    padded[..., : images.sizes[0][0], : images.sizes[0][1]] = images.tensors
    theirs = AutoModelForObjectDetection.from_pretrained(checkpoints[family])(padded)
    (found,) = detector(checkpoints[family]).eval()(images)
    best = theirs.logits[0].amax(1).argmax()
    torch.testing.assert_close(found["boxes"][0], SIDE * box_convert(theirs.pred_boxes[0, best], "cxcywh", "xyxy"))


@pytest.mark.parametrize("logit", [7.0, 30.0])
def test_rf_detrs_loss_is_finite_at_a_sure_logit_and_lowers_it(checkpoints, logit):
    model = detector(checkpoints["rf_detr"]).train()
    torch.nn.init.constant_(bias := model.network.class_embed.bias, logit)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model(*batch()).values())
    loss.backward()
    assert loss.isfinite()
    assert (bias.grad > 0).all()


def test_boxes_are_fp32_under_autocast_and_an_overflow_gives_nan_losses(checkpoint):
    model, (images, targets) = detector(checkpoint), batch()
    with torch.autocast("cpu", torch.bfloat16):
        assert model.eval().network(images.tensors).pred_boxes.dtype == torch.float32
    assert sum(model.train()(ImageBatch(images.tensors * math.inf, images.sizes), targets).values()).isnan()


def test_it_overfits_four_images_and_finds_a_renamed_class_again_by_the_fit_alone(checkpoint):
    write_blocks(Path("blocks"), [("train", 4)])
    same = ("DATASETS.HOLDOUT", 0, "INPUT.TRAIN_TRANSFORMS", "resize", "INPUT.TEST_TRANSFORMS", "resize")
    same += ("HOOKS", [], "TEST.EVAL_PERIOD", 1000, "LOG_INTERVAL", 20)
    steps, rate = {"detr": (300, 5e-3), "d_fine": (100, 5e-3), "rf_detr": (250, 3e-3)}[checkpoint.name]
    solver = {"MAX_ITER": steps, "BASE_LR": rate, "BACKBONE_MULTIPLIER": 1, "LAYER_DECAY": 1}
    solver |= {"OPTIMIZER.ARGS.betas": [0.9, 0.95], "CHECKPOINT_PERIOD": steps}
    assert train(config(*settings(checkpoint), *same, "SOLVER", solver))["bbox/AP50"] > 85

    file = Path("blocks/annotations/instances_train.json")
    file.write_text(file.read_text().replace('"red"', '"crimson"').replace('"green"', '"Greens"'))
    still = ("SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0, "MODEL.WEIGHTS", "out/model_final.pth", "OUTPUT_DIR", "next")
    scores = train(config(*settings(checkpoint), *same, *still, "MODEL.ARGS.pretrained", "./gone"))
    assert "Fitting the head to 'crimson', on" in Path("next/log.txt").read_text()
    assert scores["bbox/AP-crimson"] > 0.5 * results("out")["bbox/AP-red"]
    old, new = final_weights("out"), final_weights("next")
    name = next(name for name in old if "class" in name and name.endswith("bias"))
    assert old[name][0] != new[name][0]
    assert torch.equal(old[name][1:], new[name][1:])


def test_a_run_resumes_exactly_and_predicts_and_exports_without_its_checkpoint(checkpoint, blocks, tmp_path_factory):
    copy = shutil.copytree(checkpoint, tmp_path_factory.mktemp("elsewhere") / checkpoint.name)  # so its path is masked
    run = (*settings(copy), "SOLVER.CHECKPOINT_PERIOD", 2)
    scores = train(config(*run, "OUTPUT_DIR", "whole"))
    shutil.copytree("whole", "out", ignore=shutil.ignore_patterns("model_*", "*00004*", "log.txt"))
    shutil.rmtree(copy)
    assert train(config(*run)) == scores
    assert "Resuming at step 2" in (log := Path("out/log.txt").read_text())
    assert "Fitting" not in log
    assert "Fitting the head to 'green'" in Path("whole/log.txt").read_text()
    torch.testing.assert_close(final_weights("out"), final_weights("whole"), atol=0, rtol=0)
    assert str(copy.parent).encode() not in Path("out/model_final.pth").read_bytes()
    assert evaluate(config(*run)) == scores

    assert main(["export", "--weights", "out/model_final.pth", "--output", "a.onnx"]) == 0
    image = draw_test_image((SIDE, SIDE))
    expected = Predictor("out/model_final.pth")(image)
    pixels = np.asarray(image, dtype=np.float32).transpose(2, 0, 1)[None]
    boxes, scores = onnxruntime.InferenceSession("a.onnx").run(["boxes", "scores"], {"images": pixels})
    assert scores == pytest.approx([each["score"] for each in expected], abs=1e-4)
    assert boxes[0].clip(0, SIDE) == pytest.approx(expected[0]["box"], abs=0.05)
    assert "If" not in {node.op_type for node in onnx.load("a.onnx").graph.node}


def test_the_fitted_head_prefers_boxes_on_the_new_class_and_leaves_all_else(checkpoint, blocks):
    cfg = config(*settings(checkpoint), "INPUT.TRAIN_TRANSFORMS", "resize", "SOLVER.IMS_PER_BATCH", 10)
    loader = make_data_loader(cfg)
    fitted, plain = (build_model(config(*settings(checkpoint), "MODEL.ARGS.fit_images", count)) for count in (10, 0))
    before = plain.state_dict()
    changed = {name: (each != before[name]) for name, each in fitted.state_dict().items()}
    rows = {
        name: each.reshape(len(each), -1).any(1).nonzero()[:, 0].tolist()
        for name, each in changed.items()
        if each.any()
    }
    green = loader.classes.index("green")
    assert rows
    assert all(each == [green] for each in rows.values())
    assert all("class" in name or "score" in name for name in rows)
    images, targets = next(iter(loader))

    @torch.no_grad()
    def preference(model):
        """By how much the green logit is higher for the query nearest to a green block than for all queries."""
        outputs = model.eval().network(loader.pixel_format.apply(images).tensors)
        logits = outputs.logits.log_softmax(-1) if checkpoint.name == "detr" else outputs.logits
        nearest = [
            scores[
                torch.cdist(box_convert(each["boxes"][each["labels"] == green] / SIDE, "xyxy", "cxcywh"), boxes).argmin(
                    1
                )
            ]
            for scores, boxes, each in zip(logits[..., green], outputs.pred_boxes, targets, strict=True)
        ]
        return torch.cat(nearest).mean() - logits[..., green].mean()

    assert preference(fitted) > preference(plain) + 0.05


@pytest.mark.slow
def test_two_processes_give_what_one_does(checkpoint, blocks):
    """Batches of three are split unevenly, and the epoch's last leaves a process no image."""
    # D-FINE's BatchNorm and denoising depend on the process, so only its fitted head can be compared.
    rate = 0 if checkpoint.name == "d_fine" else 1e-3
    run = (*settings(checkpoint), *SGD, "SOLVER.BASE_LR", rate, "SOLVER.IMS_PER_BATCH", 3)
    run += ("INPUT.TRAIN_TRANSFORMS", "resize", "HOOKS", "[]")
    train(config(*run, "OUTPUT_DIR", "one"))
    train_net("--num-procs", 2, "--config", *run)
    one, two = ({k: v for k, v in final_weights(run).items() if "running" not in k} for run in ("one", "out"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
    assert list(losses("out")) == [1, 2, 3, 4]
    assert not rate or losses("out") == pytest.approx(losses("one"), rel=1e-4)


@pytest.mark.cuda
def test_it_trains_and_predicts_on_a_gpu(checkpoint, blocks):
    on_gpu = ("MODEL.DEVICE", "cuda", "SOLVER.PRECISION", "auto", "SOLVER.MAX_ITER", 2, "MODEL.ARGS.fit_images", 3)
    assert "bbox/AP" in train(config(*settings(checkpoint), *on_gpu))
    assert all(map(math.isfinite, losses("out").values()))
    assert len(Predictor("out/model_final.pth", device="cuda")("blocks/val/0.png")) == 12


def test_a_weight_file_cannot_have_transformers_fetch_anything():
    fetching = {"attn_implementation": "owner/kernel", "_name_or_path": "/home/me", "use_pretrained_backbone": True}
    kept = {"d_model": 8, "use_pretrained_backbone": False}
    assert plain_config({"backbone_config": fetching | {"d_model": 8}, "auto_map": {}}) == {"backbone_config": kept}


def test_bare_tensors_keep_the_checkpoints_pixel_statistics(checkpoints, blocks):
    torch.save(detector(checkpoints["d_fine"], ["red", "green", "blue"]).state_dict(), "bare.pth")
    recipe, *overrides = settings(checkpoints["d_fine"])
    model = Predictor("bare.pth", config=recipe, overrides=overrides).cfg.MODEL
    assert (model.PIXEL_MEAN, model.PIXEL_STD) == ([0] * 3, [255] * 3)


def test_what_is_no_detector_of_these_families_is_refused_by_name(checkpoints):
    for source, message in (
        ("./nowhere", "neither a folder nor"),
        (".", "no config.json"),
        ("a/b", "cannot be loaded"),
    ):
        with pytest.raises(UserError, match=message):
            detector(source)
    file = shutil.copytree(checkpoints["detr"], Path("other")) / "config.json"
    saved = json.loads(file.read_text())
    changes = {
        "is a DetrForSegmentation": {"architectures": ["DetrForSegmentation"]},
        "'conditional_detr' model": {"model_type": "conditional_detr"},
        "not a whole detector": {"decoder_layers": 4},
    }
    for message, change in changes.items():
        file.write_text(json.dumps(saved | change))
        with pytest.raises(UserError, match=message):
            detector("other")


@pytest.mark.real_data
def test_the_published_detr_predicts_by_its_name_as_its_processor_does(real_data):
    name, photo = "facebook/detr-resnet-50", next(iter(sorted((real_data / "coco" / "val2017").iterdir())))
    image = Image.open(photo)
    options = ("--input", photo, "--output", "found", "--size", min(image.size), "SOLVER.PRECISION", "fp32")
    assert main(list(map(str, ("predict", "--weights", f"hf://{name}", *options)))) == 0
    ours = [
        each for each in json.loads(Path("found/predictions.json").read_text())[0]["predictions"] if each["score"] > 0.5
    ]
    processor, model = AutoImageProcessor.from_pretrained(name), AutoModelForObjectDetection.from_pretrained(name)
    with torch.no_grad():
        outputs = model(**processor(image, do_resize=False, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
    order = theirs["scores"].argsort(descending=True)
    assert len(ours) >= 5
    assert [each["label"] for each in ours] == [model.config.id2label[int(each)] for each in theirs["labels"][order]]
    limits = torch.tensor(image.size * 2)
    np.testing.assert_allclose(
        [each["box"] for each in ours], theirs["boxes"][order].clamp(0 * limits, limits), atol=0.05
    )


def test_predict_returns_all_that_reach_the_threshold_and_warns_where_the_queries_run_out(checkpoint, caplog):
    image, predictor = draw_test_image((SIDE, SIDE)), Predictor(checkpoint, threshold=1e-9)
    predictor.model.filter.limit, queries = 3, predictor.model.network.config.num_queries
    with caplog.at_level("WARNING", "visionrig"):
        assert len(predictor(image)) == queries * (1 if checkpoint.name == "detr" else len(NAMES))
    assert f"cannot find over {queries} in one" in caplog.text


def test_more_objects_than_queries_are_warned_of_once_with_a_recipe_that_finds_them(checkpoints, caplog):
    model = detector(checkpoints["detr"], detections_per_image=300).train()
    queries = model.network.config.num_queries
    for count, warnings in ((queries, 0), (queries + 1, 1), (queries + 2, 1)):
        images, targets = batch((count,))
        model(images, [targets[0] | {"labels": targets[0]["labels"] * 0}])
        assert caplog.text.count("such as the recipe fcos_r18_small") == warnings


def test_nms_runs_only_where_the_config_changes_it(checkpoints):
    def boxes(*overrides):
        found = Predictor(checkpoints["d_fine"], overrides=overrides)(draw_test_image((SIDE, SIDE)))
        return [tuple(each["box"]) for each in found]

    plain, across = boxes(), boxes("MODEL.NMS.ARGS.across_classes", True)
    assert len(plain) > len(set(plain))
    assert len(across) == len(set(across)) > 0
