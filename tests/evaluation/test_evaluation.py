import math
from pathlib import Path

import pytest
import torch
from torchvision.transforms import functional

from framework import DATASETS, HOOKS, Hook, UserError, build_model, train
from framework.classification.accuracy import Accuracy
from framework.eval_only import evaluate
from tests.runs import final_weights, results


def test_accuracy_by_a_worked_example():
    evaluator, logits = Accuracy("abcdef"), torch.tensor([6.0, 5, 4, 3, 2, 1]).log()
    evaluator.process(logits.expand(3, 6), torch.tensor([0, 4, 5]))
    evaluator.process(logits.expand(1, 6), torch.tensor([1]))
    loss = -sum(math.log(weight / 21) for weight in (6, 2, 1, 5)) / 4
    by_class = {"top1-a": 100, "top1-b": 0, "top1-c": None, "top1-d": None, "top1-e": 0, "top1-f": 0}
    expected = {"top1": 25, "top5": 75, "loss": loss, "mean_class_top1": 25, **by_class}
    assert evaluator.compute() == pytest.approx(expected)


def test_logits_of_another_shape_or_nan_are_not_scored():
    with pytest.raises(UserError, match=r"shape \(1, 3\), not \(1, 4\)"):
        Accuracy("abc").process(torch.zeros(1, 4), torch.tensor([0]))
    with pytest.raises(FloatingPointError):
        Accuracy("abc").process(torch.full((1, 3), math.nan), torch.tensor([0]))


def test_results_are_those_of_the_final_weights_on_the_whole_test_set(toy):
    cfg = toy("MODEL.ARGS", "{batch_norm: true, dropout: 0.5}", "SOLVER.MAX_ITER", 4)
    train(cfg)
    model, data = build_model(cfg).eval(), DATASETS.entries()["toy"].target(length=23, seed=1)
    model.load_state_dict(final_weights())
    logits = model(functional.normalize(data.images / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    top1 = 100 * (logits.argmax(1) == data.labels).sum().item() / 23
    loss = torch.nn.functional.cross_entropy(logits, data.labels).item()
    assert [results()[name] for name in ("top1", "top5", "loss")] == pytest.approx([top1, None, loss], abs=1e-5)


def test_later_test_sets_have_their_name_as_a_prefix(toy):
    found = train(toy("DATASETS.TEST", "[toy, {NAME: toy, ARGS: {length: 2}}]", "TEST.EVALUATORS", "tally"))
    assert (found["seen"], found["toy_2/seen"]) == (21, 2)


def test_evaluation_gives_each_module_its_mode_back(toy):
    modes = set()

    @HOOKS.register("freezes_norm")
    class FreezesNorm(Hook):
        def before_run(self, runner):
            runner.model.norm.eval()

        def before_train_iter(self, runner):
            modes.add((runner.model.norm.training, runner.model.head.training))

    train(toy("HOOKS", "freezes_norm"))
    assert modes == {(False, True)}


def test_eval_only_takes_given_weights_then_final_ones_and_leaves_a_runs_results_alone(toy):
    untrained = evaluate(toy("OUTPUT_DIR", "empty"))
    assert results("empty") == untrained
    assert "evaluated as it is built" in Path("empty/log.txt").read_text()

    trained = train(toy())
    assert evaluate(toy()) == trained != untrained
    torch.save(build_model(toy()).state_dict(), "untrained.pth")
    assert evaluate(toy("MODEL.WEIGHTS", "untrained.pth")) == untrained
    assert (results(), results("output/toy/eval")) == (trained, untrained)


def test_weights_for_other_classes_are_not_evaluated(toy):
    train(toy("SOLVER.MAX_ITER", 1))
    torch.save(final_weights(), "bare.pth")
    four = ("DATASETS.TRAIN.0.ARGS.num_labels", 4, "DATASETS.TEST.0.ARGS.num_labels", 4)
    with pytest.raises(UserError, match="classes that training does not declare"):
        evaluate(toy(*four))
    with pytest.raises(UserError, match="for another number of classes"):
        evaluate(toy(*four, "MODEL.WEIGHTS", "bare.pth"))


def test_a_models_own_train_method_is_called_again_after_evaluation(toy):
    calls = []

    @HOOKS.register("watches_train")
    class WatchesTrain(Hook):
        def before_run(self, runner):
            runner.model.dropout.train = calls.append

    train(toy("HOOKS", "watches_train", "SOLVER.MAX_EPOCHS", 2))
    assert calls == [False, True] * 2


def test_two_results_of_one_name_are_refused(toy):
    with pytest.raises(UserError, match="a result called 'top1'"):
        evaluate(toy("TEST.EVALUATORS", "[accuracy, accuracy]"))
