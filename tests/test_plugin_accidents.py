"""A run knows the code that it was trained with, and a plugin cannot break it by accident."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.reliability.kills import differences
from framework import DATASETS, HOOKS, MODELS, STEPS, Hook, Predictor, UserError, build_model, make_data_loader, train
from framework.checkpoint.plugin_source import read_plugins
from framework.engine.grad_accumulation import micro_batches
from framework.eval_only import evaluate
from framework.structures import Batch
from tests.dataset_files import write
from tests.detection.models.test_detectors import options
from tests.runs import config, final_weights, sabotage, train_reference

ToyNet = MODELS.entries()["toy_net"].target


@pytest.fixture(autouse=True)
def _own_registrations(monkeypatch):
    for registry in (HOOKS, MODELS, STEPS):
        monkeypatch.setattr(registry, "_plugins", dict(registry._plugins))


def log(folder="output/toy"):
    return Path(folder, "log.txt").read_text()


def register_scaled(default):
    @MODELS.register("scaled")
    class Scaled(ToyNet):
        def __init__(self, num_classes: int, scale: float = default, layer=nn.ReLU):
            super().__init__(num_classes)
            self.head.register_forward_hook(lambda layer, inputs, logits: logits * scale)


def test_a_changed_default_is_a_changed_key_and_the_weights_still_load_as_trained(toy):
    register_scaled(1.0)
    cfg, image = toy("MODEL.NAME", "scaled"), torch.zeros(3, 8, 8, dtype=torch.uint8)
    scores, predicted = train(cfg), Predictor("output/toy/model_final.pth")(image)
    register_scaled(3.0)
    with pytest.raises(
        UserError, match=r"(?s)MODEL\.ARGS\.scale was 1\.0, and is now 3\.0.*--config .*toy/config\.yaml"
    ):
        train(cfg)
    assert Predictor("output/toy/model_final.pth")(image) == predicted
    assert evaluate(cfg) == pytest.approx(scores)
    assert train(config("output/toy/config.yaml", "SOLVER.MAX_EPOCHS", 5))


@pytest.mark.parametrize("family", ["mask_rcnn", "keypoint_rcnn", "retinanet", "fcos"])
def test_a_config_with_its_defaults_filled_in_repeats_the_run(blocks, family):
    train(blocks(*options(family), "SOLVER.MAX_ITER", 1, "DATASETS.TEST", []))
    train(config("output/blocks/config.yaml", "OUTPUT_DIR", "again"))
    torch.testing.assert_close(final_weights("again"), final_weights("output/blocks"), rtol=0, atol=0)


def test_a_run_keeps_its_plugins_and_names_those_that_change(toy, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("mine/method_of_mine.py", "import helper_of_mine\n")
    write("mine/helper_of_mine.py", "RATE = 1\n")
    write("mine/unused.py", "")
    settings = ("PLUGINS", "mine/method_of_mine.py", *sabotage("raise", step=8, marker="failed"))
    with pytest.raises(ZeroDivisionError):
        train(toy(*settings))
    write("mine/helper_of_mine.py", "RATE = 2\n")
    train(toy(*settings))
    assert "as they are now: helper_of_mine.py. A copy" in log()
    copies = sorted(Path("output/toy/plugin_source").rglob("helper_of_mine.py"))
    assert [(each.parent.name, each.read_text()) for each in copies] == [
        ("step_00000000", "RATE = 1\n"),
        ("step_00000005", "RATE = 2\n"),
    ]
    write("mine/unused.py", "# no part of the run\n")
    assert train(toy(*settings))
    write("mine/helper_of_mine.py", "RATE = 3\n")
    with pytest.raises(UserError, match=r"finished run, but its plugins have changed since: helper_of_mine\.py"):
        train(toy(*settings))
    assert train(toy(*settings, "SOLVER.MAX_EPOCHS", 5))


def test_of_an_installed_plugin_only_its_own_files_count(monkeypatch):
    write("site/installed_method/__init__.py", "import a_library\n")
    write("site/a_library/__init__.py", "")
    monkeypatch.syspath_prepend("site")
    assert list(read_plugins(["installed_method"])) == ["installed_method/__init__.py"]


def save_for(cfg, classes):
    """Saves the model's weights, with a value of its own in each place, as if trained for `classes`."""
    state = {name: torch.rand_like(each.float()) + 5 for name, each in build_model(cfg, classes).state_dict().items()}
    torch.save({"format": 3, "model": state, "config": cfg.to_dict(), "classes": classes}, "trained.pth")
    return state


