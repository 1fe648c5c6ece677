"""What a run keeps for its report: worst_images.json and timing.json."""

import base64
import io
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms import functional

from framework import DATASETS, EVALUATORS, HOOKS, Hook, build_model, train
from framework import run as run_module
from framework.checkpoint import checkpointer
from framework.checkpoint.folder import claim_for_training
from framework.data.loader.loaders import EvaluationLoader, TrainingLoader
from framework.data.sampler import evaluation_plans
from framework.detection.evaluation.mistakes import DetectorMistakes
from framework.distributed import comm
from framework.engine import runner as runner_module
from framework.eval_only import evaluate
from framework.evaluation.worst_images import WorstImageWriter
from framework.hooks import timing as timing_module
from tests.block_files import edit_blocks
from tests.runs import final_weights, results, sabotage

Toy = DATASETS.entries()["toy"].target


def stored(name, folder="output/toy"):
    return json.loads(Path(folder, f"{name}.json").read_text())


def pixels(image):
    return np.array(Image.open(io.BytesIO(base64.b64decode(image["picture"]))))


def test_a_classifiers_worst_images_are_those_of_the_highest_loss_with_their_own_pixels(toy):
    train(cfg := toy("SOLVER.MAX_ITER", 4))
    model, data = build_model(cfg).eval(), Toy(length=23, seed=1)
    model.load_state_dict(final_weights())
    logits = model(functional.normalize(data.images / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).detach()
    losses = torch.nn.functional.cross_entropy(logits, data.labels, reduction="none")
    for image, position in zip(stored("worst_images")["images"], losses.topk(12).indices.tolist(), strict=True):
        assert image["name"] == f"sample {position} of the dataset 'toy'"
        assert image["truth"][0]["name"] == f"class {data.labels[position]}"
        assert image["truth"][0]["score"] == pytest.approx(float((-losses[position]).exp()), abs=1e-5)
        assert image["predicted"][0]["name"] == f"class {logits[position].argmax()}"
        assert np.array_equal(pixels(image), data.images[position].permute(1, 2, 0))


def test_a_detectors_worst_image_is_found_in_batches_that_are_out_of_order(blocks):
    def spoil(document):
        for image in document["images"]:
            image |= {"height": 100, "width": 100 + 20 * (int(image["file_name"][0]) % 2)}
            file = f"blocks/val/{image['file_name']}"
            Image.open(file).crop((0, 0, image["width"], 100)).save(file)
        of_third = [each for each in document["annotations"] if each["image_id"] == document["images"][2]["id"]]
        of_third[0]["category_id"] = 9  # its red block, which the model will find, is said to be blue

    edit_blocks("val", spoil)
    evaluate(blocks("MODEL.NAME", "colour_finder"))
    worst, *others = stored("worst_images", "output/blocks")["images"]
    assert (Path(worst["name"]).name, worst["missed"], worst["false"], worst["size"]) == ("2.png", 1, 1, [100, 100])
    assert [(each["name"], each["verdict"]) for each in worst["truth"]] == [("blue", "wrong"), ("green", "right")]
    assert [(each["name"], each["verdict"]) for each in worst["predicted"]] == [("red", "wrong"), ("green", "right")]
    assert np.abs(pixels(worst) - np.array(Image.open("blocks/val/2.png"), dtype=int)).mean() < 8
    assert [each["missed"] + each["false"] for each in others] == [0] * 5


def test_mistakes_are_counted_as_pycocotools_does_at_the_threshold_of_the_best_f1():
    generator, mistakes, objects, detections = np.random.RandomState(0), DetectorMistakes(["a", "b"]), [], []
    for image in range(30):
        count = generator.randint(7)
        boxes = np.hstack([generator.uniform(0, 40, (count, 2)), generator.uniform(20, 40, (count, 2))])
        labels, crowds = generator.randint(2, size=count), generator.rand(count) < 0.15
        shifts = generator.normal(0, 4, (3 * count, 4))
        found, scores = np.abs(np.tile(boxes, (3, 1)) + shifts), np.exp(-np.abs(shifts).mean(1) / 4)
        for box, label, crowd in zip(boxes.tolist(), labels.tolist(), crowds.tolist(), strict=True):
            ids = {"id": len(objects) + 1, "image_id": image, "category_id": label}
            objects.append(ids | {"bbox": box, "iscrowd": int(crowd), "area": 1})
        for box, label, score in zip(found.tolist(), labels.tolist() * 3, scores.tolist(), strict=True):
            detections.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
        boxes[:, 2:] += boxes[:, :2]
        found[:, 2:] += found[:, :2]
        predicted = {"boxes": found, "labels": np.tile(labels, 3), "scores": scores}
        truth = {"boxes": boxes, "labels": labels, "iscrowd": crowds, "difficult": np.zeros(count, bool)}
        mistakes.add([image], *([{key: torch.tensor(each[key]) for key in each}] for each in (predicted, truth)))

    def counted(threshold):
        """(right, missed, false) for each image."""
        coco = COCO()
        coco.dataset = {"info": {}, "annotations": objects, "categories": [{"id": 0}, {"id": 1}]}
        coco.dataset["images"] = [{"id": image} for image in range(30)]
        coco.createIndex()
        scoring = COCOeval(
            coco, coco.loadRes([dict(each) for each in detections if each["score"] >= threshold]), "bbox"
        )
        scoring.params.areaRng, scoring.params.iouThrs = scoring.params.areaRng[:1], np.array([0.5])
        scoring.evaluate()
        counts = np.zeros((30, 3), int)
        for each in filter(None, scoring.evalImgs):
            matched = each["gtMatches"][0][~each["gtIgnore"].astype(bool)] > 0
            counts[each["image_id"]] += matched.sum(), (~matched).sum(), (each["dtMatches"][0] == 0).sum()
        return counts

    by_threshold = {threshold: counted(threshold) for threshold in (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)}
    best = max(by_threshold, key=lambda key: by_threshold[key][:, 0].sum() / (by_threshold[key] @ [2, 1, 1]).sum())
    assert mistakes.threshold == best
    worst, counts = mistakes.worst(), by_threshold[best][:, 1:]
    assert [[each["missed"], each["false"]] for each in worst.values()] == counts[list(worst)].tolist()
    assert counts[list(worst)].sum(1).tolist() == sorted(counts.sum(1), reverse=True)[:6]


def test_rank_0_knows_which_samples_each_rank_has(monkeypatch):
    plans = evaluation_plans([1, 2, 1, 3, 2, 1, 1, 1], batch_size=2, seed=0)
    monkeypatch.setattr(comm, "world_size", lambda: 3)
    loaders = []
    for rank in range(3):
        monkeypatch.setattr(comm, "rank", lambda rank=rank: rank)
        loaders.append(EvaluationLoader(plans, SimpleNamespace(count=0, load=iter), None))
    for rank, loader in enumerate(loaders):
        own = [plan.indices for plan in loader.packed_batches()]
        assert own == [loaders[0].positions(n, rank) for n in range(len(own))]


def test_keeping_the_images_draws_no_random_numbers_and_survives_a_dataset_that_fails(toy, monkeypatch):
    @DATASETS.register("reads_once")
    class ReadsOnce(Toy):
        def __getitem__(self, index):
            random.random(), np.random.rand(), torch.rand(1)
            seen = self.__dict__.setdefault("seen", set())
            if index in seen and index % 2:
                raise OSError("gone")
            seen.add(index)
            return self.images[index] / 255, int(self.labels[index])

    def outcome():
        return evaluate(toy("DATASETS.TEST", "reads_once")), random.random(), np.random.rand(), torch.rand(1).item()

    with_images = outcome()
    images = stored("worst_images")["images"]
    assert {(int(each["name"].split()[1]) % 2, bool(each["picture"])) for each in images} == {(0, True), (1, False)}
    monkeypatch.setattr(WorstImageWriter, "write", lambda self, mistakes: None)
    assert outcome() == with_images


def test_a_file_that_cannot_be_written_does_not_end_the_run(toy, capsys):
    claim_for_training(toy())
    for name in ("worst_images.json", "timing.json"):
        Path("output/toy", name).mkdir()
    assert train(toy("SOLVER.MAX_ITER", 1)) == results()
    assert "worst_images.json cannot be written" in capsys.readouterr().out


@pytest.fixture
def timed(toy, monkeypatch, request):
    """The toy run, on a clock that only these move, and each by its own power of ten."""
    clock = SimpleNamespace(now=0.0)
    for module in (timing_module, runner_module, run_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds, function=lambda *arguments: {}):
        def slow(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slow

    slow_hook = {"before_run": taking(0.5), "after_backward": taking(1), "before_eval": taking(100)}
    HOOKS.register(f"slow_{request.node.name}")(type("Slow", (Hook,), slow_hook | {"after_eval": taking(100)}))
    evaluator = {
        "higher_is_better": ("score",),
        "process": taking(0),
        "compute": taking(100, lambda self: {"score": clock.now}),
    }
    EVALUATORS.register(f"slow_{request.node.name}")(type("Slow", (), evaluator))
    monkeypatch.setattr(checkpointer, "training_state", taking(1000, checkpointer.training_state))
    monkeypatch.setattr(TrainingLoader, "_count", taking(0.01, TrainingLoader._count))

    def run(*hooks):
        train(toy("HOOKS", [f"slow_{request.node.name}", *hooks], "TEST.EVALUATORS", f"slow_{request.node.name}"))

    return run


def test_each_second_goes_to_its_own_phase(timed):
    timed()
    # Each of the four evaluations has a copy of the state before it and after it.
    seconds = {"start_up": 0.5, "data": 0.2, "steps": 20, "evaluation": 4 * 300, "saving": 8 * 1000}
    counts = {"starts": 1, "steps_timed": 20, "max_iters": 20, "finished": True}
    assert stored("timing") == {"format": 1, "seconds": pytest.approx(seconds), **counts}


def test_time_sums_over_resumes_with_the_steps_that_were_redone(timed):
    _, fails_once = sabotage("raise", step=8, marker="failed")
    with pytest.raises(ZeroDivisionError):
        timed(fails_once)
    assert (stored("timing")["finished"], stored("timing")["steps_timed"]) == (False, 7)
    timed(fails_once)
    timing = stored("timing")
    assert (timing["starts"], timing["steps_timed"], timing["finished"]) == (2, 22, True)
    assert [timing["seconds"][phase] for phase in ("start_up", "evaluation")] == pytest.approx([1, 1200])
    assert timing["seconds"]["steps"] == pytest.approx(22, abs=0.02)
    timed(fails_once)
    assert stored("timing") == timing
