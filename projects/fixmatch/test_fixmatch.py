import copy
from collections import Counter
from pathlib import Path

import pytest
import torch

import framework as vr

SHAPES = {"NAME": "shapes", "ARGS": {"size": [28, 28]}}


@pytest.fixture
def cfg(tmp_path):
    cfg = vr.get_cfg()
    cfg.merge_from_file(Path(__file__).with_name("config.yaml"))
    data = {"TRAIN.0.ARGS.dataset": SHAPES, "TEST": [], "STREAMS.unlabelled.DATASETS": [SHAPES]}
    solver = {"MAX_ITER": 5, "OPTIMIZER": "sgd", "BASE_LR": 0.05, "LR_SCHEDULER": "constant", "PRECISION": "fp32"}
    run = ["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", str(tmp_path / "run")]
    cfg.merge_from_list(["DATASETS", data, "SOLVER", solver, "SOLVER.STEP.ARGS.threshold", 0.27, *run])
    return cfg


def test_the_weight_file_has_the_teacher_of_a_plain_loop(cfg):
    teacher, used = copy.deepcopy(model := vr.build_model(cfg)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step, batch in enumerate(vr.Prefetcher(vr.make_data_loader(cfg), "cpu"), 1):
        weak, strong = batch.streams["unlabelled"][0]
        assert not torch.equal(weak, strong)
        probabilities = teacher(weak).detach().softmax(1)
        is_sure = probabilities.amax(1) >= 0.27
        used.append(is_sure.float().mean())
        likelihoods = model(strong).log_softmax(1)[is_sure, probabilities.argmax(1)[is_sure]]
        optimizer.zero_grad()
        (model(*batch)["loss_cls"] - likelihoods.sum() / len(weak)).backward()
        optimizer.step()
        decay = step / (step + 10)
        teacher.load_state_dict(
            {k: decay * v + (1 - decay) * model.state_dict()[k] for k, v in teacher.state_dict().items()}
        )
    assert 0 < sum(used) < len(used)

    vr.train(cfg)
    weights = torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"))["model"]
    torch.testing.assert_close(weights, teacher.state_dict(), atol=1e-5, rtol=0)


def test_the_seed_picks_as_many_labels_of_each_class(cfg):
    picked = []
    for cfg.SEED in (0, 1):
        dataset = vr.make_data_loader(cfg).dataset
        assert Counter(dataset[index][1] for index in range(len(dataset))) == dict.fromkeys(range(4), 10)
        picked.append(dataset[0][0].tobytes())
    assert picked[0] != picked[1]