@pytest.mark.parametrize("classes", [["apple", "pear", "plum"], ["white", "apple", "red"], ["red", "plum"]])
def test_a_classifiers_head_keeps_the_rows_of_the_classes_that_it_knows(toy, classes):
    known = ["platelet", "red", "white"]
    trained, first = save_for(toy(), known), build_model(toy(), classes).state_dict()
    tuned = build_model(toy("MODEL.WEIGHTS", "trained.pth"), classes).state_dict()
    for key in ("head.weight", "head.bias"):
        rows = [trained[key][known.index(name)] if name in known else first[key][n] for n, name in enumerate(classes)]
        assert torch.equal(tuned[key], torch.stack(rows))
    assert torch.equal(tuned["backbone.0.weight"], trained["backbone.0.weight"])


@pytest.mark.parametrize(
    ("family", "tensor", "shape", "first"),
    [
        ("mask_rcnn", "cls_score.bias", (1, -1, 1), 1),
        ("mask_rcnn", "predictor.bbox_pred.bias", (1, -1, 4), 1),
        ("mask_rcnn", "mask_fcn_logits.bias", (1, -1, 1), 1),
        ("retinanet", "classification_head.cls_logits.bias", (9, -1, 1), 0),
        ("fcos", "classification_head.cls_logits.bias", (1, -1, 1), 0),
    ],
)
def test_so_does_a_detectors(blocks, family, tensor, shape, first):
    """`shape` is torchvision's own view of the outputs: anchors, classes, and values for each."""
    trained = save_for(blocks(*options(family)), ["a", "b", "c"])
    tuned = build_model(blocks(*options(family), "MODEL.WEIGHTS", "trained.pth"), ["c", "new"]).state_dict()
    theirs, ours = (next(v for k, v in each.items() if k.endswith(tensor)).view(shape) for each in (trained, tuned))
    assert torch.equal(ours[:, : first + 1], theirs[:, [*range(first), first + 2]])
    assert ours[:, first + 1].max() < 5


@pytest.mark.parametrize("name", ["checkpoint", "logger", "evaluation"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_plugins_hook_with_a_default_hooks_name_removes_nothing(toy, name, is_listed):
    train_reference(toy("OUTPUT_DIR", "plain"))
    calls = []
    HOOKS.register(name)(type(name.title(), (Hook,), {"before_run": lambda self, runner: calls.append(1)}))
    train(toy("HOOKS", [name] * is_listed))
    assert (len(calls), differences(Path("output/toy"), Path("plain"))) == (is_listed, [])


def test_only_the_declared_fields_follow_a_dropped_box(blocks):
    @DATASETS.register("with_extras")
    class WithExtras(list):
        classes, per_object_fields = ("a",), ("depths", "names")

        def __init__(self):
            boxes = torch.tensor([[0, 0, 9, 9], [5, 5, 5, 5], [2, 2, 8, 8]])
            extras = {"depths": torch.tensor([1, 2, 3]), "names": [*"xyz"], "camera": torch.eye(3), "tags": [*"uvw"]}
            super().__init__([(torch.zeros(3, 32, 32), {"boxes": boxes, "labels": [0] * 3} | extras)])

    (target,) = next(make_data_loader(blocks("DATASETS", {"TRAIN": "with_extras", "TEST": [], "ROOT": ""}))).targets
    assert (target["depths"].tolist(), target["names"], target["tags"]) == ([1, 3], ["x", "z"], [*"uvw"])
    assert torch.equal(target["camera"], torch.eye(3))


def test_accumulation_splits_collated_columns_by_image_whatever_the_batch_size():
    columns = [torch.tensor([1, 2]), torch.tensor([0.5, 0.25])]  # as many as images
    assert micro_batches(Batch(torch.zeros(2, 1), columns, 2), 1)[1][0].targets == [2, 0.25]
    with pytest.raises(UserError, match=r"one has the shape \(3, 3\) in a batch of 2"):
        micro_batches(Batch(torch.zeros(2, 1), {"labels": columns[0], "camera": torch.eye(3)}, 2), 1)


@pytest.mark.parametrize("base", [object, Hook])
def test_a_step_objects_state_is_saved(toy, base):
    @STEPS.register("anneals")
    class Anneals(base):
        calls = 0

        def __call__(self, model, batch):
            self.calls += 1
            return {name: loss / self.calls for name, loss in model(*batch).items()}

        def after_train_iter(self, runner):
            self.calls += 1

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    train(toy("SOLVER.STEP", "anneals", "SOLVER.MAX_ITER", 10))
    for folder in ("output/toy", "undisturbed"):
        train(toy("SOLVER.STEP", "anneals", "OUTPUT_DIR", folder))
    assert differences(Path("output/toy"), Path("undisturbed")) == []
    saved = torch.load("undisturbed/checkpoints/step_00000020.pth")["training"]["hooks"]["Anneals"]["state"]
    assert saved == {"calls": 40 if base is Hook else 20}


@pytest.mark.parametrize("others", [[], ["moving_average"]])
def test_what_an_after_run_hook_does_to_the_weights_is_in_the_final_file(toy, others):
    @HOOKS.register("prunes")
    class Prunes(Hook):
        priority = "LOWEST"

        def after_run(self, runner):
            runner.model.head.bias.data.zero_()

    train(toy("HOOKS", ["prunes", *others], "CHECKPOINT.MODEL_FILE", "bare.pth"))
    assert [each["head.bias"].tolist() for each in (final_weights(), torch.load("bare.pth"))] == [[0, 0, 0]] * 2


def test_the_log_names_the_arguments_that_a_new_name_drops_and_would_take(toy):
    MODELS.register("sibling")(lambda num_classes, dropout=0.0: ToyNet(num_classes, dropout=dropout))
    write("base.yaml", toy("MODEL.ARGS", "{dropout: 0.3, batch_norm: true}", "SOLVER.MAX_ITER", 1).dump())
    train(config("base.yaml", "MODEL.NAME", "sibling"))
    assert "MODEL.NAME is now 'sibling', which drops the ARGS {dropout: 0.3}." in log()
    train(config("base.yaml", "MODEL.NAME", "sibling", "MODEL.ARGS.dropout", 0.1, "OUTPUT_DIR", "given"))
    assert "drops the ARGS" not in log("given")


def test_a_new_backbone_with_the_old_ones_weights_is_told_so():
    torch.save(build_model(config("coco_r18", "MODEL.BACKBONE.WEIGHTS", ""), ["a"]).state_dict(), "r18.pth")
    write("base.yaml", "_BASE_: coco_r18\nMODEL.BACKBONE.WEIGHTS: r18.pth\n")
    with pytest.raises(UserError, match="The backbone was changed, but WEIGHTS is still the old backbone's"):
        build_model(config("base.yaml", "MODEL.BACKBONE.NAME", "resnet34"), ["a"])


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_timm_backbone_that_loads_its_own_weights_is_not_called_random(caplog, monkeypatch, has_weights):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *arguments, **options: None)
    backbone = {
        "NAME": "timm",
        "ARGS": {"name": "test_resnet", "pretrained": has_weights},
        "WEIGHTS": "",
        "FREEZE_AT": 1,
    }
    build_model(config("coco_r18", "MODEL.BACKBONE", backbone), ["a"])
    assert ("frozen at random values" in caplog.text) != has_weights
